"""Binary cross-entropy in nats, with one exponential a cell for both its value and its gradient."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float


@jax.custom_vjp
def cross_entropy(
    logits: Float[Array, "T B W K"], targets: Bool[Array, "T B W K"], real: Bool[Array, "T B"]
) -> Float[Array, ""]:
    """The sum over the real windows of each window's mean."""
    return _forward(logits, targets, real)[0]


def _forward(
    logits: Float[Array, "T B W K"], targets: Bool[Array, "T B W K"], real: Bool[Array, "T B"]
) -> tuple[Float[Array, ""], Float[Array, "T B W K"]]:
    cells = logits.shape[2] * logits.shape[3]
    wrongness = jnp.where(targets, -1.0, 1.0) * logits.astype(jnp.float32)
    odds = jnp.exp(-jnp.abs(wrongness))
    loss = (jnp.maximum(wrongness, 0) + jnp.log1p(odds)).sum((2, 3))
    error = jnp.where(wrongness > 0, 1, odds) / (1 + odds)
    slope = jnp.where(real[:, :, None, None], jnp.where(targets, -error, error) / cells, 0)
    return jnp.where(real, loss, 0).sum() / cells, slope.astype(logits.dtype)


def _backward(slope: Float[Array, "T B W K"], scale: Float[Array, ""]) -> tuple[Array, None, None]:
    return (scale * slope).astype(slope.dtype), None, None


cross_entropy.defvjp(_forward, _backward)
