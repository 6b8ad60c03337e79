"""Which implementation runs, and why."""

import functools
import logging
from typing import Literal, NamedTuple, get_args

import jax

from data_pipeline.errors import UserError, nearest
from nmp_jax.scan.cells import Cell
from nmp_jax.scan.kernel.elementwise import unsupported
from nmp_jax.scan.kernel.plan import MAX_UNITS, backward_plan, forward_plan
from nmp_jax.scan.self_check import verify_kernel
from nmp_jax.scan.target import HOPPER, Target, current_target, product_dtype, real_target
from nmp_jax.scan.wiring import Wiring, wiring_of

Implementation = Literal["auto", "reference", "xla", "kernel"]

JAX_HAS_KERNEL = jax.__version_info__ >= (0, 11, 2)

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    name: str
    reason: str


def choose(
    cell: Cell, units: int, implementation: str = "auto", precision: str = "mixed"
) -> Choice:
    """Picks the fastest implementation that applies, or checks the one that is named.

    Each choice is logged once. The kernel is chosen only after it has passed its self-check.

    Raises:
        UserError: If a name is unknown, the named implementation cannot apply, or the kernel fails
            its self-check.
    """
    if implementation not in get_args(Implementation):
        hint = nearest(implementation, get_args(Implementation))
        raise UserError(f'implementation is "{implementation}"; {hint}')
    product_dtype(precision)  # refuses an unknown one
    return _choose(cell, units, implementation, precision, current_target())


@functools.cache
def _choose(cell: Cell, units: int, implementation: str, precision: str, target: Target) -> Choice:
    obstacle = _obstacle(wiring_of(cell), units, precision, target)
    if implementation == "kernel" and obstacle:
        raise UserError(f'{obstacle}; use implementation "auto" or "xla"')
    if implementation != "auto":
        choice = Choice(implementation, "asked for by name")
    elif obstacle:
        choice = Choice("xla", obstacle)
    else:
        choice = Choice("kernel", f"the fastest on {target.kind}")
    if choice.name == "kernel" and target == real_target():
        verify_kernel(cell, units, target)
    logger.info("%s, %d units: %s scan (%s)", cell.name, units, *choice)
    return choice


def _obstacle(wiring: Wiring, units: int, precision: str, target: Target) -> str | None:
    """Why the kernel cannot run this layer, if it cannot."""
    if target.compute_capability != HOPPER.compute_capability:
        return f"the kernel needs a Hopper GPU, and the device is {target.kind}"
    if not JAX_HAS_KERNEL:
        return f"the kernel needs JAX 0.11.2 or newer, and this is {jax.__version__}"
    if precision != "mixed":
        return f"the kernel multiplies in bfloat16, and precision is {precision}"
    if units > MAX_UNITS:
        return f"the kernel takes up to {MAX_UNITS} units, and this layer has {units}"
    if not (forward_plan(wiring, units).ring_depth and backward_plan(wiring, units).ring_depth):
        return f"the kernel has no room on the chip for {wiring.cell.gates} gates of {units} units"
    if operations := unsupported(wiring):
        return f"the kernel lacks what {wiring.cell.name} uses: {', '.join(operations)}"
    return None
