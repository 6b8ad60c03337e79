"""Fits a cell and its gradient to the operations that Mosaic GPU can lower."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array

from nmp_jax.scan.elementwise import evaluate

# All elementwise: a block sees one transposed tile, where mixing elements would be wrong.
NATIVE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "sign", "max", "min", "square", "sqrt", "rsqrt"}
    | {"exp", "log", "logistic", "tanh", "one_minus_square", "sin", "cos"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "select_n"}
    | {"broadcast_in_dim", "convert_element_type"}
)


def _integer_power(x: Array, y: int) -> Array:
    power = math.prod([x] * abs(y), start=jnp.ones_like(x))
    return power if y >= 0 else 1 / power


# What Mosaic GPU lacks, wholly or in part, written with what it has.
_STAND_INS: dict[str, Callable[..., Array]] = {
    "add_any": lax.add,
    "integer_pow": _integer_power,
    "log1p": lambda x, accuracy: jnp.log(1 + x),
    "expm1": lambda x, accuracy: jnp.exp(x) - 1,
}
KNOWN = NATIVE | _STAND_INS.keys()


def lowerable(function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)`, traced as a flat list of operations that Mosaic GPU has."""
    closed, shape = jax.make_jaxpr(function, return_shape=True)(*args)
    results = evaluate(closed, jax.tree.leaves(args), _apply)
    return jax.tree.unflatten(jax.tree.structure(shape), results)


def _apply(eqn: JaxprEqn, operands: Sequence[Any]) -> Array:
    return _STAND_INS.get(eqn.primitive.name, eqn.primitive.bind)(*operands, **eqn.params)
