"""The products around a scan. On a CPU they run as kernels too, and elsewhere as XLA's."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from nmp_jax.scan import self_check
from nmp_jax.scan.backends import cpu_obstacle
from nmp_jax.scan.choice import checked, refusal
from nmp_jax.scan.cpu import matmul, readout
from nmp_jax.scan.cpu.instruction_sets import InstructionSet
from nmp_jax.scan.cpu.readout import LossAndSlope
from nmp_jax.scan.hoisted import product
from nmp_jax.scan.inputs import windows_of
from nmp_jax.scan.self_check import normal
from nmp_jax.scan.target import Target, current_target, product_dtype

Error = Callable[[InstructionSet], float]


def affine(
    left: Float[Array, "*M K"],
    right: Float[Array, "K N"],
    bias: Float[Array, " N"] | None = None,
    implementation: str = "auto",
    precision: str = "mixed",
    dtype: DTypeLike | None = None,
) -> Float[Array, "*M N"]:
    """Returns `left @ right + bias` in `dtype`, which by default is `product_dtype(precision)`."""
    operand, rows = product_dtype(precision), left.reshape(-1, len(right))
    dtype = dtype or operand
    isa = _kernel("products", _affine_error, implementation, precision, current_target())
    if isa and left.size:
        operands = jax.tree.map(lambda x: x.astype(operand), (rows, right, bias))
        result = _native_affine(isa, *operands)
    else:
        result = product("mk,kn->mn", rows.astype(operand), right.astype(operand), dtype)
        result = result if bias is None else result + bias.astype(dtype)[None]
    return result.reshape(*left.shape[:-1], right.shape[1])


def readout_loss(
    loss: LossAndSlope,
    hidden: Float[Array, "T B F"],
    matrix: Float[Array, "F W*K"],
    bias: Float[Array, " W*K"],
    targets: Bool[Array, "T*every+W-1 B K"],
    lengths: Int[Array, " B"],
    every: int,
    implementation: str = "auto",
    precision: str = "mixed",
) -> Float[Array, ""]:
    """Sums the loss of an output layer's logits against the last of each `every` windows of a roll.

    `loss` maps a logit and its target to their loss and its derivative, elementwise.
    """
    arguments = hidden, matrix, bias, targets, lengths
    if isa := _kernel("output layers", _readout_error, implementation, precision, current_target()):
        return _native_readout(isa, loss, every, *arguments)
    windows = windows_of(targets, len(bias) // targets.shape[-1], every)
    logits = affine(hidden, matrix, bias, implementation, precision).reshape(windows.shape)
    return summed_loss(loss, logits, windows, jnp.arange(len(hidden))[:, None] < lengths[None])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def summed_loss(
    loss: LossAndSlope,
    logits: Float[Array, "T B W K"],
    targets: Bool[Array, "T B W K"],
    real: Bool[Array, "T B"],
) -> Float[Array, ""]:
    """Sums `loss` over the real windows. Its value and its gradient share one pass."""
    return _summed_forward(loss, logits, targets, real)[0]


def _summed_forward(loss: LossAndSlope, logits: Array, targets: Array, real: Array) -> tuple:
    values, slopes = loss(logits.astype(jnp.float32), targets)
    slopes = jnp.where(real[:, :, None, None], slopes, 0).astype(logits.dtype)
    return jnp.where(real, values.sum((2, 3)), 0).sum(), slopes


summed_loss.defvjp(
    _summed_forward, lambda _, slopes, scale: ((scale * slopes).astype(slopes.dtype), None, None)
)

_native_affine = jax.jit(matmul.affine, static_argnums=0)
_native_readout = jax.jit(readout.summed_loss, static_argnums=(0, 1, 2))


@functools.cache
def _kernel(
    subject: str, error: Error, implementation: str, precision: str, target: Target
) -> InstructionSet | None:
    """Returns what to compile a CPU kernel for, or None if XLA is to do the work."""
    if target.platform != "cpu" or implementation not in ("auto", "kernel"):
        return None

    def check() -> str | None:
        return self_check.fault(subject, precision, lambda: error(target.instructions(precision)))

    obstacle = cpu_obstacle(target) or checked(check, target, implementation)
    if obstacle and implementation == "kernel":
        raise refusal(obstacle)
    return None if obstacle else target.instructions(precision)


def _affine_error(isa: InstructionSet) -> float:
    return self_check.relative_error(
        lambda _, *operands: matmul.affine(isa, *operands),
        lambda _, *operands: affine(*operands, implementation="xla"),
        *(normal(11, 37), normal(37, 21), normal(21)),
    )


def _readout_error(isa: InstructionSet) -> float:
    def squared(logit: Array, target: Array) -> tuple[Array, Array]:
        return (logit - target) ** 2, 2 * (logit - target)

    data = normal(8, 5, 21)[0] > 0, np.arange(5, dtype=np.int32) % 4
    return self_check.relative_error(
        lambda _, *layer: readout.summed_loss(isa, squared, 2, *layer, *data),
        lambda _, *layer: readout_loss(squared, *layer, *data, 2, implementation="xla"),
        *(normal(3, 5, 19), normal(19, 63), normal(63)),
    )
