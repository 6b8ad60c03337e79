"""The product of every flattened window with a matrix, in 40% of the multiplications.

Windows overlap, so this is a convolution along time, and Winograd's F(4, 5) gives four outputs of
five taps from 8 products instead of 20. On a CPU, where the direct product is half of a training
step, that pays. Its rounding differs by about 1e-6, and lets a step touch the three before it, so
only gradients use it: predictions come from the direct product and are exactly causal.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nmp_jax.models.base import windows_of

OUTPUTS, TAPS = 4, 5
POINTS = np.array([0, 1, -1, 2, -2, 0.5, -0.5])  # and infinity
TILE = OUTPUTS + TAPS - 1
FEWEST_WINDOWS = 256  # below this, transforming the matrix costs more than is saved

# Without barriers XLA fuses the transforms into the products, and takes slower code for both.
_pin = jax.lax.optimization_barrier


def pays(window: int, windows: int) -> bool:
    return window % TAPS == 0 and windows >= FEWEST_WINDOWS


@jax.custom_vjp
def window_product(
    steps: Float[Array, "T+W-1 B K"], matrix: Float[Array, "W*K G"]
) -> Float[Array, "T B G"]:
    """W must be a multiple of five."""
    return _direct(steps, matrix)


def _direct(
    steps: Float[Array, "T+W-1 B K"], matrix: Float[Array, "W*K G"]
) -> Float[Array, "T B G"]:
    windows = windows_of(steps, len(matrix) // steps.shape[-1])
    return windows.reshape(*windows.shape[:2], -1) @ matrix


def _powers(count: int) -> Float[np.ndarray, "TILE count"]:
    """Evaluates a polynomial of `count` coefficients at the points."""
    return np.vstack([POINTS[:, None] ** np.arange(count), np.eye(count)[-1]])


def _combine(weights: Float[np.ndarray, "M N"], arrays: list[Array]) -> list[Array]:
    terms = (
        [float(w) * x for w, x in zip(row, arrays, strict=True) if abs(w) > 1e-9] for row in weights
    )
    return [sum(rest, first) for first, *rest in terms]


def _forward(steps: Array, matrix: Array) -> tuple[Array, tuple[Array, Array, Array]]:
    (_, batch, keys), width = steps.shape, matrix.shape[1]
    window = len(matrix) // keys
    length = len(steps) - window + 1
    whole = length + -length % OUTPUTS
    padded = jnp.pad(steps, ((0, whole - length), (0, 0), (0, 0)))
    # Each five taps of the window become more channels of one five-tap convolution.
    wide = jnp.concatenate(
        [padded[at : at + whole + TAPS - 1] for at in range(0, window, TAPS)], -1
    )
    tiles = jnp.stack([wide[at : at + whole : OUTPUTS] for at in range(TILE)])
    to_points = np.linalg.inv(_powers(TILE)).T.astype(np.float32)
    inputs = _pin((to_points @ tiles.reshape(TILE, -1)).reshape(TILE, -1, wide.shape[-1]))
    taps = matrix.reshape(-1, TAPS, keys, width)
    filters = _combine(_powers(TAPS), [taps[:, tap].reshape(-1, width) for tap in range(TAPS)])
    products = [_pin(inputs[p] @ _pin(filters[p])).reshape(-1, batch, width) for p in range(TILE)]
    outputs = jnp.stack(_combine(_powers(OUTPUTS).T, products), 1).reshape(whole, batch, width)
    return outputs[:length], (steps, matrix, inputs)


def _backward(saved: tuple[Array, Array, Array], d_outputs: Array) -> tuple[Array, Array]:
    steps, matrix, inputs = saved
    (_, batch, keys), width = steps.shape, matrix.shape[1]
    tiles = jnp.pad(d_outputs, ((0, -len(d_outputs) % OUTPUTS), (0, 0), (0, 0))).reshape(
        -1, OUTPUTS, batch, width
    )
    d_products = _combine(_powers(OUTPUTS), [tiles[:, at] for at in range(OUTPUTS)])
    transposed = _pin(inputs.swapaxes(1, 2))
    d_filters = [
        _pin(transposed[p] @ _pin(d_products[p].reshape(-1, width))).reshape(-1, keys, width)
        for p in range(TILE)
    ]
    d_matrix = jnp.stack(_combine(_powers(TAPS).T, d_filters), 1).reshape(matrix.shape)
    # The compiler drops this one where, as in training, nothing needs it.
    (d_steps,) = jax.vjp(lambda steps: _direct(steps, matrix), steps)[1](d_outputs)
    return d_steps, d_matrix


window_product.defvjp(_forward, _backward)
