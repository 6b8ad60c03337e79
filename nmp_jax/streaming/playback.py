"""Plays a file into a concealer over a link with gaps, and records what comes out."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable

import numpy as np
from mido import Message

from data_pipeline.clock import Gaps
from data_pipeline.events import META, SYSEX, Events
from data_pipeline.splicing import Placed, splice
from data_pipeline.timing import beats_and_seconds, tempo_map, ticks_at
from nmp_jax.streaming.channel import PEDALS
from nmp_jax.streaming.concealer import Concealer, Keys, Pedals
from nmp_jax.streaming.time_bases import TempoMap

LONGEST_WAIT = 0.25  # seconds between ticks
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
    receiver, sender = _Receiver(concealer), _Sender()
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
    receiver.wait(math.inf)
    return splice(events, receiver.in_ticks(events))


class _Sender:
    """What is down at the far end."""

    def __init__(self) -> None:
        self._keys: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._pedals: dict[int, dict[int, int]] = defaultdict(dict)

    def send(self, message: Message) -> None:
        if _strikes(message):
            self._keys[message.channel][message.note].append(message.velocity)
        elif hasattr(message, "velocity"):
            del self._keys[message.channel][message.note][:1]
        elif message.is_cc() and message.control in PEDALS:
            self._pedals[message.channel][message.control] = message.value

    def keys(self) -> Keys:
        return {
            channel: {pitch: velocities[-1] for pitch, velocities in keys.items() if velocities}
            for channel, keys in self._keys.items()
        }

    def pedals(self) -> Pedals:
        return self._pedals


class _Receiver:
    """Puts the concealer's messages on tracks, and each note's end on that of its start."""

    def __init__(self, concealer: Concealer) -> None:
        self._concealer, self._now = concealer, 0.0
        self.placed: list[Placed] = []
        self._added: dict[int, float] = {}  # the time of each of `placed` that has no tick yet
        self._open: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._tracks: dict[int, dict[int, int]] = defaultdict(dict)  # by channel and pitch
        concealer.tick(0.0)

    def wait(self, until: float) -> None:
        """Ticks whenever something is due. Nothing is learnt after the last event."""
        while (due := self._concealer.next_due) < math.inf or until < math.inf:
            step = min(due, self._now + LONGEST_WAIT) if until < math.inf else due
            if step >= until:
                return
            self._tick(step)

    def miss(
        self, start: float, told: float, end: float, keys: Keys | None, pedals: Pedals | None
    ) -> None:
        self.wait(told)
        self._tick(told)
        self._concealer.lose(start)
        self.wait(end)
        self._now = end
        self._add(self._concealer.resume(end, keys, pedals))

    def receive(self, message: Message, time: float, event: Placed) -> None:
        self.wait(time)
        self._now = time
        self._tracks[message.channel].setdefault(_NO_PITCH, event.track)
        for played in self._concealer.receive(message, time):
            if played is not message:
                self._add([played])
                continue
            self.placed.append(event)
            if (opened_on := self._follow(message, event.track)) != event.track:
                self._append(opened_on, message)

    def in_ticks(self, events: Events) -> list[Placed]:
        ticks = ticks_at(events, np.array([*self._added.values()]))
        placed = [*self.placed]
        for index, tick in zip(self._added, ticks.tolist(), strict=True):
            placed[index] = placed[index]._replace(tick=tick)
        return placed

    def _tick(self, now: float) -> None:
        self._now = max(self._now, now)
        self._add(self._concealer.tick(self._now))

    def _add(self, messages: Iterable[Message]) -> None:
        for message in messages:
            tracks, pitch = self._tracks[message.channel], getattr(message, "note", 0)
            nearest = min(tracks, key=lambda other: abs(other - pitch), default=None)
            track = 0 if nearest is None else tracks[nearest]
            self._append(self._follow(message, track), message)

    def _append(self, track: int, message: Message) -> None:
        self._added[len(self.placed)] = self._now
        self.placed.append(Placed(track, 0, bytes(message.bytes())))

    def _follow(self, message: Message, track: int) -> int:
        """Notes where each note starts, and returns the track that the message belongs on."""
        if not hasattr(message, "velocity"):
            return track
        open_on = self._open[message.channel, message.note]
        if _strikes(message):
            open_on.append(track)
            self._tracks[message.channel][message.note] = track
        elif open_on:
            return open_on.pop(open_on.index(track) if track in open_on else 0)
        return track


def _strikes(message: Message) -> bool:
    return message.type == "note_on" and message.velocity > 0
