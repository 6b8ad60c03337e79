"""Fits a cell and its gradient to the operations that Mosaic GPU can lower."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array

from nmp_jax.scan.wiring import Wiring

# All elementwise: a block sees one transposed tile, where mixing elements would be wrong.
NATIVE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "square", "sqrt", "rsqrt"}
    | {"exp", "log", "logistic", "tanh", "one_minus_square", "sin", "cos"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"}
    | {"broadcast_in_dim", "convert_element_type"}
)

# The calls that are inlined, and the parameter that holds the body of each.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}


def _integer_power(x: Array, y: int) -> Array:
    power = math.prod([x] * abs(y), start=jnp.ones_like(x))
    return power if y >= 0 else 1 / power


# What Mosaic GPU lacks, wholly or in part, written with what it has.
_STAND_INS: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "stop_gradient": lambda x: x,
    "reshard": lambda x, **_: x,  # JAX 0.11 adds it to a gradient that is traced under `pmap`
    "integer_pow": _integer_power,
    "log1p": lambda x, accuracy: jnp.log(1 + x),
    "expm1": lambda x, accuracy: jnp.exp(x) - 1,
}


@functools.cache
def unsupported(wiring: Wiring) -> tuple[str, ...]:
    """Names what the cell or its gradient uses that the kernel cannot do."""

    def both_ways(x: Array) -> Any:
        state, terms = (x,) * wiring.cell.states, (x,) * wiring.terms
        read = (x,) * len(wiring.read)
        return wiring.step(state, terms, None), wiring.step_back(read, terms, None, state)

    closed = jax.make_jaxpr(both_ways)(jax.ShapeDtypeStruct((2, 3), jnp.float32))
    return tuple(sorted(set(_faults(closed))))


def lowerable(function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)`, traced as a flat list of operations that Mosaic GPU has."""
    closed, shape = jax.make_jaxpr(function, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shape), _inline(closed, jax.tree.leaves(args)))


def _faults(closed: ClosedJaxpr) -> Iterator[str]:
    if any(jnp.ndim(constant) for constant in closed.consts):
        yield "an array constant"
    for eqn in closed.jaxpr.eqns:
        if body := _body(eqn):
            yield from _faults(body)
        elif eqn.primitive.name not in NATIVE | _STAND_INS.keys():
            yield eqn.primitive.name


def _body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    return eqn.params[_CALLS[eqn.primitive.name]] if eqn.primitive.name in _CALLS else None


def _inline(closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    constants = map(np.asarray, closed.consts)  # a kernel cannot close over a device's array
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        if body := _body(eqn):
            results = _inline(body, operands)
        elif stand_in := _STAND_INS.get(eqn.primitive.name):
            results = [stand_in(*operands, **eqn.params)]
        else:
            results = [eqn.primitive.bind(*operands, **eqn.params)]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)
