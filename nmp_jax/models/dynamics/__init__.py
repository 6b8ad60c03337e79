"""Models that give notes their velocities."""

from nmp_jax.models.dynamics.stylenet import StyleNet
from nmp_jax.models.dynamics.touch import NoteInputs, NoteModel, Touch

__all__ = ["NoteInputs", "NoteModel", "StyleNet", "Touch"]
