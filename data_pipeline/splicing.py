"""Writes a file again from its own events, with some left out and others put in."""

import struct
from collections.abc import Iterable
from typing import NamedTuple

from data_pipeline.events import END_OF_TRACK, META, Events


class Placed(NamedTuple):
    track: int
    tick: int
    content: bytes  # with its status byte


def splice(events: Events, placed: Iterable[Placed]) -> bytes:
    """A file with the header and the tracks of `events`. Within a tick, the order given is kept.

    Tracks that followed one another (format 2) are set side by side, at the same times.
    """
    start = events.data.index(b"MThd")
    form, _, division = struct.unpack_from(">HHH", events.data, start + 8)
    bodies = [bytearray() for _ in events.track_end]
    ticks = [0] * len(bodies)
    ending = bytes([META, END_OF_TRACK, 0])
    for track, tick, content in sorted(placed, key=lambda each: each.tick):
        if not content.startswith(ending[:2]):
            bodies[track] += _number(tick - ticks[track]) + content
            ticks[track] = tick
    chunks = [
        struct.pack(">4sIHHH", b"MThd", 6, int(form > 0 or len(bodies) > 1), len(bodies), division)
    ]
    for body, tick, end in zip(bodies, ticks, events.track_end.tolist(), strict=True):
        body.extend(_number(max(end - tick, 0)) + ending)
        chunks.append(struct.pack(">4sI", b"MTrk", len(body)) + body)
    return b"".join(chunks)


def _number(value: int) -> bytes:
    """Seven bits a byte, with the top bit set on all but the last."""
    shifts = range((max(value.bit_length(), 1) - 1) // 7 * 7, -1, -7)
    return bytes(value >> shift & 0x7F | (0x80 if shift else 0) for shift in shifts)
