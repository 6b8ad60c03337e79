"""One MIDI channel at the receiver: what sounds, what is in doubt, and what is due to be played.

A *control* is anything that can be left hanging: a key, a pedal or the pitch wheel. A gap puts each
one that is engaged in doubt, since its release may have been lost, and gives it a deadline. Only
the sender's word lifts the doubt, so whatever is lost, everything is released in the end.
"""

import math
from collections import Counter, deque
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from mido import Message

from nmp_jax.streaming.history import History

PEDALS = (64, 66, 67, 69)  # sustain, sostenuto, soft and hold 2
RESET_CONTROLLERS, ALL_NOTES_OFF = 121, (120, 123, 124, 125, 126, 127)
PEDAL, WHEEL = 128, 256  # controls are numbered: a key by its pitch, a pedal from 128
LINGER = 4.0  # seconds from a gap's start, for which a control may stay in doubt
TOLERANCE = 0.05  # seconds; a strike is dropped if it is later, or follows its like sooner
MOST_STACKED = 8  # note-ons of one key that are counted; some drum pads send no note-offs
NEIGHBOURS = 12
USUAL_VELOCITY = 64


class Strike(NamedTuple):
    time: float
    pitch: int
    end: float
    softening: float  # of the velocity


class Forecast(NamedTuple):
    """What to play in a gap, in seconds."""

    horizon: float
    ends: Mapping[int, float] = {}  # of the keys that are down; the others last to the horizon
    strikes: Collection[Strike] = ()
    times: Float[np.ndarray, "S"] = np.empty(0)
    stays: Mapping[int, Float[np.ndarray, "S"]] = {}  # how likely each is to be down at `times`


