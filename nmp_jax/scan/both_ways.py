"""Both directions of the XLA scan on a CPU, in one loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from nmp_jax.scan.cells import Cell, State
from nmp_jax.scan.hoisted import Layer, after_loop, before_loop
from nmp_jax.scan.lockstep import in_lockstep
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.wiring import wiring_of
from nmp_jax.scan.xla import InPlaceLoops, real_steps

Result = tuple[Float[Array, "T B H"], State]


@functools.partial(jax.jit, static_argnums=0)
def both_ways(
    cell: Cell,
    weights: tuple[Weights, Weights],
    inputs: Shaped[Array, "T B I"],
    states: tuple[State, State],
    lengths: Int[Array, " B"] | None,
) -> list[Result]:
    weights, inputs, states = jax.tree.map(
        lambda x: x.astype(jnp.float32), (weights, inputs, states)
    )
    real = None if lengths is None else real_steps(len(inputs), lengths)
    flipped, flipped_real = jax.tree.map(lambda x: x[::-1], (inputs, real))
    layers = (
        Layer(weights[0], inputs, states[0], real, False),
        Layer(weights[1], flipped, states[1], flipped_real, False),
    )
    (forward, first), (reverse, second) = _scans(InPlaceLoops(wiring_of(cell), False), layers)
    results = [(forward, first), (reverse[::-1], second)]
    return results if real is None else [(jnp.where(real, x, 0), final) for x, final in results]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scans(loops: InPlaceLoops, layers: tuple[Layer, ...]) -> list[Result]:
    return _forward(loops, layers, save=False)[0]


def _forward(
    loops: InPlaceLoops, layers: tuple[Layer, ...], save: bool = True
) -> tuple[list[Result], Any]:
    ran = in_lockstep(
        [loops.forward_loop(*before_loop(loops, each), save) for each in layers], False
    )
    outputs, finals, saved = zip(*ran, strict=True)
    return [*zip(outputs, finals, strict=True)], (layers, outputs, saved)


def _backward(loops: InPlaceLoops, residuals: Any, cotangents: list[Result]) -> tuple[Any]:
    layers, outputs, saved = residuals
    back = [
        loops.backward_loop(kept, layer.recurrent, layer.schedule, *cotangent)
        for layer, kept, cotangent in zip(layers, saved, cotangents, strict=True)
    ]
    ran = zip(layers, outputs, in_lockstep(back, True), strict=True)
    return (
        tuple(after_loop(loops, layer, output, *from_loop) for layer, output, from_loop in ran),
    )


_scans.defvjp(_forward, _backward)
