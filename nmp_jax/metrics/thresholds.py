"""From probabilities to notes: above a threshold, or the most probable few."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nmp_jax.metrics.counts import Counts

SIMPLE_THRESHOLD = 0.5
THRESHOLDS = np.arange(1, 100) / 100


@jax.jit
def ranks(probabilities: Float[Array, "*N K"]) -> Int[Array, "*N K"]:
    """0 for each step's most probable pitch, and so on; the lower pitch wins a tie."""
    # Comparing all pairs vectorises, and at this K it is far quicker than XLA's sort on a CPU.
    by_pitch = jnp.moveaxis(probabilities, -1, 0)
    pitch = jnp.arange(len(by_pitch)).reshape(-1, *[1] * (by_pitch.ndim - 1))

    def add_rival(rival: Int[Array, ""], beaten: Int[Array, "K *N"]) -> Int[Array, "K *N"]:
        wins = jnp.where(rival < pitch, by_pitch[rival] >= by_pitch, by_pitch[rival] > by_pitch)
        return beaten + wins

    beaten = jax.lax.fori_loop(
        0, len(by_pitch), add_rival, jnp.zeros(by_pitch.shape, jnp.int32), unroll=8
    )
    return jnp.moveaxis(beaten, 0, -1)


@jax.jit
def threshold_histogram(
    probabilities: Float[Array, "*N"], actual: Bool[Array, "*N"]
) -> Int[Array, "100 2"]:
    """How many silent and sounding cells lie above exactly 0, 1, … 99 of the thresholds."""
    closest = jnp.clip(jnp.round(100 * probabilities).astype(jnp.int32), 1, 99)
    passed = closest - 1 + (probabilities > jnp.asarray(THRESHOLDS, jnp.float32)[closest - 1])
    return jnp.bincount((2 * passed + actual).ravel(), length=200).reshape(100, 2)


def best_threshold(histogram: Int[np.ndarray, "100 2"]) -> float:
    """The threshold with the highest pooled F1; the lowest of them on a tie."""
    above = np.cumsum(histogram[::-1], 0, np.int64)[::-1]
    counts = Counts(hits=above[1:, 1], predicted=above[1:].sum(1), actual=above[0, 1])
    return float(THRESHOLDS[np.argmax(counts.f1)])
