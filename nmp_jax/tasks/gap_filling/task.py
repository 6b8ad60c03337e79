"""Gap filling as the trainer sees it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key, UInt8

from data_pipeline import KEYBOARDS, Piece
from nmp_jax.config.loading import ConfigError
from nmp_jax.config.own_code import import_named
from nmp_jax.config.schema import Config
from nmp_jax.metrics import best_threshold, threshold_histogram
from nmp_jax.models import Dropout, build_model
from nmp_jax.models.base import State
from nmp_jax.tasks.base import Dataset, Loss, Scores, Task, Tree
from nmp_jax.tasks.gap_filling import windows
from nmp_jax.tasks.gap_filling.loss import cross_entropy
from nmp_jax.tasks.gap_filling.scoring import (
    Prediction,
    check_metrics,
    score_baselines,
    score_model,
)
from nmp_jax.tasks.gap_filling.windows import Block, Rolls, Runs
from nmp_jax.tasks.hyper import Hyper
from nmp_jax.tasks.shuffling import shuffled

CHUNK = 64  # windows of a lane in one evaluation block
EXAMPLES = 4


class Filled(NamedTuple):
    """A few gaps, with what was heard before each."""

    heard: Bool[np.ndarray, "N W K"]
    actual: Bool[np.ndarray, "N W K"]
    probabilities: Float[np.ndarray, "N W K"]
    lowest_pitch: int


class GapFilling(Task):
    unit = "windows"

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.model = build_model(config)
        self.window, self.keys = config.data.window, config.data.keys
        self.own_metrics = {path: import_named(path) for path in config.eval.metrics}
        check_metrics(self.own_metrics, (2, self.window, self.keys))
        self._predict = jax.jit(self._prediction)
        self._read_chunk = jax.jit(self._chunk)

    def usable(self, piece: Piece) -> bool:
        return windows.window_count(piece, self.window) > 0

    def training_set(self, pieces: Sequence[Piece]) -> Dataset:
        run_length, size = self.config.data.run_length, self.config.train.batch_size
        rolls = windows.cut_runs(pieces, self.window, run_length)
        runs = len(rolls.runs.first)
        return Dataset(rolls, min(size, runs), run_length, batches=-(-runs // size))

    def validation_set(self, pieces: Sequence[Piece]) -> Dataset:
        mixed = [pieces[index] for index in np.random.RandomState(0).permutation(len(pieces))]
        return self._in_lanes(mixed, self.config.train.validate_windows)

    def init(self, key: Key[Array, ""]) -> Tree:
        steps = jnp.zeros((self.window + 1, 1, self.keys))

        def first_call(model: Tree) -> tuple[State, Array]:
            return model(model.start(steps[:-2]), steps[-2:], Dropout())

        (_, logits), variables = self.model.init_with_output(key, method=first_call)
        if logits.shape != (expected := (2, 1, self.window, self.keys)):
            raise ConfigError(
                f"{self.config.model.name} gave logits of shape {logits.shape} for 2 steps of "
                f"1 sequence; return [steps, batch, window, keys], here {expected}"
            )
        return variables.get("params", {})

    def draw(
        self, arrays: Rolls, hyper: Hyper, step: Int[Array, ""], rows: Int[Array, "B"]
    ) -> tuple[Tree, Bool[Array, "B"]]:
        size, total = self.config.train.batch_size, len(arrays.runs.first)
        epoch, batch = jnp.divmod(step, -(-total // size))
        position = batch * size + rows
        in_use = (rows < size) & (position < total)
        chosen = shuffled(hyper.key("shuffle", epoch), jnp.where(in_use, position, 0), total)
        runs = jax.tree.map(lambda values: jnp.where(in_use, values[chosen], False), arrays.runs)
        reach = hyper.transpose
        shift = jax.random.randint(hyper.key("augment", step), (), -reach, reach + 1)
        return (runs, jnp.broadcast_to(shift, rows.shape)), in_use

    def loss(self, params: Tree, arrays: Rolls, drawn: Tree, dropout: Dropout) -> Loss:
        runs, shift = drawn
        length = self.config.data.run_length
        block = windows.read_block(arrays.bits, runs, length, self.window, self.keys)
        block = block._replace(steps=windows.transposed(block.steps, shift))
        state = self._start(params, block.lead_in)
        _, logits = self._apply(params, state, block.inputs, dropout)
        return _loss(logits, block)

    def validation_loss(self, params: Tree, arrays: Rolls, rows: Int[Array, "B"]) -> Loss:
        def add_block(state: State, runs: Runs) -> tuple[State, Loss]:
            block = self._chunk(arrays.bits, runs)
            state, logits = self._continue(params, state, block, runs)
            return state, _loss(logits, block)

        lanes = jax.tree.map(lambda grid: jnp.take(grid, rows, 1, fill_value=0), arrays.runs)
        _, losses = jax.lax.scan(add_block, self._blank_state(params, len(rows)), lanes)
        return jax.tree.map(jnp.sum, losses)

    def calibrate(self, params: Tree, validation: Dataset) -> Scores:
        histogram = np.zeros((100, 2), np.int64)
        for prediction in self._predictions(params, validation):
            histogram += np.asarray(
                threshold_histogram(prediction.probabilities, prediction.actual)
            )
        return {"threshold": best_threshold(histogram)}

    def validation_scores(self, params: Tree, validation: Dataset) -> Scores:
        return self._model_scores(params, self.calibrate(params, validation), validation, None)

    def test_scores(self, params: Tree, calibration: Scores, pieces: Sequence[Piece]) -> Scores:
        ranked_notes = self.config.eval.ranked_notes
        model = self._model_scores(params, calibration, self._in_lanes(pieces), ranked_notes)
        return {"model": model} | self.baseline_scores(pieces)

    def baseline_scores(self, pieces: Sequence[Piece]) -> Scores:
        rolls = self._in_lanes(pieces).arrays
        bits = jnp.asarray(rolls.bits)
        blocks = ((self._read_chunk(bits, runs), runs.first) for runs in _by_block(rolls.runs))
        return score_baselines(blocks, self.config.train.seed, self.own_metrics)

    def example(self, params: Tree, validation: Dataset) -> Filled:
        rolls, prediction = validation.arrays, next(self._predictions(params, validation))
        runs = next(_by_block(rolls.runs))
        heard = self._read_chunk(rolls.bits, runs).heard
        lanes = np.flatnonzero(runs.length)[:EXAMPLES]
        last = runs.length[lanes] - 1
        shown = (
            np.reshape(np.asarray(values), heard.shape)[last, lanes]
            for values in (heard, prediction.actual, prediction.probabilities)
        )
        return Filled(next(shown), next(shown), next(shown), KEYBOARDS[self.keys].start)

    def _model_scores(
        self, params: Tree, calibration: Scores, data: Dataset, ranked_notes: int | None
    ) -> Scores:
        shape = int(data.arrays.runs.length.sum()), self.window, self.keys
        predictions = self._predictions(params, data)
        return score_model(
            predictions, shape, calibration["threshold"], ranked_notes, self.own_metrics
        )

    def _in_lanes(self, pieces: Sequence[Piece], limit: int | None = None) -> Dataset:
        lanes = 16 if jax.default_backend() == "cpu" else 64
        rolls = windows.into_lanes(windows.cut_runs(pieces, self.window, CHUNK, limit), lanes)
        return Dataset(rolls, lanes, CHUNK, batches=len(rolls.runs.first))

    def _predictions(self, params: Tree, data: Dataset) -> Iterator[Prediction]:
        params, bits = jax.device_put((params, data.arrays.bits))
        state = jax.device_put(self._blank_state(params, data.rows))
        for runs in _by_block(data.arrays.runs):
            state, prediction = self._predict(params, state, self._read_chunk(bits, runs), runs)
            yield prediction

    def _prediction(
        self, params: Tree, state: State, block: Block, runs: Runs
    ) -> tuple[State, Prediction]:
        state, logits = self._continue(params, state, block, runs)
        return state, Prediction.of(block, logits, _loss(logits, block).total)

    def _chunk(self, bits: UInt8[Array, "S bytes"], runs: Runs) -> Block:
        return windows.read_block(bits, runs, CHUNK, self.window, self.keys)

    def _continue(
        self, params: Tree, state: State, block: Block, runs: Runs
    ) -> tuple[State, Float[Array, "T B W K"]]:
        """Runs the model on from `state`, and from the start in lanes where a piece opens."""
        state = jax.tree.map(
            lambda fresh, carried: jnp.where(runs.opens_piece, fresh.T, carried.T).T,
            self._start(params, block.lead_in),
            state,
        )
        return self._apply(params, state, block.inputs, Dropout())

    def _start(self, params: Tree, lead_in: Float[Array, "W-1 B K"]) -> State:
        return self._apply(params, lead_in, method="start")

    def _apply(self, params: Tree, *arguments: Tree, method: str = "__call__") -> Tree:
        return self.model.apply({"params": params}, *arguments, method=method)

    def _blank_state(self, params: Tree, lanes: int) -> State:
        lead_in = jax.ShapeDtypeStruct((self.window - 1, lanes, self.keys), jnp.float32)
        shapes = jax.eval_shape(self._start, params, lead_in)
        return jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)


def _loss(logits: Float[Array, "T B W K"], block: Block) -> Loss:
    return Loss(cross_entropy(logits, block.targets, block.real), block.real.sum(dtype=jnp.float32))


def _by_block(runs: Runs) -> Iterator[Runs]:
    return map(Runs._make, zip(*runs, strict=True))
