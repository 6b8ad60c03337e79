"""The pitched notes of a MIDI file: note-ons paired with their note-offs."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Float, Int

from data_pipeline.errors import MidiError
from data_pipeline.events import NOTE_OFF, NOTE_ON, Events, parse_events, read_bytes
from data_pipeline.timing import beats_and_seconds

logger = logging.getLogger(__name__)

DRUM_CHANNEL = 9
MAX_BEATS = 100_000  # 14 hours at 120 beats a minute
_UNCLOSED = -1


@dataclasses.dataclass(frozen=True, eq=False)
class Notes:
    """Notes sorted by start, pitch and end. Drums are left out, and the pedal changes nothing."""

    pitch: Int[np.ndarray, "N"]
    velocity: Int[np.ndarray, "N"]
    start_beats: Float[np.ndarray, "N"]
    end_beats: Float[np.ndarray, "N"]
    start_seconds: Float[np.ndarray, "N"]
    end_seconds: Float[np.ndarray, "N"]
    start_ticks: Int[np.ndarray, "N"]
    end_ticks: Int[np.ndarray, "N"]
    track: Int[np.ndarray, "N"]
    channel: Int[np.ndarray, "N"]  # from 0
    velocity_offset: Int[np.ndarray, "N"]  # where in the file the velocity byte lies
    ticks_per_beat: int | None  # None with SMPTE division, whose ticks count seconds

    def __len__(self) -> int:
        return len(self.pitch)

    @property
    def part(self) -> Int[np.ndarray, "N"]:
        """A number for each pair of a track and a channel: an instrument, or one hand of it."""
        return self.track << 4 | self.channel


def read_midi(path: str | Path) -> Notes:
    """Reads a file's notes, with a warning for damage, or raises `MidiError` naming the file."""
    return read_whole(path)[1]


def read_whole(path: str | Path) -> tuple[Events, Notes]:
    """As `read_midi`, with the events too."""
    try:
        events = parse_events(read_bytes(path))
        notes = to_notes(events)
    except MidiError as error:
        raise MidiError(f"{path}: {error}") from None
    if events.damage:
        logger.warning("%s: %s", path, "; ".join(events.damage))
    return events, notes


def to_notes(events: Events) -> Notes:
    """Pairs the note events; a note that is never switched off ends with its track."""
    on, off = _pair_notes(events)
    track, pitch = events.track[on], events.data1[on]
    end = np.where(off == _UNCLOSED, events.track_end[track], events.tick[off])
    start = events.tick[on]
    order = np.lexsort((end, start << 7 | pitch))
    on, ticks = on[order], np.array([start[order], end[order]])
    beats, seconds = beats_and_seconds(events, ticks)
    if (last := beats.max(initial=0)) > MAX_BEATS:
        raise MidiError(
            f"too long: a note ends at beat {last:,.0f} and the limit is {MAX_BEATS:,}; "
            "remove the stray note or cut the file into parts"
        )
    return Notes(
        pitch=pitch[order],
        velocity=events.data2[on],
        start_beats=beats[0],
        end_beats=beats[1],
        start_seconds=seconds[0],
        end_seconds=seconds[1],
        start_ticks=ticks[0],
        end_ticks=ticks[1],
        track=track[order],
        channel=events.status[on] & 0x0F,
        velocity_offset=events.offset[on] + 1,
        ticks_per_beat=events.ticks_per_beat,
    )


def with_velocities(data: bytes, notes: Notes, velocities: Int[np.ndarray, "N"]) -> bytes:
    """The file's own bytes, patched: writing it anew would lose events that we do not read."""
    patched, changed = np.frombuffer(data, np.uint8).copy(), velocities != notes.velocity
    patched[notes.velocity_offset[changed]] = velocities[changed]
    return patched.tobytes()


def _pair_notes(events: Events) -> tuple[Int[np.ndarray, "N"], Int[np.ndarray, "N"]]:
    """The index of each pitched note-on, and of its note-off. A key is (track, channel, pitch)."""
    channel = events.status & 0x0F
    (index,) = (((events.status & 0xE0) == NOTE_OFF) & (channel != DRUM_CHANNEL)).nonzero()
    key = (events.track << 11 | channel << 7 | events.data1)[index]
    order = key.argsort(kind="stable")
    index, key = index[order], key[order]
    is_on = (events.status[index] >= NOTE_ON) & (events.data2[index] > 0)
    off = _first_on_first_off(index, key, is_on)

    if (off == _UNCLOSED).any():
        # Some converters list the off of a zero-length note before its on. Putting each tick's ons
        # first leaves the ons in their order, so the two pairings compare note by note.
        order = np.lexsort((~is_on, events.tick[index], key))
        other = _first_on_first_off(index[order], key, is_on[order])
        key_number = np.unique(key[is_on], return_inverse=True)[1]
        gain = np.bincount(key_number, off == _UNCLOSED) - np.bincount(
            key_number, other == _UNCLOSED
        )
        off = np.where(gain[key_number] > 0, other, off)
    return index[is_on], off


def _first_on_first_off(
    index: Int[np.ndarray, "E"], key: Int[np.ndarray, "E"], is_on: Bool[np.ndarray, "E"]
) -> Int[np.ndarray, "N"]:
    """The `index` of the off that closes each on, for events sorted by key."""
    if is_on[::2].all() and not is_on[1::2].any() and np.array_equal(key[::2], key[1::2]):
        return index[1::2]  # each on is directly followed by its off, as in most files

    # Ons minus offs is a walk, and an off with nothing open takes it to a new low. Each key's walk
    # is put far below the one before, so that one running minimum serves them all.
    step = np.where(is_on, 1, -1)
    after = step.cumsum() - key * (len(key) + 1)
    closes = ~is_on & (after >= np.minimum.accumulate(after - step))

    on_key, off_key = key[is_on], key[closes]
    rank_in_key = np.arange(len(off_key)) - off_key.searchsorted(off_key)
    off = np.full(len(on_key), _UNCLOSED)
    off[on_key.searchsorted(off_key) + rank_in_key] = index[closes]
    return off
