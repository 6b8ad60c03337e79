"""Dynamics: predicting how hard each note is played."""
