"""The scan for any device, in ordinary XLA operations."""

import jax.numpy as jnp
from jax import lax


def xla_scan(cell, weights, inputs, state, lengths, reverse, dtype):
    def dot(x, w):
        return jnp.dot(x.astype(dtype), w.astype(dtype), preferred_element_type=jnp.float32)

    def flip(x):
        return jnp.where(reverse, x[::-1], x)

    def step(state, xs):
        drive, t = xs
        product = dot(state[0], weights.recurrent)
        if weights.recurrent_bias is not None:
            product += weights.recurrent_bias[None]
        new = cell.step(state, *(tuple(jnp.split(x, cell.gates, -1)) for x in (drive, product)))
        real = True if lengths is None else (t < lengths)[:, None]
        state = tuple(jnp.where(real, a, b) for a, b in zip(new, state, strict=True))
        return state, jnp.where(real, state[0], 0).astype(dtype)

    drive = dot(flip(inputs), weights.input) + weights.bias[None, None]
    state, outputs = lax.scan(step, state, (drive, flip(jnp.arange(len(inputs)))))
    return flip(outputs), state