class Channel:
    def __init__(self, number: int, history: History | None) -> None:
        self.number, self.history = number, history
        self.engaged: Counter[int] = Counter()  # a key counts each note-on that has had no off
        self.last_note = -math.inf
        self._deadlines: dict[int, float] = {}  # of the controls in doubt
        self._releases: dict[int, float] = {}  # when each of those is due
        self._strikes: deque[Strike] = deque()
        self._forecast = Forecast(0)
        self._changed: dict[int, float] = {}  # when the sender last changed each control
        self._struck: dict[int, float] = {}  # when each key was last struck, by either of us
        self._newest = self._cleared = -math.inf  # of any message, and of an all-notes-off
        self._ours: set[int] = set()  # the keys that sound because we struck them
        self._filled: set[int] = set()  # the keys that we have struck in this gap
        self._covered: dict[int, float] = {}  # the end of the last gap in which we struck each
        self._neighbours: deque[tuple[int, int]] = deque(maxlen=NEIGHBOURS)

    @property
    def keys(self) -> list[int]:
        return [control for control in self.engaged if control < PEDAL]

    @property
    def next_due(self) -> float:
        strike = self._strikes[0].time if self._strikes else math.inf
        return min(strike, min(self._releases.values(), default=math.inf))

    def receive(self, message: Message, time: float, late: bool) -> list[Message]:
        """`late` is for a message from a gap; one that has been overtaken is late too."""
        late, self._newest = late or time < self._newest, max(time, self._newest)
        if is_strike(message):
            return self._note_on(message, time, late)
        if message.type in ("note_on", "note_off"):
            return self._note_off(message, time)
        if message.type == "pitchwheel":
            return self._move(message, WHEEL, message.pitch != 0, time, late)
        if message.is_cc() and message.control in PEDALS:
            return self._move(message, PEDAL + message.control, message.value > 0, time, late)
        if message.is_cc() and message.control in ALL_NOTES_OFF:
            return self._all_notes_off(message, time)
        if message.is_cc(RESET_CONTROLLERS):
            for control in self.engaged.keys() - self.keys:
                self._set(control, 0, time)
        return [message]

    def tick(self, now: float) -> list[Message]:
        played = []
        while (due := self.next_due) <= now:
            if ended := [control for control, time in self._releases.items() if time <= due]:
                played += self._release(ended[0], due)
                continue
            time, pitch, end, softening = self._strikes.popleft()
            just_struck = time - self._struck.get(pitch, -math.inf) < TOLERANCE
            if now - time <= TOLERANCE and end > now and not just_struck:
                played += self._strike(pitch, time, softening * self._loudness(pitch))
                self._deadlines[pitch] = self._releases[pitch] = end
        return played

    def lose(self, since: float, forecast: Forecast) -> None:
        self._forecast, self._strikes = forecast, deque(sorted(forecast.strikes))
        for control in self.engaged:
            deadline = self._deadlines.setdefault(control, max(since + LINGER, forecast.horizon))
            self._releases[control] = min(deadline, forecast.ends.get(control, forecast.horizon))

    def resume(self, now: float) -> None:
        """A key from before the gap stays down until its release was more likely lost than not."""
        self._strikes.clear()
        forecast = self._forecast
        for control, deadline in self._deadlines.items():
            self._releases[control] = deadline
            if (stays := forecast.stays.get(control)) is not None and control not in self._filled:
                lost = 1 - np.interp(now, forecast.times, stays)
                stale = forecast.times[(stays < lost) & (forecast.times >= now)]
                self._releases[control] = float(stale.min(initial=deadline))
        self._cover(now)

    def confirm_keys(
        self, down: Mapping[int, int | None], now: float, strike: bool
    ) -> list[Message]:
        """`down` has each key's velocity, if it is known. Those that are silent may be struck."""
        played = [off for key in self.keys if key not in down for off in self._release(key, now)]
        for key, velocity in down.items():
            if strike and key not in self.engaged:
                played += self._strike(key, now, velocity or self._loudness(key))
            elif self.engaged[key] > 1 and key in self._deadlines:
                continue  # which of its note-offs are still to come is not known
            self._trust(key)
        self._cover(now)
        return played

    def confirm_pedals(self, values: Mapping[int, int], now: float) -> list[Message]:
        played = []
        for pedal in PEDALS:
            control, value = PEDAL + pedal, values.get(pedal, 0)
            if control in self._deadlines or bool(value) != (control in self.engaged):
                played.append(self._message("control_change", control=pedal, value=value))
                self._set(control, int(value > 0), now)
                self._trust(control)
        return played

    def silence(self, now: float) -> list[Message]:
        self._strikes.clear()
        return [off for control in [*self.engaged] for off in self._release(control, now)]

    def _note_off(self, message: Message, time: float) -> list[Message]:
        key = message.note
        self._changed[key] = max(time, self._changed.get(key, time))
        if self.engaged[key] == 1 and not self._ends_by(key, time):
            self._doubt_if(key not in self._deadlines, key, self._struck[key])
            return []
        self._set(key, self.engaged[key] - 1, time)
        return [message]

    def _all_notes_off(self, message: Message, time: float) -> list[Message]:
        self._cleared = max(self._cleared, time)
        ended = [key for key in self.keys if self._ends_by(key, time)]
        spares_some = len(ended) < len(self.keys)
        one_by_one = [off for key in ended for off in self._release(key, time)]
        return one_by_one if spares_some else [message]

    def _ends_by(self, key: int, time: float) -> bool:
        """Whether a release at that time is for the note that sounds, and not an earlier one."""
        return time >= self._struck[key] - (TOLERANCE if key in self._ours else 0)

    def _note_on(self, message: Message, time: float, late: bool) -> list[Message]:
        key = message.note
        changed = max(self._cleared, self._changed.get(key, -math.inf))
        filled = key in self._filled or time < self._covered.get(key, time)
        if time < changed or (late and (filled or time == self._struck.get(key))):
            return []
        played = self._release(key, time) if key in self._deadlines or key in self._ours else []
        self._changed[key] = self._struck[key] = self.last_note = time
        self._neighbours.append((key, message.velocity))
        self._set(key, self.engaged[key] + 1, time, struck=True)
        self._doubt_if(late, key, time)
        return [*played, message]

    def _move(
        self, message: Message, control: int, engaged: bool, time: float, late: bool
    ) -> list[Message]:
        if time < self._changed.get(control, time):
            return []
        self._changed[control] = time
        self._trust(control)
        self._set(control, int(engaged), time)
        self._doubt_if(late and engaged, control, time)
        return [message]

    def _doubt_if(self, late: bool, control: int, time: float) -> None:
        if late:  # what followed it may be lost
            self._deadlines[control] = self._releases[control] = time + LINGER

    def _strike(self, key: int, time: float, velocity: float) -> list[Message]:
        played = self._release(key, time)
        self._struck[key] = time
        self._filled.add(key)
        self._set(key, 1, time, struck=True)
        self._ours.add(key)
        return [*played, self._message("note_on", note=key, velocity=max(1, round(velocity)))]

    def _release(self, control: int, time: float) -> list[Message]:
        count = self.engaged[control]
        self._set(control, 0, time)
        if control < PEDAL:
            return [self._message("note_off", note=control) for _ in range(count)]
        if control == WHEEL:
            return [self._message("pitchwheel", pitch=0)]
        return [self._message("control_change", control=control - PEDAL, value=0)]

    def _set(self, control: int, count: int, time: float, struck: bool = False) -> None:
        if count > 0:
            self.engaged[control] = min(count, MOST_STACKED)
        else:
            del self.engaged[control]
            self._ours.discard(control)
            self._trust(control)
        if self.history and control < PEDAL and (struck or count <= 0):
            (self.history.strike if struck else self.history.release)(control, time)

    def _trust(self, control: int) -> None:
        self._deadlines.pop(control, None)
        self._releases.pop(control, None)

    def _cover(self, now: float) -> None:
        self._covered |= dict.fromkeys(self._filled, now)
        self._filled.clear()

    def _loudness(self, pitch: int) -> float:
        """The mean of the last few notes, with more weight on those that are near and recent."""
        if not self._neighbours:
            return USUAL_VELOCITY
        pitches, velocities = np.array(self._neighbours).T
        weights = np.exp(np.arange(len(pitches)) / NEIGHBOURS - np.abs(pitches - pitch) / 6)
        return float(np.average(velocities, weights=weights))

    def _message(self, kind: str, **fields: int) -> Message:
        return Message(kind, channel=self.number, **fields)


def is_strike(message: Message) -> bool:
    return message.type == "note_on" and message.velocity > 0
