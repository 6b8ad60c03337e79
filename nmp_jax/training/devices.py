"""How work is shared among devices. This is the only module that uses `jax.pmap`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from nmp_jax.tasks import Dataset, Tree

AXIS = "devices"
CPU_BLOCK_STEPS = 800  # a block's activations then stay in the processor's cache
CPU_DEVICE_STEPS = 256  # with less work, a core spends more on the exchange than it saves


@dataclasses.dataclass(frozen=True)
class Layout:
    """Either the devices share the rows of every batch, or each has trials of its own.

    Attributes:
        devices: Of all hosts, where they share batches.
        share_batch: Whether every device holds every trial.
        block_steps: Gradients are summed over blocks of about this many time steps.
        vmap_trials: Whether a device runs its trials at once, or one after another.
    """

    devices: tuple[Any, ...]
    share_batch: bool
    block_steps: int | None
    vmap_trials: bool

    @classmethod
    def for_one_trial(cls, training: Dataset) -> "Layout":
        devices, block_steps = jax.devices(), None
        if jax.default_backend() == "cpu":
            block_steps = CPU_BLOCK_STEPS
            if jax.process_count() == 1:
                worthwhile = training.rows * training.row_steps // CPU_DEVICE_STEPS
                devices = devices[: max(1, min(worthwhile, training.rows))]
        return cls(tuple(devices), True, block_steps, vmap_trials=False)

    @property
    def local_count(self) -> int:
        return sum(device.process_index == jax.process_index() for device in self.devices)

    def own_rows(self, data: Dataset) -> Int[Array, "blocks B"]:
        """This device's rows of a batch. They are dealt out, so all devices skip alike."""
        sharers = len(self.devices) if self.share_batch else 1
        rows = -(-data.rows // sharers)
        blocks = min(rows, -(-rows * data.row_steps // self.block_steps)) if self.block_steps else 1
        own = jnp.arange(blocks * -(-rows // blocks)).reshape(blocks, -1)
        return own * sharers + jax.lax.axis_index(AXIS) if self.share_batch else own

    def total(self, tree: Tree) -> Tree:
        """Sums over the devices that share a batch."""
        return jax.lax.psum(tree, AXIS) if self.share_batch else tree

    def compile(self, function: Callable[..., Tree]) -> Callable[..., Tree]:
        """Runs `function(trial, shared)` for each trial, on `spread` and `replicate`d arrays."""

        def on_device(trials: Tree, shared: Tree) -> Tree:
            if self.vmap_trials:
                return jax.vmap(function, (0, None))(trials, shared)
            return jax.lax.map(lambda trial: function(trial, shared), trials)

        return jax.pmap(on_device, AXIS, devices=self.devices)

    def replicate(self, tree: Tree) -> Tree:
        """Host arrays that give each device a copy."""
        return jax.tree.map(
            lambda leaf: np.broadcast_to(leaf, (self.local_count, *np.shape(leaf))), tree
        )

    def spread(self, trials: Tree) -> Tree:
        """From host arrays with a leading axis of trials to [devices, trials on each]."""
        if self.share_batch:
            return self.replicate(trials)
        return jax.tree.map(
            lambda leaf: leaf.reshape(self.local_count, -1, *leaf.shape[1:]), trials
        )

    def place(self, tree: Tree) -> Tree:
        """Moves the result of `spread` or `replicate` to the devices, once."""
        return jax.pmap(lambda arrays: arrays, devices=self.devices)(tree)

    def gather(self, tree: Tree) -> Tree:
        """The inverse of `spread`."""
        if self.share_batch:
            return jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0))[0], tree)
        return jax.tree.map(lambda leaf: np.asarray(leaf).reshape(-1, *leaf.shape[2:]), tree)
