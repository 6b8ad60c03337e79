"""Sums over each piece's windows, from which come both the scores and their intervals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from nmp_jax.metrics import Counts, consonance, count
from nmp_jax.metrics.auc import binned_auc, histogram_cells
from nmp_jax.metrics.bootstrap import MOST_GROUPS, intervals
from nmp_jax.metrics.counts import ratio

COARSE_BINS, COARSE_LOGITS = 32, (-11.0, 5.0)
Arrays = dict[str, Float[np.ndarray, "..."]]


class Tally(NamedTuple):
    """What one way of turning notes on has done. Each array may have more axes in front."""

    counts: Counts  # [W, K]
    consonance: Any  # [W], summed over the steps that have a true note
    sounding_steps: Any  # [W]
    windows: Any

    @property
    def auc(self) -> Float[np.ndarray, "*A W K"]:
        return self.counts.auc(np.asarray(self.windows)[..., None, None])


class ByPiece:
    """A tally for each piece, in float64, which holds counts exactly up to 2^53."""

    def __init__(self) -> None:
        self._rows: Any = None
        self._used = 0

    def add(
        self,
        on: Bool[Array, "N W K"],
        actual: Bool[Array, "N W K"],
        real: Bool[Array, "N"],
        lane_pieces: Int[Array, "B"],
    ) -> None:
        lanes = jax.device_get(_by_lane(on, actual, real, lane_pieces))
        if self._rows is None:
            self._rows = jax.tree.map(lambda x: np.zeros((MOST_GROUPS, *x.shape[1:])), lanes)
        groups = np.asarray(lane_pieces) % MOST_GROUPS
        self._used = max(self._used, groups.max() + 1)
        for rows, sums in zip(*map(jax.tree.leaves, (self._rows, lanes)), strict=True):
            for group, row in zip(groups, sums, strict=True):
                rows[group] += row

    @property
    def total(self) -> Tally:
        return jax.tree.map(lambda rows: rows[: self._used].sum(0), self._rows)

    def intervals(self) -> Arrays:
        def statistics(tally: Tally) -> Arrays:
            return _curve(tally.auc) | note_scores(tally)

        return intervals(jax.tree.map(lambda rows: rows[: self._used], self._rows), statistics)


class CoarseRanking:
    """Each piece's histograms of logits. They tell how far the AUC moves, not where it lies."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._bins, self._used = np.zeros((MOST_GROUPS, *shape, COARSE_BINS, 2), np.int32), 0

    def add(
        self,
        probabilities: Float[Array, "N W K"],
        actual: Bool[Array, "N W K"],
        real: Bool[ArrayLike, "N"],
        piece: Int[np.ndarray, "N"],
    ) -> None:
        cells = np.asarray(histogram_cells(probabilities, actual, COARSE_BINS, COARSE_LOGITS))
        group = piece % MOST_GROUPS
        for own in np.unique(group[np.asarray(real)]):
            bins = self._bins[own].reshape(-1)
            chosen = cells[(group == own) & np.asarray(real)]
            bins += np.bincount(chosen.ravel(), minlength=len(bins)).astype(np.int32)
            self._used = max(self._used, own + 1)

    def intervals(self, heat_map: Float[np.ndarray, "W K"]) -> Arrays:
        bins = self._bins[: self._used].astype(np.float32)
        error = heat_map - binned_auc(bins.sum(0))
        return intervals(bins, lambda resampled: _curve(binned_auc(resampled) + error))


def note_scores(tally: Tally) -> Arrays:
    counts = tally.counts.pooled(axis=-1)
    by_horizon = {
        "precision": counts.precision,
        "recall": counts.recall,
        "f1": counts.f1,
        "notes_per_step": ratio(counts.predicted, np.asarray(tally.windows)[..., None]),
        "consonance": ratio(tally.consonance, tally.sounding_steps, np.nan),
    }
    return {f"mean_{name}": _mean(values) for name, values in by_horizon.items()} | by_horizon


def auc_scores(heat_map: Float[np.ndarray, "W K"]) -> Arrays:
    return _curve(heat_map) | {"auc_heat_map": heat_map}


def _curve(heat_map: Float[np.ndarray, "*A W K"]) -> Arrays:
    return {"mean_auc": _mean(_mean(heat_map)), "auc": _mean(heat_map)}


def _mean(values: Float[np.ndarray, "*A L"]) -> Float[np.ndarray, "*A"]:
    """The mean of the defined values along the last axis."""
    return ratio(np.nansum(values, -1), np.isfinite(values).sum(-1), np.nan)


@jax.jit
def _by_lane(
    on: Bool[Array, "N W K"], actual: Bool[Array, "N W K"], real: Bool[Array, "N"], lanes: Array
) -> Tally:
    on, actual, real = (
        each.reshape(-1, len(lanes), *each.shape[1:]) for each in (on, actual, real)
    )
    steps = consonance(on, actual)
    return Tally(count(on, actual), jnp.nansum(steps, 0), jnp.isfinite(steps).sum(0), real.sum(0))
