"""A dense layer's product, with the matrix's gradient in the form that a CPU is quickest at.

Left to itself, XLA transposes the wide gradient of the outputs rather than the narrow inputs.
"""

from typing import Any

import jax
from jaxtyping import Array, Float

from nmp_jax.scan.hoisted import matrix_gradient


def cpu_dot_general(
    inputs: Float[Array, "*N I"], matrix: Float[Array, "I O"], *_: Any, **__: Any
) -> Float[Array, "*N O"]:
    """For `flax.linen.Dense(dot_general=...)`, which always sums over the inputs' last axis."""
    return _product(inputs, matrix)


@jax.custom_vjp
def _product(inputs: Array, matrix: Array) -> Array:
    return inputs @ matrix


def _backward(saved: tuple[Array, Array], d_outputs: Array) -> tuple[Array, Array]:
    inputs, matrix = saved
    return d_outputs @ matrix.T, matrix_gradient(inputs, d_outputs, on_cpu=True)


_product.defvjp(lambda inputs, matrix: (inputs @ matrix, (inputs, matrix)), _backward)
