"""The scan for any device, in ordinary XLA operations.

It keeps each step's terms as one row, and recomputes the cell from that on the way back.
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

Real = Bool[Array, "T B 1"] | None  # the schedule of these loops: which steps are real, if not all


def xla_scan(
    unroll: int,
    wiring: Wiring,
    weights: Weights,
    inputs: Float[Array, "T B I"],
    state: State,
    lengths: Int[Array, " B"] | None,
    reverse: bool | Bool[Array, ""],
) -> tuple[Float[Array, "T B H"], State]:
    real = None if lengths is None else real_steps(len(inputs), lengths)
    if isinstance(reverse, bool):
        loops = XlaLoops(wiring, reverse, unroll)
        outputs, final = hoisted_scan(loops, weights, inputs, state, real, reverse)
        return masked(outputs, lengths), final

    def in_order(x: Array) -> Array:
        # Flipping whole arrays keeps gathers out of the loops when directions are vmapped.
        return jnp.where(reverse, x[::-1], x)

    real = None if real is None else in_order(real)
    outputs, final = hoisted_scan(
        XlaLoops(wiring, False, unroll), weights, in_order(inputs), state, real, False
    )
    return masked(in_order(outputs), lengths), final


def masked(outputs: Float[Array, "T B H"], lengths: Int[Array, " B"] | None) -> Array:
    return outputs if lengths is None else jnp.where(real_steps(len(outputs), lengths), outputs, 0)


def real_steps(steps: int, lengths: Int[Array, " B"]) -> Bool[Array, "T B 1"]:
    return jnp.arange(steps)[:, None, None] < lengths[None, :, None]


@dataclasses.dataclass(frozen=True)
class XlaLoops:
    """`hoisted.Loops`, each as a `lax.scan`."""

    wiring: Wiring
    reverse: bool
    unroll: int

    def forward(
        self,
        drive: Float[Array, "T B gates*H"],
        recurrent: Float[Array, "H gates*H"],
        biases: Float[Array, " terms*H"],
        state: State,
        schedule: Real,
        save: bool,
    ) -> tuple[Float[Array, "T B H"], State, Any]:
        wiring = self.wiring

        def step(state: State, per_step: Any) -> Any:
            from_input, real = per_step
            from_input = jnp.pad(from_input, [(0, 0), (0, len(biases) - from_input.shape[-1])])
            from_state = product("bh,hg->bg", state[0].astype(recurrent.dtype), recurrent)
            row = (from_input + biases[None] + wiring.to_terms(from_state)).astype(recurrent.dtype)
            saved = wiring.states_read(state), row
            state = wiring.step(state, self._split(row), real)
            return state, (state[0].astype(row.dtype), saved if save else None)

        final, (outputs, saved) = lax.scan(
            step, state, (drive, schedule), reverse=self.reverse, unroll=self.unroll
        )
        return outputs, final, saved

    def backward(
        self,
        saved: Any,
        recurrent: Float[Array, "H gates*H"],
        schedule: Real,
        d_outputs: Float[Array, "T B H"],
        d_final: State,
    ) -> tuple[Float[Array, "T B terms*H"], State]:
        def step(d_next: State, per_step: Any) -> Any:
            (read, row), real, d_output = per_step
            d_next = (d_next[0] + d_output, *d_next[1:])
            (d_h, *d_rest), d_terms = self.wiring.step_back(read, self._split(row), real, d_next)
            d_row = jnp.concatenate(d_terms, axis=-1).astype(recurrent.dtype)
            d_h += product("bg,gh->bh", self.wiring.to_gates(d_row), transposed)
            return (d_h, *d_rest), d_row

        per_step, transposed = (saved, schedule, d_outputs), recurrent.T
        d_state, d_terms = lax.scan(
            step, d_final, per_step, reverse=not self.reverse, unroll=self.unroll
        )
        return d_terms, d_state

    def _split(self, row: Float[Array, "B terms*H"]) -> Terms:
        return tuple(jnp.split(row.astype(jnp.float32), self.wiring.terms, axis=-1))
