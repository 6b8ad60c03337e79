"""Which implementation runs, and why."""

import functools
import logging
from typing import Literal, NamedTuple, get_args

from data_pipeline.errors import UserError, nearest
from nmp_jax.scan.cells import Cell
from nmp_jax.scan.target import Target, current_target, product_dtype

Implementation = Literal["auto", "reference", "xla", "kernel"]

logger = logging.getLogger(__name__)


class Choice(NamedTuple):
    name: str
    reason: str


def choose(
    cell: Cell, units: int, implementation: str = "auto", precision: str = "mixed"
) -> Choice:
    """Picks the fastest implementation that applies, or checks the one that is named."""
    if implementation not in get_args(Implementation):
        hint = nearest(implementation, get_args(Implementation))
        raise UserError(f'implementation is "{implementation}"; {hint}')
    product_dtype(precision)
    return _choose(cell, units, implementation, precision, current_target())


@functools.cache
def _choose(cell: Cell, units: int, implementation: str, precision: str, target: Target) -> Choice:
    obstacle = f"the kernel needs a Hopper GPU, and this is {target.kind}"
    if implementation == "kernel":
        raise UserError(f'{obstacle}; use implementation "auto"')
    if implementation == "auto":
        choice = Choice("xla", obstacle)
    else:
        choice = Choice(implementation, "it was asked for by name")
    logger.info("%s, %d units: %s scan (%s)", cell.name, units, *choice)
    return choice
