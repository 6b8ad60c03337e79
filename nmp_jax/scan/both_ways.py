"""Two XLA scans, such as a layer's two directions, on a CPU, in one loop."""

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
from nmp_jax.scan.xla import InPlaceLoops, masked, real_steps

Result = tuple[Float[Array, "T B H"], State]


@functools.partial(jax.jit, static_argnums=(0, 1))
def both_ways(
    cell: Cell,
    reverses: tuple[bool, bool],
    weights: tuple[Weights, Weights],
    inputs: tuple[Shaped[Array, "T B I"], Shaped[Array, "T B I"]],
    states: tuple[State, State],
    lengths: Int[Array, " B"] | None,
) -> list[Result]:
    def turned(tree: Any, reverse: bool) -> Any:
        return jax.tree.map(lambda x: x[::-1], tree) if reverse else tree

    ways = jax.tree.map(
        lambda x: x.astype(jnp.float32), [*zip(weights, inputs, states, strict=True)]
    )
    real = None if lengths is None else real_steps(len(inputs[0]), lengths)
    layers = tuple(
        Layer(own, turned(steps, reverse), state, turned(real, reverse), False)
        for (own, steps, state), reverse in zip(ways, reverses, strict=True)
    )
    ran = zip(_scans(InPlaceLoops(wiring_of(cell), False), layers), reverses, strict=True)
    return [(masked(turned(outputs, reverse), lengths), final) for (outputs, final), reverse in ran]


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
