"""MIDI sequence models in JAX, on a fused recurrent scan."""
