"""Hyperparameter sweeps: many trials in one compiled program, by many workers."""
