"""Which rows there are, and the process that each group of them runs in.

To add rows, give a module `ROWS: dict[str, Callable[[], Row]]`, and list it in `GROUPS`. A group
gets a process of its own, since JAX and the allocator read their settings once, at the start.
"""

import dataclasses
import importlib
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.timing import Row
from data_pipeline.errors import UserError, nearest


@dataclasses.dataclass(frozen=True)
class Group:
    """A module of rows.

    Attributes:
        module: Its name.
        environment: Variables to set in its process.
    """

    module: str
    environment: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def rows(self) -> Mapping[str, Callable[[], Row]]:
        return importlib.import_module(self.module).ROWS


GROUPS = [
    Group("benchmarks.steps"),
    Group("benchmarks.stylenet_step"),
    Group("benchmarks.layers"),
    Group("benchmarks.sweeps"),
    Group("benchmarks.midi_reading"),
]

# glibc then keeps large freed blocks, and does not fault their pages in again on every call.
_TUNED_ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_ARENA_MAX": "1",
}
_SHARED_GPU = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # leaves memory for PyTorch


def measure(only: Sequence[str] = (), tuned_allocator: bool = True) -> Iterator[tuple[str, Row]]:
    """Yields the rows named in `only`, or all rows, each as soon as it has been measured."""
    known = [name for group in GROUPS for name in group.rows]
    for name in only:
        if name not in known:
            raise UserError(f'there is no benchmark "{name}"; {nearest(name, known)}')
    for group in GROUPS:
        names = [name for name in group.rows if name in (only or known)]
        yield from _in_child(group, names, _TUNED_ALLOCATOR if tuned_allocator else {})


def _in_child(
    group: Group, names: Sequence[str], allocator: Mapping[str, str]
) -> Iterator[tuple[str, Row]]:
    if not names:
        return
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.worker", group.module, *names],
        cwd=Path(__file__).parent.parent,
        env={**os.environ, **_SHARED_GPU, **group.environment, **allocator},
        stdout=subprocess.PIPE,
        text=True,
    ) as child:
        for name, line in zip(names, child.stdout or (), strict=False):
            yield name, Row(**json.loads(line))
    if child.returncode:
        raise UserError(f"{group.module} failed with status {child.returncode}; see above")
