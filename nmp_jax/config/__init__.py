"""Typed configs. Nothing here imports JAX, so a mistake is reported at once."""

from nmp_jax.config.loading import load_config, presets
from nmp_jax.config.schema import Config

__all__ = ["Config", "load_config", "presets"]
