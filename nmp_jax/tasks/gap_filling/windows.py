"""Pieces as one array of bits, and the runs of windows that are cut from it on the device.

A window is W heard steps and the W steps after them, inside one piece. A run is up to T consecutive
windows, so it spans T + 2W - 1 steps.
"""

import heapq
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped, UInt8

from data_pipeline import Piece
from nmp_jax.models.base import windows_of


class Runs(NamedTuple):
    """Arrays of one shape."""

    first: Any  # step of the joined pieces at which the run's first window starts
    length: Any  # in windows; 0 is padding
    opens_piece: Any


class Rolls(NamedTuple):
    bits: UInt8[Any, "S bytes"]
    runs: Runs


class Block(NamedTuple):
    """B runs side by side."""

    steps: Bool[Array, "T+2W-1 B K"]
    real: Bool[Array, "T B"]

    @property
    def window(self) -> int:
        return (len(self.steps) - len(self.real) + 1) // 2

    @property
    def lead_in(self) -> Shaped[Array, "W-1 B K"]:
        return self.steps[: self.window - 1].astype(jnp.float32)

    @property
    def inputs(self) -> Shaped[Array, "T B K"]:
        """The last heard step of each window."""
        return self.steps[self.window - 1 : -self.window].astype(jnp.float32)

    @property
    def heard(self) -> Bool[Array, "T B W K"]:
        return windows_of(self.steps[: -self.window], self.window)

    @property
    def targets(self) -> Bool[Array, "T B W K"]:
        return windows_of(self.steps[self.window :], self.window)


def window_count(piece: Piece, window: int) -> int:
    return max(0, piece.steps - 2 * window + 1)


def cut_runs(
    pieces: Sequence[Piece], window: int, run_length: int, limit: int | None = None
) -> Rolls:
    """Cuts each piece into consecutive runs; with a `limit`, stops after that many windows."""
    windows = np.array([window_count(piece, window) for piece in pieces])
    if limit is not None:
        windows = np.clip(limit - (windows.cumsum() - windows), 0, windows)
        pieces = pieces[: np.flatnonzero(windows)[-1] + 1]
        windows = windows[: len(pieces)]
    starts = np.cumsum([0, *(piece.steps for piece in pieces)])
    counts = -(-windows // run_length)
    owner = np.repeat(np.arange(len(pieces)), counts)
    offset = run_length * (np.arange(len(owner)) - (counts.cumsum() - counts)[owner])
    runs = Runs(
        first=(starts[owner] + offset).astype(np.int32),
        length=np.minimum(run_length, windows[owner] - offset).astype(np.int32),
        opens_piece=offset == 0,
    )
    return Rolls(np.concatenate([piece.packed_roll for piece in pieces]), runs)


def into_lanes(rolls: Rolls, lanes: int) -> Rolls:
    """Lays the runs out as [blocks, lanes]. A piece stays in one lane, which carries its state."""
    opening = np.flatnonzero(rolls.runs.opens_piece)
    sizes = np.diff(opening, append=len(rolls.runs.first))
    block, lane = np.empty((2, sizes.sum()), int)
    filled = [(0, index) for index in range(lanes)]
    for piece in np.argsort(-sizes, kind="stable"):  # longest first, each into the emptiest lane
        depth, emptiest = filled[0]
        own = slice(opening[piece], opening[piece] + sizes[piece])
        block[own], lane[own] = depth + np.arange(sizes[piece]), emptiest
        heapq.heapreplace(filled, (depth + sizes[piece], emptiest))

    def laid_out(values: np.ndarray) -> np.ndarray:
        grid = np.zeros((block.max() + 1, lanes), values.dtype)
        grid[block, lane] = values
        return grid

    return Rolls(rolls.bits, Runs(*map(laid_out, rolls.runs)))


def read_block(
    bits: UInt8[Array, "S bytes"], runs: Runs, length: int, window: int, keys: int
) -> Block:
    """Past a run's end comes other music, which `real` masks and causality keeps harmless."""
    where = runs.first + jnp.arange(length + 2 * window - 1)[:, None]
    steps = jnp.unpackbits(jnp.take(bits, where, 0, mode="clip"), -1, count=keys)
    return Block(steps.astype(bool), jnp.arange(length)[:, None] < runs.length)


def transposed(steps: Bool[Array, "S B K"], semitones: Int[Array, "B"]) -> Bool[Array, "S B K"]:
    """Moves each run up the keyboard; notes that leave it are dropped."""
    keys = steps.shape[-1]

    def move(run: Bool[Array, "S K"], shift: Int[Array, ""]) -> Bool[Array, "S K"]:
        return jax.lax.dynamic_slice_in_dim(
            jnp.pad(run, ((0, 0), (keys, keys))), keys - shift, keys, 1
        )

    return jax.vmap(move, (1, 0), 1)(steps, semitones)
