"""A trained model, compiled once for a stream that comes a step at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from nmp_jax.models import Dropout, build_model
from nmp_jax.models.base import State, check_fits
from nmp_jax.training.model_file import TrainedModel

STRIDE = 10  # steps in one call, when catching up, as with a file


class Predictor:
    """Everything is compiled here, ahead of time, so that no later call can stall."""

    def __init__(self, trained: TrainedModel) -> None:
        model, self.calibration = build_model(trained.config), trained.calibration
        self.window, self.columns = model.window, model.keys
        self.keys, self.lowest_pitch = (
            trained.config.data.keys,
            trained.config.data.roll.lowest_pitch,
        )
        self.on_clock = model.planes == 2
        check_fits(model.fresh_parameters, trained.params, trained.config.model.name)
        self._params = jax.device_put({"params": trained.params})

        def start(params: Any, lead_in: Float[Array, "W-1 K"]) -> State:
            return model.apply(params, lead_in[:, None], method="start")

        def advance(params: Any, state: State, rows: Float[Array, "T K"]) -> State:
            return model.apply(params, state, rows[:, None], Dropout())[0]

        def predict(params: Any, state: State, row: Float[Array, " K"]) -> Float[Array, "W K"]:
            logits: Any = model.apply(params, state, row[None, None], Dropout())[1]
            return jax.nn.sigmoid(logits[0, 0].astype(jnp.float32))

        lead_in, row = (
            np.zeros(shape, np.float32) for shape in [(self.window - 1, model.keys), model.keys]
        )
        self.start = self._compiled(start, lead_in)
        state = self.start(lead_in)
        self._advance = {  # XLA drops what only the logits need
            steps: self._compiled(advance, state, np.tile(row, (steps, 1))) for steps in (1, STRIDE)
        }
        self.predict = self._compiled(predict, state, row)

    def advance(self, state: State, rows: Sequence[Float[np.ndarray, " K"]]) -> State:
        done = 0
        while left := len(rows) - done:
            steps = STRIDE if left >= STRIDE else 1
            state = self._advance[steps](state, np.array(rows[done : done + steps]))
            done += steps
        return state

    def _compiled(self, function: Callable[..., Any], *examples: Any) -> Callable[..., Any]:
        program = jax.jit(function).lower(self._params, *examples).compile()
        jax.block_until_ready(program(self._params, *examples))  # the first run is slower
        return lambda *arguments: program(self._params, *arguments)


predictor_of = functools.lru_cache(maxsize=4)(Predictor)  # it has no state, so streams can share it
