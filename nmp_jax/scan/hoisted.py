"""What the XLA scan and the GPU kernel do outside their loops: each product that need not wait.

The input product comes before the forward loop. The backward loop yields only the gradients of the
terms, and the gradients of both matrices are then one large product each.
"""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from nmp_jax.scan.cells import State
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.wiring import Wiring


class Layer(NamedTuple):
    """The arguments of one scan, as `hoisted_scan` takes them."""

    weights: Weights
    inputs: Float[Array, "T B I"]
    state: State
    schedule: Any
    reverse: Any

    @property
    def recurrent(self) -> Float[Array, "H gates*H"]:
        return self.weights.recurrent.astype(self.inputs.dtype)


class Loops(Protocol):
    """The sequential part of a scan. `schedule` says which steps are real, in its own way."""

    @property
    def wiring(self) -> Wiring: ...

    def forward(
        self,
        drive: Float[Array, "T B gates*H"],
        recurrent: Float[Array, "H gates*H"],
        biases: Float[Array, " terms*H"],
        state: State,
        schedule: Any,
        save: bool,
    ) -> tuple[Float[Array, "T B H"], State, Any]:
        """Returns the first state after each step, the final state, and what `backward` needs."""

    def backward(
        self,
        saved: Any,
        recurrent: Float[Array, "H gates*H"],
        schedule: Any,
        d_outputs: Float[Array, "T B H"],
        d_final: State,
    ) -> tuple[Float[Array, "T B terms*H"], State]:
        """Returns the gradients of the terms and of the initial state."""


def product(subscripts: str, x: Array, y: Array, dtype: DTypeLike = jnp.float32) -> Array:
    """An einsum that never lets a GPU or TPU round float32 operands to fewer bits."""
    einsum = functools.partial(jnp.einsum, subscripts)

    def in_float32(x: Array, y: Array) -> Array:
        return einsum(x.astype(jnp.float32), y.astype(jnp.float32), precision="highest").astype(
            dtype
        )

    if x.dtype == jnp.float32:
        return in_float32(x, y)
    # A CPU, when it stands in for an accelerator, lacks some products of bfloat16.
    native = functools.partial(einsum, precision="default", preferred_element_type=dtype)
    return lax.platform_dependent(x, y, cpu=in_float32, default=native)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def hoisted_scan(
    loops: Loops,
    weights: Weights,
    inputs: Float[Array, "T B I"],
    state: State,
    schedule: Any,
    reverse: bool | Bool[Array, ""],
) -> tuple[Float[Array, "T B H"], State]:
    """Products take the dtype of `inputs`. A step that is not real outputs the state it holds."""
    return _forward(loops, weights, inputs, state, schedule, reverse, save=False)[0]


def _forward(
    loops: Loops,
    weights: Weights,
    inputs: Array,
    state: State,
    schedule: Any,
    reverse: bool | Array,
    save: bool = True,
) -> tuple[tuple[Array, State], Any]:
    layer = Layer(weights, inputs, state, schedule, reverse)
    drive, biases = inputs, loops.wiring.term_biases(weights)
    if weights.input is not None:
        drive = product("tbi,ig->tbg", drive, weights.input.astype(drive.dtype), drive.dtype)
    outputs, final, saved = loops.forward(drive, layer.recurrent, biases, state, schedule, save)
    return (outputs, final), (layer, outputs, saved)


def _backward(loops: Loops, residuals: Any, cotangents: tuple[Array, State]) -> tuple[Any, ...]:
    layer, outputs, saved = residuals
    d_terms, d_state = loops.backward(saved, layer.recurrent, layer.schedule, *cotangents)
    wiring, weights, inputs = loops.wiring, layer.weights, layer.inputs
    width, first = weights.bias.size, layer.state[0][None].astype(outputs.dtype)
    previous = jnp.where(
        layer.reverse, jnp.concatenate([outputs[1:], first]), jnp.concatenate([first, outputs[:-1]])
    )
    d_recurrent, d_biases = weight_gradients(previous, d_terms)
    d_inputs, d_matrix = d_terms[..., :width], None
    if weights.input is not None:
        d_matrix = _matrix_gradient(inputs, d_inputs)
        # The compiler drops this product where nothing needs the inputs' gradient.
        d_inputs = product(
            "tbg,ig->tbi", d_inputs, weights.input.astype(inputs.dtype), inputs.dtype
        )
    d_weights = Weights(
        input=d_matrix,
        recurrent=wiring.to_gates(d_recurrent),
        bias=d_biases[:width],
        recurrent_bias=wiring.to_gates(d_biases) if wiring.cell.recurrent_bias else None,
    )
    return d_weights, d_inputs, d_state, None, None


hoisted_scan.defvjp(_forward, _backward)


def weight_gradients(
    inputs: Float[Array, "T B I"],
    d_product: Float[Array, "T B O"],
    real: Bool[Array, "T B"] | None = None,
) -> tuple[Float[Array, "I O"], Float[Array, " O"]]:
    """Returns the gradients of a matrix and of its bias, reading `d_product` only once."""
    features = inputs.shape[-1]
    # A column of ones makes the bias one more row of the matrix. Products want multiples of 8.
    inputs = jnp.pad(inputs, [(0, 0), (0, 0), (0, 8 - features % 8)], constant_values=1)
    inputs = inputs if real is None else jnp.where(real[..., None], inputs, 0)
    both = _matrix_gradient(inputs, d_product)
    return both[:features], both[features]


def _matrix_gradient(
    x: Float[Array, "T B rows"], d_product: Float[Array, "T B columns"]
) -> Float[Array, "rows columns"]:
    return product("ri,rg->ig", *(y.reshape(-1, y.shape[-1]) for y in (x, d_product)))
