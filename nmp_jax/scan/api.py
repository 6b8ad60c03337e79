"""The entry point: checks the arguments, and hands them to the chosen implementation."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Shaped

from nmp_jax.scan.cells import Cell, State
from nmp_jax.scan.choice import choose
from nmp_jax.scan.reference import reference_scan
from nmp_jax.scan.target import product_dtype
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.xla import xla_scan


def scan(
    cell: Cell,
    weights: Weights,
    inputs: Shaped[Array, "T B I"],
    state: State | None = None,
    *,
    lengths: Int[Array, " B"] | None = None,
    reverse: bool | Bool[Array, ""] = False,
    implementation: str = "auto",
    precision: str = "mixed",
) -> tuple[Float[Array, "T B H"], State]:
    """Runs a recurrent layer over a batch of sequences."""
    units = weights.recurrent.shape[0]
    inputs = jnp.asarray(inputs)
    state = cell.zero_state(inputs.shape[1], units) if state is None else tuple(state)
    if choose(cell, units, implementation, precision).name == "reference":
        return reference_scan(cell, weights, inputs, state, lengths, reverse)
    return xla_scan(cell, weights, inputs, state, lengths, reverse, product_dtype(precision))
