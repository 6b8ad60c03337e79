"""Which files a dynamics model learns from. The defaults are Malik and Ek's (2017)."""

import dataclasses

import numpy as np
from jaxtyping import Bool

from data_pipeline.dynamics.performance import Performance, time_signatures
from data_pipeline.events import PROGRAM_CHANGE, Events
from data_pipeline.notes import Notes

PIANO_PROGRAMS = 8  # General MIDI's first eight
MOST_PIANO_PARTS = 2


@dataclasses.dataclass(frozen=True)
class Filters:
    only_four_four: bool = True
    only_piano: bool = True  # one or two piano parts; the other parts are removed
    min_velocities: int = 20  # distinct ones; mechanical files have a handful

    def apply(self, events: Events, notes: Notes) -> Performance | str:
        """The notes to learn from, or the first reason to refuse the file."""
        _, upper, lower = time_signatures(events)
        if self.only_four_four and not (len(upper) and (upper == 4).all() and (lower == 4).all()):
            return "not in 4/4 throughout (data.only_four_four)"
        performance = Performance.of(events, notes)
        if self.only_piano:
            piano = is_piano(events, notes)
            parts = len(np.unique(notes.part[piano]))
            if not 1 <= parts <= MOST_PIANO_PARTS:
                return f"{'more than two piano parts' if parts else 'no piano'} (data.only_piano)"
            performance = performance[piano]
        if len(np.unique(performance.velocity)) < self.min_velocities:
            return f"fewer than {self.min_velocities} distinct velocities (data.min_velocities)"
        return performance


def is_piano(events: Events, notes: Notes) -> Bool[np.ndarray, "N"]:
    """By the program that each note's channel has at its onset. Until one is set, that is 0."""
    programs = np.zeros(len(notes), int)
    for channel in np.unique(notes.channel):
        (changes,) = (events.status == PROGRAM_CHANGE | channel).nonzero()
        changes = changes[events.tick[changes].argsort(kind="stable")]
        own = notes.channel == channel
        before = events.tick[changes].searchsorted(notes.start_ticks[own], "right")
        programs[own] = np.append(0, events.data1[changes])[before]
    return programs < PIANO_PROGRAMS
