"""The works that a model has seen, small enough to be stored inside it."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Bool, UInt32

from data_pipeline.works import ONE_IN, HashIndex, Work

if TYPE_CHECKING:
    from data_pipeline.corpus import Piece

SKETCH_SIZE = 192
_ENOUGH_HITS = 4


@dataclasses.dataclass(frozen=True, eq=False)
class WorkSet:
    """Keeps the lowest hashes of each work, which are a fair sample of its sequences."""

    hashes: UInt32[np.ndarray, "S"]  # the sketches, end to end
    lengths: UInt32[np.ndarray, "W"]  # of each sketch
    ceilings: UInt32[np.ndarray, "W"]  # a sketch has every hash of its work up to this one

    @classmethod
    def of(cls, pieces: Iterable["Piece"]) -> "WorkSet":
        works = {piece.work.digest: piece.work for piece in pieces}.values()
        sketches = [work.hashes[:SKETCH_SIZE] for work in works]
        ceilings = [
            work.hashes[SKETCH_SIZE - 1] if len(work.hashes) > SKETCH_SIZE else 0xFFFF_FFFF
            for work in works
        ]
        return cls(
            np.concatenate([np.empty(0, np.uint32), *sketches]),
            np.array([len(sketch) for sketch in sketches], np.uint32),
            np.array(ceilings, np.uint32),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        return dict(vars(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "WorkSet":
        return cls(*(np.asarray(arrays[f.name], np.uint32) for f in dataclasses.fields(cls)))

    def contains(self, pieces: Iterable["Piece"]) -> Bool[np.ndarray, "N"]:
        """True for each piece that is the same work as one in the set."""
        index = HashIndex(np.split(self.hashes, self.lengths.cumsum()[:-1]))
        return np.array([self._holds(piece.work, index) for piece in pieces], bool)

    def _holds(self, work: Work, index: HashIndex) -> bool:
        owners, hits, _ = index.vote(work.hashes)
        ceilings = self.ceilings[owners]
        sampled = np.minimum(self.lengths[owners], work.hashes.searchsorted(ceilings, "right"))
        enough = (ceilings == 0xFFFF_FFFF) | (hits >= _ENOUGH_HITS)
        return bool((enough & (hits * ONE_IN >= sampled)).any())
