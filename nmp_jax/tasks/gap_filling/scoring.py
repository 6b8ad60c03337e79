"""Scores a stream of predicted blocks in bounded memory: counts on the device, sums on the host."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from nmp_jax.config.loading import ConfigError
from nmp_jax.metrics import auc_accumulator, ranks
from nmp_jax.metrics.bootstrap import for_json
from nmp_jax.metrics.counts import ratio
from nmp_jax.metrics.thresholds import SIMPLE_THRESHOLD
from nmp_jax.models.baselines import Baseline
from nmp_jax.tasks.base import Scores
from nmp_jax.tasks.gap_filling.loss import cross_entropy
from nmp_jax.tasks.gap_filling.tallies import ByPiece, CoarseRanking, auc_scores, note_scores
from nmp_jax.tasks.gap_filling.windows import Block, Runs

OwnMetrics = Mapping[str, Callable[[np.ndarray, np.ndarray], ArrayLike]]


class Prediction(NamedTuple):
    """One block. Padding is silent and has probability 0, so only the AUC must mask it."""

    probabilities: Float[Array, "N W K"]
    actual: Bool[Array, "N W K"]
    real: Bool[Array, "N"]
    place: Int[Array, "N"]  # the first predicted step, in the joined pieces
    lane_pieces: Int[Array, "B"]  # the number of the piece in each lane
    loss: Float[Array, ""]
    frame_loss: Float[Array, ""]  # of the first predicted steps, summed over windows and columns

    @classmethod
    def of(
        cls, block: Block, runs: Runs, logits: Float[Array, "T B W K"], loss: Float[Array, ""]
    ) -> "Prediction":
        probabilities = jax.nn.sigmoid(logits.astype(jnp.float32))
        ends = block.every * jnp.arange(1, len(logits) + 1)[:, None]
        first = cross_entropy(logits[:, :, :1], block.targets[:, :, :1], block.real)
        return cls(
            _listed(block, probabilities),
            _listed(block, block.targets),
            block.real.ravel(),
            (runs.first + ends + block.window - 1).ravel(),
            runs.piece,
            loss,
            first * logits.shape[-1],
        )

    @property
    def piece(self) -> Int[np.ndarray, "N"]:
        return np.resize(np.asarray(self.lane_pieces), len(self.real))

    def of_first(self, columns: int) -> "Prediction":
        return self._replace(
            probabilities=self.probabilities[..., :columns], actual=self.actual[..., :columns]
        )


def score_model(
    predictions: Iterable[Prediction],
    shape: tuple[int, int, int],
    threshold: float,
    ranked_notes: int | None,
    own_metrics: OwnMetrics,
) -> Scores:
    """Scores at `threshold`. With `ranked_notes`, also under the other rules, with intervals."""
    windows, tested = shape[0], ranked_notes is not None
    ranking, sums = auc_accumulator(windows, shape[1:]), _Sums()
    tallies, coarse = defaultdict[str, ByPiece](ByPiece), CoarseRanking(shape[1:])
    for block in predictions:
        probabilities, actual, real = block[:3]
        notes = {"validation": _above(probabilities, threshold)}
        if ranked_notes is not None:
            notes["simple"] = _above(probabilities, SIMPLE_THRESHOLD)
            notes |= _most_probable(probabilities, actual, real, ranked_notes)
            coarse.add(probabilities, actual, real, block.piece)
        for rule, on in notes.items():
            tallies[rule].add(on, actual, real, block.lane_pieces)
        ranking.add(probabilities, actual, real)
        sums.add(
            (block.loss, block.frame_loss, _own_sums(own_metrics, probabilities, actual, real))
        )
    loss, frame_loss, own = sums.total
    main, heat_map = tallies.pop("validation"), ranking.result()
    scores: Scores = {"windows": windows, "loss": float(loss / windows), "threshold": threshold}
    scores |= {"frame_loss": float(frame_loss / windows), "auc_method": ranking.method}
    scores |= for_json(auc_scores(heat_map) | note_scores(main.total)) | _own_means(own)
    scores["rules"] = {rule: for_json(note_scores(each.total)) for rule, each in tallies.items()}
    if tested:
        scores["intervals"] = for_json(main.intervals() | coarse.intervals(heat_map))
    return scores


def score_baselines(
    blocks: Iterable[tuple[Block, Prediction]],
    baselines: Mapping[str, Baseline],
    seed: int,
    own_metrics: OwnMetrics,
) -> dict[str, Scores]:
    """Each block comes with what the `repeat` baseline makes of it."""
    tallies, sums = defaultdict[str, ByPiece](ByPiece), _Sums()
    for block, repeated in blocks:
        notes = _fill(tuple(baselines.items()), block, repeated, np.uint32(seed))
        actual, real = repeated.actual, repeated.real
        for name, on in notes.items():
            tallies[name].add(on, actual, real, repeated.lane_pieces)
        sums.add({name: _own_sums(own_metrics, on, actual, real) for name, on in notes.items()})
    return {
        name: {"windows": int(each.total.windows), "auc_method": "exact"}
        | for_json(auc_scores(each.total.auc) | note_scores(each.total))
        | _own_means(sums.total[name])
        | {"intervals": for_json(each.intervals())}
        for name, each in tallies.items()
    }


def check_metrics(own_metrics: OwnMetrics, shape: tuple[int, int, int]) -> None:
    """Tries the user's metrics on made-up windows, so that a slip shows before any training."""
    actual = np.indices(shape).sum(0) % 2 == 0
    for name, metric in own_metrics.items():
        try:
            _own_sums({name: metric}, 0.25 + actual / 2, actual, np.ones(shape[0], bool))
        except TypeError as error:
            raise ConfigError(
                f"the metric {name} should take (probabilities, actual): {error}"
            ) from error


