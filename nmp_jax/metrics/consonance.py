"""How consonant the predicted notes are with the true ones (Grasso 2020).

Each true note is scored by its unsigned distance to the nearest predicted note. Wrong extra notes
cost nothing, so read it beside precision and the notes per step.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# Unison to octave: the stability widths of Shapira Lots and Stone (2008), as the thesis gives them.
STABILITY = (0.075, 0, 0.006, 0.010, 0.010, 0.012, 0, 0.022, 0.007, 0.010, 0.003, 0.005, 0.023)


def _score_by_exponent() -> Float[np.ndarray, "128"]:
    """Index 127 - d holds the score of distance d; index 0 means that nothing was predicted."""
    distance = 127 - np.arange(128)
    folded = np.where(distance > 12, (distance - 1) % 12 + 1, distance)
    return np.where(distance < 127, np.take(STABILITY, folded) / STABILITY[0], 0).astype(np.float32)


@jax.jit
def consonance(predicted: Bool[Array, "*N K"], actual: Bool[Array, "*N K"]) -> Float[Array, "*N"]:
    """Each step's score in [0, 1]: 0 if nothing was predicted, NaN if it has no true note."""
    # One matrix product finds every nearest distance d. A predicted note adds 2^(126 - 2d), and all
    # the further ones together less than twice that, so d can be read off the sum's exponent.
    pitch = np.arange(predicted.shape[-1])
    closeness = np.exp2(126.0 - 2 * np.abs(pitch[:, None] - pitch)).astype(np.float32)
    total = jnp.where(predicted, 1.0, 0.0) @ closeness
    exponent = jax.lax.bitcast_convert_type(total, jnp.int32) >> 23
    score = jnp.take(_score_by_exponent(), (exponent + 1) >> 1, mode="clip")
    return jnp.where(actual, score, 0).sum(-1) / actual.sum(-1)
