"""Scores a stream of predicted blocks in bounded memory: counts on the device, sums on the host."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from nmp_jax.config.loading import ConfigError
from nmp_jax.metrics import Counts, auc_accumulator, consonance, count, ranks
from nmp_jax.metrics.counts import ratio
from nmp_jax.metrics.thresholds import SIMPLE_THRESHOLD
from nmp_jax.models import BASELINES
from nmp_jax.tasks.base import Scores
from nmp_jax.tasks.gap_filling.windows import Block

OwnMetrics = Mapping[str, Callable[[np.ndarray, np.ndarray], ArrayLike]]


class Prediction(NamedTuple):
    """One block. Padding is silent and has probability 0, so only the AUC must mask it."""

    probabilities: Float[Array, "N W K"]
    actual: Bool[Array, "N W K"]
    real: Bool[Array, "N"]
    loss: Float[Array, ""]

    @classmethod
    def of(
        cls, block: Block, logits: Float[Array, "T B W K"], loss: Float[Array, ""]
    ) -> "Prediction":
        probabilities = jax.nn.sigmoid(logits.astype(jnp.float32))
        return cls(
            _listed(block, probabilities), _listed(block, block.targets), block.real.ravel(), loss
        )


class Tally(NamedTuple):
    """What one way of turning notes on has done so far."""

    counts: Counts  # [W, K]
    consonance: Any  # [W], summed over the steps that have a true note
    sounding_steps: Any  # [W]


def score_model(
    predictions: Iterable[Prediction],
    shape: tuple[int, int, int],
    threshold: float,
    ranked_notes: int | None,
    own_metrics: OwnMetrics,
) -> Scores:
    """Scores at `threshold`, and under the thesis's other rules if `ranked_notes` is given."""
    windows = shape[0]
    ranking, sums = auc_accumulator(windows, shape[1:]), _Sums()
    for probabilities, actual, real, loss in predictions:
        notes = {"validation": _above(probabilities, threshold)}
        if ranked_notes is not None:
            notes["simple"] = _above(probabilities, SIMPLE_THRESHOLD)
            notes |= _most_probable(probabilities, actual, real, ranked_notes)
        tallies = {rule: _tally(on, actual) for rule, on in notes.items()}
        ranking.add(probabilities, actual, real)
        sums.add((tallies, loss, _own_sums(own_metrics, probabilities, actual, real)))
    tallies, loss, own = sums.total
    main = _note_scores(tallies.pop("validation"), windows)
    scores = {"windows": windows, "loss": float(loss / windows), "threshold": threshold}
    scores |= _auc_scores(ranking.result(), ranking.method) | main | _own_means(own)
    return scores | {
        "rules": {rule: _note_scores(tally, windows) for rule, tally in tallies.items()}
    }


def score_baselines(
    blocks: Iterable[tuple[Block, Int[Array, "B"]]], seed: int, own_metrics: OwnMetrics
) -> dict[str, Scores]:
    """Each block comes with the first step of each of its runs, which seeds the random fillers."""
    sums = _Sums()
    for block, first in blocks:
        notes, actual, real = _fill(block, first, np.uint32(seed))
        tallies = {
            name: (_tally(on, actual), _own_sums(own_metrics, on, actual, real))
            for name, on in notes.items()
        }
        sums.add((tallies, np.count_nonzero(real)))
    tallies, total = sums.total
    windows = int(total)
    return {
        name: {"windows": windows}
        | _auc_scores(tally.counts.auc(windows), "exact")
        | _note_scores(tally, windows)
        | _own_means(own)
        for name, (tally, own) in tallies.items()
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


@jax.jit
def _fill(
    block: Block, first: Int[Array, "B"], seed: Int[Array, ""]
) -> tuple[dict[str, Bool[Array, "N W K"]], Bool[Array, "N W K"], Bool[Array, "N"]]:
    place = first + jnp.arange(len(block.real))[:, None]
    keys = jax.vmap(jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(seed))))(place)
    notes = {
        name: _listed(block, jax.vmap(jax.vmap(fill))(keys, block.heard))
        for name, fill in BASELINES.items()
    }
    return notes, _listed(block, block.targets), block.real.ravel()


@jax.jit
def _tally(on: Bool[Array, "N W K"], actual: Bool[Array, "N W K"]) -> Tally:
    steps = consonance(on, actual)
    return Tally(count(on, actual), jnp.nansum(steps, 0), jnp.isfinite(steps).sum(0))


def _note_scores(tally: Tally, windows: int) -> Scores:
    counts = tally.counts.pooled(axis=1)
    by_horizon = {
        "precision": counts.precision,
        "recall": counts.recall,
        "f1": counts.f1,
        "notes_per_step": counts.predicted / windows,
        "consonance": ratio(tally.consonance, tally.sounding_steps, np.nan),
    }
    means = {f"mean_{name}": _mean(values) for name, values in by_horizon.items()}
    return {name: _for_json(values) for name, values in (means | by_horizon).items()}


def _auc_scores(heat_map: Float[np.ndarray, "W K"], method: str) -> Scores:
    curve = _mean(heat_map)
    arrays = {"mean_auc": _mean(curve), "auc": curve, "auc_heat_map": heat_map}
    return {"auc_method": method} | {name: _for_json(values) for name, values in arrays.items()}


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
    return {name: _for_json(ratio(*pair, np.nan)) for name, pair in sums.items()}


def _mean(values: Float[np.ndarray, "*A L"]) -> Float[np.ndarray, "*A"]:
    """The mean of the defined values along the last axis."""
    return ratio(np.nansum(values, -1), np.isfinite(values).sum(-1), np.nan)


def _for_json(values: Float[np.ndarray, "..."]) -> Any:
    """Nested lists, with None for what is undefined."""
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
