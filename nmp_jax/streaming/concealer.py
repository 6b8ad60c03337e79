"""The receiver's side of a networked performance. docs/concealing.md is its manual."""

import functools
import math
import os
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from mido import Message

from data_pipeline import ClockSettings, UserError
from data_pipeline.notes import DRUM_CHANNEL
from nmp_jax import runtime
from nmp_jax.streaming.channel import TOLERANCE, Channel, Forecast
from nmp_jax.streaming.history import History
from nmp_jax.streaming.time_bases import BeatGrid, Clock, TempoMap, TimeBase
from nmp_jax.training.model_file import TrainedModel, load_model

HOLD = "hold"
HOLD_SECONDS = 2.0  # the horizon where no model predicts
HINDSIGHT = 0.25  # seconds for which the model waits, so that it can still be told of a loss
LONGEST_WAIT = 1.0  # seconds for which the model may go unfed
RESTING = 8.0  # seconds without a note, after which nothing is invented for a channel

Keys = Mapping[int, Collection[int] | Mapping[int, int]]  # by channel: pitches, or their velocities
Pedals = Mapping[int, Mapping[int, int]]  # by channel: the values of controllers


class _Gap(NamedTuple):
    since: float
    detected: bool  # by the timeout, and not declared by the caller

    def is_ended_by(self, sent: float, now: float) -> bool:
        """A straggler does not end a gap that the caller has declared."""
        current = self.detected or sent >= min(now - TOLERANCE, self.since + HOLD_SECONDS)
        return sent >= now or (current and sent > self.since)


