"""MIDI sequence models in JAX, on a fused recurrent scan."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nmp_jax.streaming.concealer import Concealer

__all__ = ["Concealer"]


def __getattr__(name: str) -> Any:
    if name == "Concealer":  # loaded on demand, so that every command's --help stays quick
        from nmp_jax.streaming.concealer import Concealer

        return Concealer
    raise AttributeError(f"module 'nmp_jax' has no attribute {name!r}")
