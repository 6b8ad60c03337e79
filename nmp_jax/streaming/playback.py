"""Plays a file into a concealer over a link with gaps, and records what comes out."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from mido import Message

from data_pipeline.clock import Gaps
from data_pipeline.events import META, SYSEX, Events
from data_pipeline.splicing import Placed, splice
from data_pipeline.timing import beats_and_seconds, tempo_map, tick_finder
from nmp_jax.streaming.channel import ALL_NOTES_OFF, PEDALS, RESET_CONTROLLERS, is_strike
from nmp_jax.streaming.concealer import LONGEST_WAIT, Concealer, Keys, Pedals
from nmp_jax.streaming.time_bases import TempoMap

_NO_PITCH = -128  # further from any pitch than the others are


def tempi(events: Events, ticks_per_beat: int | None = None) -> TempoMap:
    """For a concealer. `ticks_per_beat` stands in for the header's."""
    ticks, beat_seconds = tempo_map(events)
    scale = (events.ticks_per_beat or 1) / (ticks_per_beat or events.ticks_per_beat or 1)
    seconds = beats_and_seconds(events, ticks)[1]
    return [*zip(seconds.tolist(), (60 * scale / beat_seconds).tolist(), strict=True)]


def play(
    events: Events, gaps: Gaps, concealer: Concealer, detection: float, keys_known: bool
) -> bytes:
    """Meta events, such as the tempo, belong to the file and not to the stream, so none is lost.

    Args:
        events: What the sender plays.
        gaps: When the link is down.
        concealer: A new one.
        detection: Seconds from the start of a gap until the concealer is told.
        keys_known: Whether it is told at each gap's end which keys and pedals are down.
    """
    receiver, sender = _Receiver(concealer, tick_finder(events)), _Sender()
    order = events.tick.argsort(kind="stable")
    seconds = beats_and_seconds(events, events.tick[order])[1].round(6)
    ahead = deque(gaps.round(6).tolist())

    def pass_gaps(until: float) -> None:
        while ahead and ahead[0][1] <= until:
            start, end = ahead.popleft()
            known = (sender.keys(), sender.pedals()) if keys_known else (None, None)
            receiver.miss(start, min(start + detection, end), end, *known)

    for index, time in zip(order.tolist(), seconds.tolist(), strict=True):
        pass_gaps(time)
        event = Placed(int(events.track[index]), int(events.tick[index]), events.content(index))
        arrives = not ahead or time < ahead[0][0]
        if event.content[0] < SYSEX:
            sender.send(message := Message.from_bytes(event.content))
            if arrives:
                receiver.receive(message, time, event)
        elif arrives or event.content[0] == META:
            receiver.placed.append(event)
    pass_gaps(math.inf)
    receiver.finish()
    return splice(events, receiver.placed)


class _Sender:
    """What is down at the far end."""

    def __init__(self) -> None:
        self._keys: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._pedals: dict[int, dict[int, int]] = defaultdict(dict)

    def send(self, message: Message) -> None:
        if is_strike(message):
            self._keys[message.channel][message.note].append(message.velocity)
        elif hasattr(message, "velocity"):
            del self._keys[message.channel][message.note][:1]
        elif message.is_cc() and message.control in PEDALS:
            self._pedals[message.channel][message.control] = message.value
        elif message.is_cc() and message.control in ALL_NOTES_OFF:
            self._keys[message.channel].clear()
        elif message.is_cc(RESET_CONTROLLERS):
            self._pedals[message.channel].clear()

    def keys(self) -> Keys:
        return {
            channel: {pitch: velocities[-1] for pitch, velocities in keys.items() if velocities}
            for channel, keys in self._keys.items()
        }

    def pedals(self) -> Pedals:
        return self._pedals


class _Open(NamedTuple):
    """A note that sounds."""

    track: int
    tick: int


class _Receiver:
    """Puts the concealer's messages on tracks, and each note's end on that of its start."""

    def __init__(self, concealer: Concealer, tick_at: Callable[[float], int]) -> None:
        self._concealer, self._tick_at, self._now = concealer, tick_at, 0.0
        self.placed: list[Placed] = []
        self._has_lost = False
        self._open: dict[tuple[int, int], list[_Open]] = defaultdict(list)
        self._tracks: dict[int, dict[int, int]] = defaultdict(dict)  # by channel and pitch
        concealer.tick(0.0)

    def wait(self, until: float) -> None:
        """Ticks whenever something is due, and often enough for the model to keep up."""
        while (due := min(self._concealer.next_due, self._now + LONGEST_WAIT)) < until:
            self._tick(due)

    def finish(self) -> None:
        while (due := self._concealer.next_due) < math.inf:
            self._tick(due)

    def miss(
        self, start: float, told: float, end: float, keys: Keys | None, pedals: Pedals | None
    ) -> None:
        self.wait(told)
        self._tick(told)
        self._concealer.lose(start)
        self.wait(end)
        self._now, self._has_lost = end, True
        self._add(self._concealer.resume(end, keys, pedals), self._tick_at(end))

    def receive(self, message: Message, time: float, event: Placed) -> None:
        self.wait(time)
        self._tracks[message.channel].setdefault(_NO_PITCH, event.track)
        ours = [each for each in self._concealer.receive(message, time) if each is not message]
        # A player may take another track's note-off after this tick's note-on.
        self._add(ours, event.tick, before_track=event.track)
        self.placed.append(event)
        if is_strike(message):
            self._opened(message, _Open(event.track, event.tick))
        elif (
            (note := self._closed(message, event.track))
            and self._has_lost
            and note.track != event.track
        ):
            self.placed.append(event._replace(track=note.track))

    def _tick(self, now: float) -> None:
        self._now = max(self._now, now)
        if played := self._concealer.tick(self._now):
            self._add(played, self._tick_at(self._now))

    def _add(self, messages: Iterable[Message], tick: int, before_track: int | None = None) -> None:
        for message in messages:
            tracks, pitch = self._tracks[message.channel], getattr(message, "note", 0)
            nearest = min(tracks, key=lambda other: abs(other - pitch), default=None)
            track, when = 0 if nearest is None else tracks[nearest], tick
            if is_strike(message):
                self._opened(message, _Open(track, tick))
            elif note := self._closed(message, track):
                sooner = before_track not in (None, note.track)
                track, when = note.track, max(note.tick, tick - sooner)
            self.placed.append(Placed(track, when, bytes(message.bytes())))

    def _opened(self, message: Message, note: _Open) -> None:
        self._open[message.channel, message.note].append(note)
        self._tracks[message.channel][message.note] = note.track

    def _closed(self, message: Message, track: int) -> _Open | None:
        """The note that a note-off ends: the oldest on its own track, or else on any."""
        if not (
            hasattr(message, "velocity") and (notes := self._open[message.channel, message.note])
        ):
            return None
        return notes.pop(next((i for i, note in enumerate(notes) if note.track == track), 0))
