"""Binary cross-entropy in nats, with one exponential a cell for both its value and its gradient."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from nmp_jax.scan.readout import summed_loss


def loss_and_slope(
    logits: Float[Array, "*N"], targets: Bool[Array, "*N"]
) -> tuple[Float[Array, "*N"], Float[Array, "*N"]]:
    """Returns each cell's loss and its derivative. Neither overflows for any logit."""
    wrongness = jnp.where(targets, -logits, logits)
    odds = jnp.exp(-jnp.abs(logits))
    error = jnp.where(wrongness > 0, 1, odds) / (1 + odds)
    return jnp.maximum(wrongness, 0) + _log1p(odds), jnp.where(targets, -error, error)


def _log1p(odds: Float[Array, "*N"]) -> Float[Array, "*N"]:
    """Up to 1, the series of 2·atanh is exact in float32, and far shorter than any logarithm."""
    z = odds / (2 + odds)
    total = 2 / 13 * z * z + 2 / 11
    for odd in range(9, 0, -2):
        total = total * (z * z) + 2 / odd
    return z * total


def cross_entropy(
    logits: Float[Array, "T B W K"], targets: Bool[Array, "T B W K"], real: Bool[Array, "T B"]
) -> Float[Array, ""]:
    """Returns the sum over the real windows of each window's mean."""
    return summed_loss(loss_and_slope, logits, targets, real) / (logits.shape[2] * logits.shape[3])
