"""Orbax checkpoints of a whole population, as host arrays that restore on any devices."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization
from orbax.checkpoint import v1 as ocp

from data_pipeline import UserError
from nmp_jax.tasks import Tree

FORMAT = 1
SPARE_BYTES = 1 << 18  # for what Orbax writes beside the arrays
KEPT = 2  # so that a damaged newest one has a predecessor


class Checkpoints:
    """Each is written under a temporary name and then renamed, so a kill leaves no half of one."""

    def __init__(self, checkpointer: ocp.training.Checkpointer) -> None:
        self._checkpointer = checkpointer

    @property
    def latest(self) -> int | None:
        return self._checkpointer.latest.step if self._checkpointer.latest else None

    def save(self, number: int, tree: Tree) -> None:
        if number == self.latest:
            return
        stored = {"format": FORMAT, "tree": serialization.to_state_dict(tree)}
        needed = SPARE_BYTES + sum(np.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree))
        try:
            # Asked first, since TensorStore's threads print tracebacks when a write fails.
            if shutil.disk_usage(self._checkpointer.directory).free < needed:
                raise OSError(f"the disk is too full for its {needed / 1e6:.1f} MB")
            self._checkpointer.save(number, stored, force=True)
        except (ValueError, OSError) as error:  # TensorStore reports a full disk as the first
            raise UserError(
                f"cannot write a checkpoint in {self._checkpointer.directory}: {str(error)[:200]}; "
                "the earlier ones are kept, so mend that and run the same command again"
            ) from error

    def load(self) -> dict[str, Any]:
        """The latest checkpoint as nested dicts, for `flax.serialization.from_state_dict`."""
        place = Path(self._checkpointer.directory) / str(self.latest)
        try:
            stored: Tree = self._checkpointer.load()
            if stored["format"] <= FORMAT:
                return stored["tree"]
        except Exception as error:  # Orbax has no error type of its own
            raise UserError(
                f"the checkpoint {place} is damaged ({type(error).__name__}); "
                "remove that folder to go on from the one before"
            ) from error
        raise UserError(f"{place} was written by a newer nmp_jax; upgrade to open it")


@contextlib.contextmanager
def open_checkpoints(folder: Path) -> Iterator[Checkpoints]:
    # Orbax warns of every array's sharding, and logs a traceback for each error that it raises.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    context = ocp.Context()
    if jax.process_count() > 1:  # the first host has the whole state, and the others take no part
        context.multiprocessing.active_processes = {0}
        context.multiprocessing.barrier_sync_key_prefix = "leader"
    checkpointer = ocp.training.Checkpointer(
        folder.resolve(),
        context=context,
        preservation_policy=ocp.training.preservation_policies.LatestN(KEPT),
        cleanup_tmp_directories=True,
    )
    try:
        yield Checkpoints(checkpointer)
    finally:
        with contextlib.suppress(ValueError, OSError):  # closing raises a failed save's error again
            checkpointer.close()
