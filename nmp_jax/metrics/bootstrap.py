"""95% intervals from resampling pieces, whose windows and notes are far from independent."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

RESAMPLES = 400
MOST_GROUPS = 200  # more pieces are pooled into this many groups, which are resampled
_AT_ONCE = 20

Statistics = Callable[[Any], Mapping[str, Float[np.ndarray, "R *S"]]]


def intervals(sums: Any, statistics: Statistics) -> dict[str, Float[np.ndarray, "2 *S"]]:
    """Percentile intervals. With one piece they are NaN.

    Args:
        sums: A pytree of arrays, each with a row of sums for each piece.
        statistics: From such a tree, with a row of totals for each resample, to named scores.
    """
    pieces = len(jax.tree.leaves(sums)[0])
    counts = np.random.default_rng(0).multinomial(pieces, np.full(pieces, 1 / pieces), RESAMPLES)

    def scored(weights: Float[np.ndarray, "R pieces"]) -> Mapping[str, np.ndarray]:
        return statistics(jax.tree.map(lambda rows: np.tensordot(weights, rows, 1), sums))

    parts = [*map(scored, np.split(counts.astype(np.float32), RESAMPLES // _AT_ONCE))]
    return {
        name: _bounds(np.concatenate([part[name] for part in parts]), pieces) for name in parts[0]
    }


def _bounds(values: Float[np.ndarray, "R *S"], pieces: int) -> Float[np.ndarray, "2 *S"]:
    defined = np.isfinite(values).any(0) & (pieces > 1)
    bounds = np.nanquantile(np.where(defined, values, 0), [0.025, 0.975], axis=0)
    return np.where(defined, bounds, np.nan)


def for_json(values: Any) -> Any:
    """Nested lists in place of each array, with None for what is undefined."""
    return jax.tree.map(
        lambda array: np.where(
            np.isfinite(array), np.asarray(array, float).astype(object), np.array(None)
        ).tolist(),
        values,
    )
