"""Runs the implementation that has been chosen, as one compiled function."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from nmp_jax.scan.cells import Cell, State
from nmp_jax.scan.reference import reference_scan
from nmp_jax.scan.target import Target
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.wiring import wiring_of
from nmp_jax.scan.xla import masked, xla_scan

_SETTINGS = ("name", "cell", "target", "dtype")


def run(*arguments: Any, reverse: bool | Bool[Array, ""]) -> tuple[Float[Array, "T B H"], State]:
    """Takes the arguments of `_run`. A direction that is a Python bool stays one."""
    compiled = _with_fixed_direction if isinstance(reverse, bool) else _with_traced_direction
    return compiled(*arguments, reverse)


def _run(
    name: str,
    cell: Cell,
    target: Target,
    dtype: DTypeLike,
    weights: Weights,
    inputs: Shaped[Array, "T B I"],
    state: State,
    lengths: Int[Array, " B"] | None,
    reverse: bool | Bool[Array, ""],
) -> tuple[Float[Array, "T B H"], State]:
    weights, state = jax.tree.map(lambda x: x.astype(jnp.float32), (weights, state))
    dtype = jnp.float32 if name == "reference" else dtype
    steps, batch, _ = inputs.shape
    if not (steps and batch):
        return jnp.zeros((steps, batch, len(weights.recurrent)), dtype), state
    arguments = weights, inputs.astype(dtype), state, lengths, reverse
    if name == "reference":
        return reference_scan(cell, *arguments)
    if name == "xla":
        outputs, final = xla_scan(wiring_of(cell), *arguments, on_cpu=target.platform == "cpu")
    else:
        from nmp_jax.scan.kernel.loops import kernel_scan  # JAX 0.10 cannot import it

        outputs, final = kernel_scan(wiring_of(cell), *arguments, interpret=target.interpret)
    return masked(outputs, lengths), final


_with_traced_direction = jax.jit(_run, static_argnames=_SETTINGS)
_with_fixed_direction = jax.jit(_run, static_argnames=(*_SETTINGS, "reverse"))
