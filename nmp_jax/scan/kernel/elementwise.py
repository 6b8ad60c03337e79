"""Fits a cell and its gradient to the operations that Mosaic GPU can lower."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from nmp_jax.scan.wiring import Wiring

# A block sees a transposed tile of the state, so anything that mixes elements would be wrong there.
SUPPORTED = frozenset(
    "abs add add_any and broadcast_in_dim convert_element_type cos div eq erf exp ge gt "
    "integer_pow le log logistic lt max min mul ne neg not one_minus_square or rsqrt select_n sign "
    "sin sqrt square stop_gradient sub tanh".split()
)

# The calls that are inlined, and the parameter that holds the body of each.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

# Operations that autodiff uses, that Mosaic GPU lacks, and that equal a plainer one.
_STAND_INS: dict[str, Callable[..., Any]] = {"add_any": lax.add, "stop_gradient": lambda x: x}


def unsupported(wiring: Wiring) -> list[str]:
    """Names what the cell or its gradient uses that the kernel cannot do."""

    def both_ways(x: jax.Array) -> Any:
        state, terms = (x,) * wiring.cell.states, (x,) * wiring.terms
        read = (x,) * len(wiring.read)
        return wiring.step(state, terms, None), wiring.step_back(read, terms, None, state)

    closed = jax.make_jaxpr(both_ways)(jax.ShapeDtypeStruct((2, 3), jnp.float32))
    return sorted(set(_faults(closed)))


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
        elif eqn.primitive.name not in SUPPORTED:
            yield eqn.primitive.name


def _body(eqn: JaxprEqn) -> ClosedJaxpr | None:
    return eqn.params[_CALLS[eqn.primitive.name]] if eqn.primitive.name in _CALLS else None


def _inline(closed: ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        if body := _body(eqn):
            results = _inline(body, operands)
        elif stand_in := _STAND_INS.get(eqn.primitive.name):
            results = [stand_in(*operands)]
        else:
            results = [eqn.primitive.bind(*operands, **eqn.params)]
        values.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)
