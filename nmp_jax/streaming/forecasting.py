"""From an instrument's history to what it plays in a gap."""

from collections.abc import Collection

import numpy as np
from jaxtyping import Float

from nmp_jax.streaming.instrument import Forecast, Strike
from nmp_jax.streaming.predictor import Predictor
from nmp_jax.streaming.time_bases import TimeBase
from nmp_jax.tasks.gap_filling.plan import HELD, plan_notes


def forecast(
    predictor: Predictor,
    base: TimeBase,
    probabilities: Float[np.ndarray, "W columns"],
    origin: int,
    pitches_down: Collection[int],
    now: float,
) -> Forecast:
    """Over the second half of the horizon, new notes fade to half their loudness."""
    lowest, window = predictor.lowest_pitch, predictor.window
    down = np.isin(lowest + np.arange(predictor.keys), list(pitches_down))
    plan = plan_notes(probabilities[None], down[None], predictor.calibration)
    plan = plan.after(base.position(now) - origin)
    ends, strikes = {}, []
    for key, start, end in zip(*(column.tolist() for column in plan[1:]), strict=True):
        if start == HELD:
            ends[lowest + key] = base.seconds(origin + end)
        else:
            times = base.seconds(origin + start), base.seconds(origin + end)
            strikes.append(Strike(times[0], lowest + key, times[1], min(1, 1.5 - start / window)))
    return Forecast(base.seconds(origin + window), ends, strikes)
