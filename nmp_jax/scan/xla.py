"""The scan for any device, in ordinary XLA operations.

One buffer holds the input product, then the terms, then their gradients, each row overwritten in
its turn. Fresh buffers would double the memory, and on a CPU their page faults cost a third of the
time. A row is only ever read after the step's write, which lets XLA update the buffer in place.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nmp_jax.scan.cells import State
from nmp_jax.scan.hoisted import hoisted_scan, product
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.wiring import Terms, Wiring

_ACCELERATOR_UNROLL = 8  # spreads the cost of a turn of the loop; a CPU only loses by it


def xla_scan(
    wiring: Wiring,
    weights: Weights,
    inputs: Float[Array, "T B I"],
    state: State,
    lengths: Int[Array, " B"] | None,
    reverse: bool | Bool[Array, ""],
    on_cpu: bool,
) -> tuple[Float[Array, "T B H"], State]:
    real = None if lengths is None else real_steps(len(inputs), lengths)
    if isinstance(reverse, bool):
        return hoisted_scan(
            XlaLoops(wiring, reverse, on_cpu), weights, inputs, state, real, reverse
        )

    def in_order(x: Array) -> Array:
        # Flipping whole arrays keeps gathers out of the loops when directions are vmapped.
        return jnp.where(reverse, x[::-1], x)

    real = None if real is None else in_order(real)
    loops = XlaLoops(wiring, False, on_cpu)
    outputs, final = hoisted_scan(loops, weights, in_order(inputs), state, real, False)
    return in_order(outputs), final


def real_steps(steps: int, lengths: Int[Array, " B"]) -> Bool[Array, "T B 1"]:
    return jnp.arange(steps)[:, None, None] < lengths[None, :, None]


@dataclasses.dataclass(frozen=True)
class XlaLoops:
    """`hoisted.Loops` as two `lax.scan`s. The schedule is a mask of the real steps, or None."""

    wiring: Wiring
    reverse: bool
    on_cpu: bool

    def forward(
        self,
        drive: Float[Array, "T B gates*H"],
        recurrent: Float[Array, "H gates*H"],
        biases: Float[Array, " terms*H"],
        state: State,
        schedule: Bool[Array, "T B 1"] | None,
        save: bool,
    ) -> tuple[Float[Array, "T B H"], State, Any]:
        wiring, dtype = self.wiring, drive.dtype

        def step(carry: Any, per_step: Any) -> Any:
            (state, buffer), (t, real) = carry, per_step
            from_state = product("bh,hg->bg", state[0].astype(dtype), recurrent)
            row = lax.dynamic_index_in_dim(buffer, t, keepdims=False, allow_negative_indices=False)
            buffer = _write(buffer, t, row + biases[None] + wiring.to_terms(from_state))
            following = wiring.step(state, self._read(buffer, t), real)
            read = tuple(state[i] for i in wiring.read) if save else None
            return (following, buffer), (following[0].astype(dtype), read)

        buffer = jnp.pad(drive, [(0, 0), (0, 0), (0, len(biases) - drive.shape[-1])])
        per_step = jnp.arange(len(drive)), schedule
        (final, buffer), (outputs, read) = self._scan(step, (state, buffer), per_step, self.reverse)
        return outputs, final, (read, buffer)

    def backward(
        self,
        saved: Any,
        recurrent: Float[Array, "H gates*H"],
        schedule: Bool[Array, "T B 1"] | None,
        d_outputs: Float[Array, "T B H"],
        d_final: State,
    ) -> tuple[Float[Array, "T B terms*H"], State]:
        wiring, (read, buffer) = self.wiring, saved
        first, stride = (0, 1) if self.reverse else (len(buffer) - 1, -1)
        transposed = lax.optimization_barrier(recurrent.T)  # or each step's product transposes it

        def step(carry: Any, per_step: Any) -> Any:
            ((d_h, *d_rest), terms, buffer), (t, real, read, d_output) = carry, per_step
            d_next = (d_h + d_output, *d_rest)
            (d_h, *d_rest), d_terms = wiring.step_back(read, terms, real, d_next)
            row = jnp.concatenate(d_terms, axis=-1).astype(buffer.dtype)
            buffer = _write(buffer, t, row)
            d_h += product("bg,gh->bh", wiring.to_gates(row), transposed)
            return ((d_h, *d_rest), self._read(buffer, t + stride), buffer), None

        carry = d_final, self._read(buffer, first), buffer
        per_step = jnp.arange(len(buffer)), schedule, read, d_outputs
        (d_state, _, d_terms), _ = self._scan(step, carry, per_step, not self.reverse)
        return d_terms, d_state

    def _scan(self, step: Any, carry: Any, per_step: Any, reverse: bool) -> Any:
        unroll = 1 if self.on_cpu else _ACCELERATOR_UNROLL
        return lax.scan(step, carry, per_step, reverse=reverse, unroll=unroll)

    def _read(self, buffer: Float[Array, "T B terms*H"], t: Array | int) -> Terms:
        """Slices each term by itself: splitting one row stops XLA's CPU code from vectorising."""
        _, batch, width = buffer.shape
        shape = 1, batch, width // self.wiring.terms
        slices = (
            lax.dynamic_slice(buffer, (t, 0, start), shape, allow_negative_indices=False)
            for start in range(0, width, shape[-1])
        )
        return tuple(x[0].astype(jnp.float32) for x in slices)


def _write(buffer: Array, t: Array, row: Array) -> Array:
    row = row.astype(buffer.dtype)
    return lax.dynamic_update_index_in_dim(buffer, row, t, 0, allow_negative_indices=False)
