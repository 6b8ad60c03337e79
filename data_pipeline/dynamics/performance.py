"""A piece as a sequence of notes, each with its place in the bar and the state of the pedals."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from data_pipeline.events import CONTROL_CHANGE, Events
from data_pipeline.notes import Notes
from data_pipeline.timing import beats_and_seconds

TIME_SIGNATURE = 0x58
SUSTAIN, SOFT = 64, 67  # controllers
PEDAL_DOWN = 64
_FINEST_DENOMINATOR = 6  # as a power of two


@dataclasses.dataclass(frozen=True, eq=False)
class Performance:
    """Notes in the order of their onsets."""

    pitch: UInt8[np.ndarray, "N"]
    velocity: UInt8[np.ndarray, "N"]
    start_seconds: Float[np.ndarray, "N"]
    end_seconds: Float[np.ndarray, "N"]
    start_beats: Float[np.ndarray, "N"]
    end_beats: Float[np.ndarray, "N"]
    bars: Float[np.ndarray, "N"]  # from the last change of metre to the onset
    pulses: Float[np.ndarray, "N"]  # likewise, in what a conductor beats: a dotted crotchet in 6/8
    sustain_at_start: UInt8[np.ndarray, "N"]
    sustain_at_end: UInt8[np.ndarray, "N"]
    sustain_caught: Bool[np.ndarray, "N"]  # whether the pedal goes down while the key is
    soft_at_start: UInt8[np.ndarray, "N"]

    @classmethod
    def of(cls, events: Events, notes: Notes) -> "Performance":
        bars, pulses = _metrical_position(events, notes.start_beats)
        sustain_ticks, sustain = controller(events, SUSTAIN)
        soft_ticks, soft = controller(events, SOFT)
        at_start, at_end = sustain_ticks.searchsorted([notes.start_ticks, notes.end_ticks], "right")
        presses = (np.diff((sustain >= PEDAL_DOWN).astype(int), prepend=0) > 0).cumsum()
        return cls(
            pitch=notes.pitch.astype(np.uint8),
            velocity=notes.velocity.astype(np.uint8),
            start_seconds=notes.start_seconds,
            end_seconds=notes.end_seconds,
            start_beats=notes.start_beats,
            end_beats=notes.end_beats,
            bars=bars.astype(np.float32),
            pulses=pulses.astype(np.float32),
            sustain_at_start=sustain[at_start],
            sustain_at_end=sustain[at_end],
            sustain_caught=presses[at_end] > presses[sustain_ticks.searchsorted(notes.start_ticks)],
            soft_at_start=soft[soft_ticks.searchsorted(notes.start_ticks, "right")],
        )

    def __len__(self) -> int:
        return len(self.pitch)

    def __getitem__(self, index: np.ndarray | slice) -> "Performance":
        return Performance(**{name: values[index] for name, values in vars(self).items()})


def time_signatures(events: Events) -> tuple[Int[np.ndarray, "S"], ...]:
    """The ticks, numerators and denominators of those that make sense."""
    ticks, contents = events.metas(TIME_SIGNATURE, size=4)
    sound = (contents[:, 0] > 0) & (contents[:, 1] <= _FINEST_DENOMINATOR)
    return ticks[sound], contents[sound, 0], 1 << contents[sound, 1]


def _metrical_position(
    events: Events, beats: Float[np.ndarray, "N"]
) -> tuple[Float[np.ndarray, "N"], Float[np.ndarray, "N"]]:
    ticks, upper, lower = map(np.append, (0, 4, 4), time_signatures(events))  # 4/4 until told
    changes, _ = beats_and_seconds(events, ticks)
    current = changes.searchsorted(beats, "right") - 1
    units = (beats - changes[current]) * lower[current] / 4
    compound = (upper % 3 == 0) & (upper > 3)
    return units / upper[current], units / np.where(compound, 3, 1)[current]


def controller(
    events: Events, number: int, channel: int | None = None
) -> tuple[Int[np.ndarray, "C"], UInt8[np.ndarray, "C+1"]]:
    """When a controller changes on one or any channel, and its value after 0, 1, 2… changes."""
    status = events.status & 0xF0 if channel is None else events.status - channel
    (found,) = ((status == CONTROL_CHANGE) & (events.data1 == number)).nonzero()
    found = found[events.tick[found].argsort(kind="stable")]
    return events.tick[found], np.append(0, events.data2[found]).astype(np.uint8)
