"""Giving MIDI files dynamics. Nothing here imports the trainer, so that it starts quickly."""