class Concealer:
    """Passes MIDI messages through, and plays on when some are lost.

    Every method returns the messages to play now. Times are seconds on any one clock; a message's
    is when it is due to sound. Call it from one thread at a time.

    Args:
        model: A bundled model's name, a model file, a work folder, or "hold".
        timeout: A gap opens when nothing has arrived for this long, not even a heartbeat. With
            none, only `lose` opens one.
        tempo_map: For a model on a beat grid: `[(time, beats a minute), …]`, from the first beat.

    Attributes:
        predictions: For each channel, the model's probabilities for the latest gap.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | TrainedModel = "echo_live",
        *,
        timeout: float | None = None,
        tempo_map: TempoMap | None = None,
    ) -> None:
        if timeout is not None and not 0 < timeout < math.inf:
            raise UserError(f"timeout is {timeout}; give seconds, such as 0.03, or None")
        self._timeout = timeout or math.inf
        self._hindsight = max(HINDSIGHT, timeout or 0)
        self._start: float | None = None  # all times below count from it
        self._now, self._fed, self._recovered = 0.0, 0.0, -math.inf
        self._arrived, self._newest = math.inf, -math.inf  # no timeout before the first packet
        self._gap: _Gap | None = None
        self._channels: dict[int, Channel] = {}
        self.predictions: dict[int, Float[np.ndarray, "W columns"]] = {}
        self._predictor = None
        self._base: TimeBase = Clock(ClockSettings())
        if model == HOLD:
            return
        if not isinstance(model, TrainedModel):
            model = load_model(model, task="gap_filling", also=[HOLD])
        if isinstance(roll := model.config.data.roll, ClockSettings):
            self._base = Clock(roll)
        elif tempo_map is None:
            raise UserError("this model needs a beat; give tempo_map=[(time, beats a minute)]")
        else:
            self._base, self._start = BeatGrid(roll, tempo_map), tempo_map[0][0]
        runtime.configure()  # JAX takes a while to load, so mistakes are reported first
        from nmp_jax.streaming.forecasting import forecast
        from nmp_jax.streaming.predictor import predictor_of

        self._predictor = predictor = predictor_of(model)
        self._plan = functools.partial(forecast, predictor, self._base)
        # NumPy loads some of itself on first use, which must not wait for the first gap.
        self._plan(np.zeros((predictor.window, predictor.columns)), 0, [60], 0.0)

    @property
    def in_gap(self) -> bool:
        return self._gap is not None

    @property
    def next_due(self) -> float:
        """When `tick` next has something to play; infinite if nothing is planned."""
        due = min((channel.next_due for channel in self._channels.values()), default=math.inf)
        return (self._start or 0) + due

    def receive(self, message: Message, time: float) -> list[Message]:
        """A message that has arrived. Unless there has been a loss, it comes straight back."""
        if not isinstance(message, Message):
            raise TypeError(f"give a mido.Message, as from Message.from_bytes, not {message!r}")
        time = self._relative(time)
        played = self._arrive(time)
        if not hasattr(message, "channel"):
            return [*played, message]
        late = self.in_gap or time < self._recovered
        return played + self._channel(message.channel).receive(message, time, late)

    def heartbeat(
        self, time: float, keys: Keys | None = None, pedals: Pedals | None = None
    ) -> list[Message]:
        """A sign of life, which may say which keys and pedals the sender has down."""
        time = self._relative(time)
        played = self._arrive(time)
        stale = self.in_gap or time < self._newest
        return played if stale else played + self._confirm(time, keys, pedals)

    def tick(self, now: float) -> list[Message]:
        """Call this every few milliseconds."""
        self._now = max(self._now, self._relative(now))
        if not self._gap and self._now - self._arrived > self._timeout:
            self._open(_Gap(self._newest, detected=True))
        played = self._play_until(self._now)
        self._feed(self._now)
        return played

    def lose(self, since: float) -> None:
        """Opens a gap: what was sent from that time on is missing."""
        since = self._relative(since)
        if not self._gap:
            self._now = max(self._now, since)
            self._open(_Gap(since, detected=False))

    def resume(
        self, now: float, keys: Keys | None = None, pedals: Pedals | None = None
    ) -> list[Message]:
        """Ends a gap. Give what the sender now has down, if known; a channel left out has none."""
        self._now = max(self._now, self._relative(now))
        self._arrived = self._newest = self._now
        return self._close() + self._confirm(self._now, keys, pedals)

    def close(self) -> list[Message]:
        """Releases every key and pedal, as at the end of a performance."""
        played, self._arrived = self._close(), math.inf
        return played + [off for each in self._channels.values() for off in each.silence(self._now)]

    def _relative(self, time: float) -> float:
        if not math.isfinite(time):
            raise UserError(f"the time is {time}; give seconds")
        if self._start is None:
            self._start = time
        return round(time - self._start, 6)

    def _feed(self, now: float) -> None:
        self._fed, settled = now, math.floor(self._base.position(now - self._hindsight))
        for channel in self._channels.values():
            if channel.history:
                channel.history.feed(settled)

    def _channel(self, number: int) -> Channel:
        if number not in self._channels:
            history = None
            if self._predictor and number != DRUM_CHANNEL:
                history = History(self._predictor, self._base)
            self._channels[number] = Channel(number, history)
        return self._channels[number]

    def _arrive(self, time: float) -> list[Message]:
        if not self._gap and time - max(self._newest, self._arrived) > self._timeout:
            self._now = max(self._now, time)  # no tick fell in this gap
            self._open(_Gap(self._newest, detected=True))
        gap, played = self._gap, []
        if gap and gap.is_ended_by(time, self._now):
            self._now = max(self._now, time)
            played = self._close()
        self._arrived, self._newest = max(self._now, time), max(self._newest, time)
        if time - self._fed > LONGEST_WAIT:  # for a caller that ticks only in gaps
            self._feed(time)
        return played

    def _open(self, gap: _Gap) -> None:
        self._gap, self.predictions = gap, {}
        for channel in self._channels.values():
            channel.lose(gap.since, self._forecast(channel, gap.since))

    def _forecast(self, channel: Channel, since: float) -> Forecast:
        holding = Forecast(horizon=since + HOLD_SECONDS)
        if not (self._predictor and (history := channel.history)):
            return holding
        history.lose(since)
        history.feed(origin := history.origin(since))
        resting = not channel.keys and since - channel.last_note > RESTING
        if resting or (probabilities := history.predict()) is None:
            return holding
        self.predictions[channel.number] = probabilities
        return self._plan(probabilities, origin, channel.keys, self._now)

    def _close(self) -> list[Message]:
        if self._gap:
            self._gap, self._recovered = None, self._now
            for channel in self._channels.values():
                channel.resume(self._now)
                if channel.history:
                    channel.history.resume(self._now)
        return self._play_until(self._now)

    def _confirm(self, now: float, keys: Keys | None, pedals: Pedals | None) -> list[Message]:
        played = []
        for number in sorted({*self._channels, *(keys or ()), *(pedals or ())}):
            channel = self._channel(number)
            if pedals is not None:
                played += channel.confirm_pedals(pedals.get(number, {}), now)
            if keys is not None:
                down = keys.get(number, ())
                known = down if isinstance(down, Mapping) else dict.fromkeys(down)
                played += channel.confirm_keys(known, now, strike=number != DRUM_CHANNEL)
        return played

    def _play_until(self, now: float) -> list[Message]:
        due = round(now, 6) + 1e-6  # `next_due` itself must not fall short through rounding
        return [message for channel in self._channels.values() for message in channel.tick(due)]
