"""The scan for any device, in ordinary XLA operations: one set of loops for CPUs, one for others.

Both keep each step's terms as one row, and recompute the cell from it on the way back.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nmp_jax.scan.cells import State
from nmp_jax.scan.hoisted import hoisted_scan, product
from nmp_jax.scan.lockstep import Loop, in_lockstep
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.wiring import Terms, Wiring

Real = Bool[Array, "T B 1"] | None  # the schedule of these loops: which steps are real, if not all

_unrolled_scan = functools.partial(lax.scan, unroll=8)


def xla_scan(
    wiring: Wiring,
    weights: Weights,
    inputs: Float[Array, "T B I"],
    state: State,
    lengths: Int[Array, " B"] | None,
    reverse: bool | Bool[Array, ""],
    on_cpu: bool,
) -> tuple[Float[Array, "T B H"], State]:
    loops = InPlaceLoops if on_cpu else UnrolledLoops
    real = None if lengths is None else real_steps(len(inputs), lengths)
    if isinstance(reverse, bool):
        return hoisted_scan(loops(wiring, reverse), weights, inputs, state, real, reverse)

    def in_order(x: Array) -> Array:
        # Flipping whole arrays keeps gathers out of the loops when directions are vmapped.
        return jnp.where(reverse, x[::-1], x)

    real = None if real is None else in_order(real)
    outputs, final = hoisted_scan(
        loops(wiring, False), weights, in_order(inputs), state, real, False
    )
    return in_order(outputs), final


def masked(outputs: Float[Array, "T B H"], lengths: Int[Array, " B"] | None) -> Array:
    return outputs if lengths is None else jnp.where(real_steps(len(outputs), lengths), outputs, 0)


def real_steps(steps: int, lengths: Int[Array, " B"]) -> Bool[Array, "T B 1"]:
    return jnp.arange(steps)[:, None, None] < lengths[None, :, None]


@dataclasses.dataclass(frozen=True)
class UnrolledLoops:
    """`hoisted.Loops` for GPUs and TPUs, where a turn of a loop costs as much as a step's work."""

    wiring: Wiring
    reverse: bool
    on_cpu = False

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
            row = _row(wiring, _widen(from_input, len(biases)), state, recurrent, biases)
            saved = wiring.states_read(state), row
            state = wiring.step(state, self._split(row), real)
            return state, (state[0].astype(row.dtype), saved if save else None)

        final, (outputs, saved) = _unrolled_scan(
            step, state, (drive, schedule), reverse=self.reverse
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
            (read, row), *rest = per_step
            return _row_back(self.wiring, recurrent.T, d_next, self._split(row), read, *rest)

        per_step = saved, schedule, d_outputs
        d_state, d_terms = _unrolled_scan(step, d_final, per_step, reverse=not self.reverse)
        return d_terms, d_state

    def _split(self, row: Float[Array, "B terms*H"]) -> Terms:
        return tuple(jnp.split(row.astype(jnp.float32), self.wiring.terms, axis=-1))


@dataclasses.dataclass(frozen=True)
class InPlaceLoops:
    """`hoisted.Loops` for CPUs, where page faults on fresh buffers cost more than the cell does.

    One buffer holds the input product, then the terms, then their gradients. A row is only read
    after the step's write, so XLA updates it in place. Unrolled on a GPU, it would be copied.
    """

    wiring: Wiring
    reverse: bool
    on_cpu = True

    def forward(self, *arguments: Any, **named: Any) -> tuple[Float[Array, "T B H"], State, Any]:
        return in_lockstep([self.forward_loop(*arguments, **named)], self.reverse)[0]

    def backward(self, *arguments: Any, **named: Any) -> tuple[Float[Array, "T B terms*H"], State]:
        return in_lockstep([self.backward_loop(*arguments, **named)], not self.reverse)[0]

    def forward_loop(
        self,
        drive: Float[Array, "T B gates*H"],
        recurrent: Float[Array, "H gates*H"],
        biases: Float[Array, " terms*H"],
        state: State,
        schedule: Real,
        save: bool,
    ) -> Loop:
        wiring = self.wiring

        def step(carry: Any, per_step: Any) -> Any:
            (state, buffer), (t, real) = carry, per_step
            row = lax.dynamic_index_in_dim(buffer, t, keepdims=False, allow_negative_indices=False)
            buffer = _write(buffer, t, _row(wiring, row, state, recurrent, biases))
            read = wiring.states_read(state) if save else None
            state = wiring.step(state, self._terms(buffer, t), real)
            return (state, buffer), (state[0].astype(buffer.dtype), read)

        def finish(carry: Any, stacked: Any) -> Any:
            (final, buffer), (outputs, read) = carry, stacked
            return outputs, final, (read, buffer)

        carry, per_step = (state, _widen(drive, len(biases))), (jnp.arange(len(drive)), schedule)
        return Loop(step, carry, per_step, finish)

    def backward_loop(
        self,
        saved: Any,
        recurrent: Float[Array, "H gates*H"],
        schedule: Real,
        d_outputs: Float[Array, "T B H"],
        d_final: State,
    ) -> Loop:
        read, buffer = saved
        first, stride = (0, 1) if self.reverse else (len(buffer) - 1, -1)
        transposed = lax.optimization_barrier(recurrent.T)  # or each step's product transposes it

        def step(carry: Any, per_step: Any) -> Any:
            (d_next, terms, buffer), (t, *rest) = carry, per_step
            d_state, row = _row_back(self.wiring, transposed, d_next, terms, *rest)
            buffer = _write(buffer, t, row)
            return (d_state, self._terms(buffer, t + stride), buffer), None

        carry = d_final, self._terms(buffer, first), buffer
        per_step = jnp.arange(len(buffer)), read, schedule, d_outputs
        return Loop(step, carry, per_step, finish=lambda carry, _: (carry[2], carry[0]))

    def _terms(self, buffer: Float[Array, "T B terms*H"], t: Array | int) -> Terms:
        """Slices each term by itself: splitting one row stops XLA's CPU code from vectorising."""
        _, batch, width = buffer.shape
        shape = 1, batch, width // self.wiring.terms
        slices = (
            lax.dynamic_slice(buffer, (t, 0, start), shape, allow_negative_indices=False)
            for start in range(0, width, shape[-1])
        )
        return tuple(x[0].astype(jnp.float32) for x in slices)


def _row(
    wiring: Wiring, from_input: Array, state: State, recurrent: Array, biases: Array
) -> Float[Array, "B terms*H"]:
    from_state = product("bh,hg->bg", state[0].astype(recurrent.dtype), recurrent)
    return (from_input + biases[None] + wiring.to_terms(from_state)).astype(recurrent.dtype)


def _row_back(
    wiring: Wiring,
    transposed: Float[Array, "gates*H H"],
    d_next: State,
    terms: Terms,
    read: State,
    real: Bool[Array, "B 1"] | None,
    d_output: Float[Array, "B H"],
) -> tuple[State, Float[Array, "B terms*H"]]:
    """The gradients of a step's state and of its row."""
    d_next = (d_next[0] + d_output, *d_next[1:])
    (d_h, *d_rest), d_terms = wiring.step_back(read, terms, real, d_next)
    row = jnp.concatenate(d_terms, axis=-1).astype(transposed.dtype)
    return (d_h + product("bg,gh->bh", wiring.to_gates(row), transposed), *d_rest), row


def _widen(x: Array, width: int) -> Array:
    """Makes room after an input product for the terms that stand apart."""
    return jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, width - x.shape[-1])])


def _write(buffer: Array, t: Array, row: Array) -> Array:
    return lax.dynamic_update_index_in_dim(buffer, row, t, 0, allow_negative_indices=False)