class _Sums:
    """Adds up pytrees in float64, which holds counts exactly up to 2^53."""

    def __init__(self) -> None:
        self.total: Any = None

    def add(self, tree: Any) -> None:
        tree = jax.tree.map(lambda leaf: np.asarray(leaf).astype(np.float64), tree)
        self.total = tree if self.total is None else jax.tree.map(operator.add, self.total, tree)


def _listed(block: Block, cells: Array) -> Array:
    """[T, B, W, K] as [N, W, K], with the padding cleared."""
    cleared = jnp.where(block.real[:, :, None, None], cells, jnp.zeros((), cells.dtype))
    return cleared.reshape(-1, *cells.shape[2:])


@jax.jit
def _above(probabilities: Float[Array, "N W K"], threshold: float) -> Bool[Array, "N W K"]:
    return probabilities > threshold


@jax.jit
def _most_probable(
    probabilities: Float[Array, "N W K"],
    actual: Bool[Array, "N W K"],
    real: Bool[Array, "N"],
    notes: int,
) -> dict[str, Bool[Array, "N W K"]]:
    rank = ranks(probabilities)
    return {
        "ranked": (rank < notes) & real[:, None, None],
        "oracle_count": rank < actual.sum(-1, keepdims=True),
    }


@functools.partial(jax.jit, static_argnums=0)
def _fill(
    baselines: tuple[tuple[str, Baseline], ...],
    block: Block,
    repeated: Prediction,
    seed: Int[Array, ""],
) -> dict[str, Bool[Array, "N W K"]]:
    place = repeated.place.reshape(block.real.shape) - block.window
    keys = jax.vmap(jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed))))(place)
    heard = block.heard[..., : repeated.actual.shape[-1]]
    notes = {
        name: _listed(block, jax.vmap(jax.vmap(fill))(keys, heard)) for name, fill in baselines
    }
    return notes | {"repeat": repeated.probabilities > SIMPLE_THRESHOLD}


def _own_sums(
    metrics: OwnMetrics,
    scores: ArrayLike,
    actual: Bool[ArrayLike, "N W K"],
    real: Bool[ArrayLike, "N"],
) -> dict[str, tuple[float, int]]:
    sums = {}
    for name, metric in metrics.items():
        rows = np.asarray(real)
        values = np.asarray(
            metric(np.asarray(scores, np.float32)[rows], np.asarray(actual)[rows]), float
        )
        if values.shape[:1] != (rows.sum(),):
            raise ConfigError(
                f"the metric {name} gave shape {values.shape}; return a value for each window"
            )
        sums[name] = np.nansum(values), int(np.count_nonzero(~np.isnan(values)))
    return sums


def _own_means(sums: Mapping[str, tuple[float, int]]) -> Scores:
    return {name: for_json(ratio(*pair, np.nan)) for name, pair in sums.items()}
