"""The ordered table of the scan's back ends, and running one of them as a compiled function."""

import os
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from nmp_jax.scan.cells import State
from nmp_jax.scan.cpu import vector_math
from nmp_jax.scan.cpu.layer import kernel_scan as cpu_scan
from nmp_jax.scan.elementwise import unsupported
from nmp_jax.scan.gpu import operations
from nmp_jax.scan.gpu.plan import MAX_UNITS, backward_plan, forward_plan
from nmp_jax.scan.inputs import Inputs, flat_windows
from nmp_jax.scan.reference import reference_scan
from nmp_jax.scan.target import HOPPER, Target
from nmp_jax.scan.weights import Weights
from nmp_jax.scan.wiring import Wiring
from nmp_jax.scan.xla import xla_scan

JAX_HAS_KERNEL = jax.__version_info__ >= (0, 11, 2)  # the GPU's; the CPU's runs on any
ACCELERATOR_UNROLL = 8  # there, a turn of a loop costs as much as a step's work

Result = tuple[Float[Array, "T B H"], State]


class Setup(NamedTuple):
    """What a back end is compiled for."""

    wiring: Wiring
    precision: str
    target: Target


class Backend(NamedTuple):
    """One way to run a layer.

    Attributes:
        name: The `implementation` that asks for it.
        platforms: Where it runs.
        scan: A function of (setup, weights, inputs, state, lengths, reverse).
        obstacle: Says why it cannot run a layer of that many units, if it cannot.
        checked_units: For a kernel, the width at which to check the code that a layer will run.
    """

    name: str
    platforms: tuple[str, ...]
    scan: Callable[..., Result]
    obstacle: Callable[[Setup, int], str | None] = lambda setup, units: None
    checked_units: Callable[[int], int] | None = None


def platform_obstacle(target: Target, precision: str) -> str | None:
    """Says why the device can run no kernel at all, if it cannot."""
    if target.platform == "cpu":
        if os.name != "posix":
            return "the CPU kernel needs Linux or macOS"
        return None if target.instruction_set else "the CPU kernel needs SSE4.2 or NEON"
    if target.compute_capability != HOPPER.compute_capability:
        return f"the kernel needs a Hopper GPU, and the device is {target.kind}"
    if not JAX_HAS_KERNEL:
        return f"the kernel needs JAX 0.11.2 or newer, and this is {jax.__version__}"
    if precision != "mixed":
        return f"the kernel multiplies in bfloat16, and precision is {precision}"
    return None


def _gpu_scan(setup: Setup, weights: Weights, inputs: Inputs, *rest: Any) -> Result:
    from nmp_jax.scan.gpu.loops import kernel_scan  # JAX 0.10 cannot import it

    operands = _operands(setup, inputs)
    return kernel_scan(setup.target.interpret, setup.wiring, weights, operands, *rest)


def _gpu_obstacle(setup: Setup, units: int) -> str | None:
    wiring, precision, target = setup
    if obstacle := platform_obstacle(target, precision):
        return obstacle
    if units > MAX_UNITS:
        return f"the kernel takes up to {MAX_UNITS} units, and this layer has {units}"
    if not (forward_plan(wiring, units).ring_depth and backward_plan(wiring, units).ring_depth):
        return f"the kernel has no room on the chip for {wiring.cell.gates} gates of {units} units"
    return _lacking(wiring, operations.KNOWN)


def _cpu_scan(setup: Setup, *arguments: Any) -> Result:
    return cpu_scan(setup.target.instructions(setup.precision), setup.wiring, *arguments)


def _cpu_obstacle(setup: Setup, units: int) -> str | None:
    obstacle = platform_obstacle(setup.target, setup.precision)
    return obstacle or _lacking(setup.wiring, vector_math.KNOWN)


def _lacking(wiring: Wiring, known: Collection[str]) -> str | None:
    lacking = ", ".join(unsupported(wiring.traces, known))
    return f"the kernel lacks what {wiring.cell.name} uses: {lacking}" if lacking else None


def _xla_scan(setup: Setup, weights: Weights, inputs: Inputs, *rest: Any) -> Result:
    unroll = 1 if setup.target.platform == "cpu" else ACCELERATOR_UNROLL
    return xla_scan(unroll, setup.wiring, weights, _operands(setup, inputs), *rest)


def _reference_scan(setup: Setup, weights: Weights, inputs: Inputs, *rest: Any) -> Result:
    return reference_scan(setup.wiring.cell, weights, flat_windows(inputs).astype("float32"), *rest)


def _operands(setup: Setup, inputs: Inputs) -> Float[Array, "T B I"]:
    dtype = setup.target.product_dtype(setup.precision)
    return flat_windows(jax.tree.map(lambda x: x.astype(dtype), inputs))


_ANYWHERE = "cpu", "gpu", "tpu"
XLA = Backend("xla", _ANYWHERE, _xla_scan)
BACKENDS = (  # "auto" takes the first that applies
    Backend("kernel", ("gpu",), _gpu_scan, _gpu_obstacle, checked_units=lambda units: units),
    # The CPU kernel's code is the same for every width.
    Backend("kernel", ("cpu",), _cpu_scan, _cpu_obstacle, checked_units=lambda units: 21),
    XLA,
    Backend("reference", _ANYWHERE, _reference_scan),
)


def run(backend: Backend, setup: Setup, *arguments: Any, reverse: bool | Bool[Array, ""]) -> Result:
    """Takes the arguments of `_run`. A direction that is a Python bool stays one."""
    compiled = _with_fixed_direction if isinstance(reverse, bool) else _with_traced_direction
    return compiled(backend, setup, *arguments, reverse)


def _run(
    backend: Backend,
    setup: Setup,
    weights: Weights,
    inputs: Inputs,
    state: State,
    lengths: Int[Array, " B"] | None,
    reverse: bool | Bool[Array, ""],
) -> Result:
    weights, state = jax.tree.map(lambda x: x.astype(jnp.float32), (weights, state))
    steps, batch, _ = inputs.shape
    if not (steps and batch):
        dtype = setup.target.product_dtype(setup.precision)
        return jnp.zeros((steps, batch, len(weights.recurrent)), dtype), state
    return backend.scan(setup, weights, inputs, state, lengths, reverse)


_with_traced_direction = jax.jit(_run, static_argnames=("backend", "setup"))
_with_fixed_direction = jax.jit(_run, static_argnames=("backend", "setup", "reverse"))
