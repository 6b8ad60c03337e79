"""The three parts of a corpus, and how a split is made so that no work is in two of them."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence

from data_pipeline.works import Work, label_works

SPLITS = ("train", "valid", "test")
SPLIT_SPELLINGS = {**{split: split for split in SPLITS}, "val": "valid", "validation": "valid"}
_HELD_OUT_SHARE = 0.1  # for valid, and again for test


def make_split(works: Sequence[Work], groups: Sequence[str]) -> list[str]:
    """The part of each file. Each work draws its own, so that adding others does not move it."""
    members = defaultdict(list)
    for file, label in enumerate(label_works(works, groups).tolist()):
        members[label].append(file)

    parts: dict[str, list[list[int]]] = {split: [] for split in SPLITS}
    draws = [(_draw(files, works, groups), files) for files in members.values()]
    for draw, files in sorted(draws):
        tenth = int(draw / _HELD_OUT_SHARE)
        parts[{0: "test", 1: "valid"}.get(tenth, "train")].append(files)
    for part in parts.values():
        fullest = max(parts.values(), key=len)
        if not part and len(fullest) > (part is not parts["train"]):
            part.append(fullest.pop(0))

    split_of = {file: split for split in SPLITS for files in parts[split] for file in files}
    return [split_of[file] for file in range(len(works))]


def _draw(files: list[int], works: Sequence[Work], groups: Sequence[str]) -> float:
    """A number in [0, 1) from a work's group name or longest file, which excerpts do not change."""
    if names := [groups[file] for file in files if groups[file]]:
        seed = min(names).encode()
    else:
        _, seed = max((len(works[file].hashes), works[file].digest) for file in files)
    return int.from_bytes(hashlib.sha256(seed).digest()[:6], "big") / (1 << 48)
