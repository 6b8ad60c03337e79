"""Orbax checkpoints of a whole population, as host arrays that restore on any devices."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from flax import serialization
from orbax.checkpoint import v1 as ocp

from data_pipeline import UserError
from nmp_jax.tasks import Tree

FORMAT = 1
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
        try:
            self._checkpointer.save(number, stored, force=True)
        except ValueError as error:  # how TensorStore reports a full disk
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
    logging.getLogger("absl").setLevel(logging.ERROR)  # Orbax warns of every array's sharding
    context = ocp.Context()
    if jax.process_count() > 1:  # the first host has the whole state, and the others take no part
        context.multiprocessing.active_processes = {0}
        context.multiprocessing.barrier_sync_key_prefix = "leader"
    with ocp.training.Checkpointer(
        folder.resolve(),
        context=context,
        preservation_policy=ocp.training.preservation_policies.LatestN(KEPT),
        cleanup_tmp_directories=True,
    ) as checkpointer:
        yield Checkpoints(checkpointer)
