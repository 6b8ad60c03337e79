"""Figures of velocities. They need no task, so `perform` can draw without loading the trainer."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
from jaxtyping import Real
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure, SubFigure

COLOURS = {"cmap": "viridis", "clim": (20, 110)}
MOST_VECTOR_NOTES = 2000  # more are drawn as pixels, even in an SVG or a PDF


class Timed(Protocol):
    @property
    def pitch(self) -> np.ndarray: ...
    @property
    def start_seconds(self) -> np.ndarray: ...
    @property
    def end_seconds(self) -> np.ndarray: ...
    @property
    def velocity(self) -> np.ndarray: ...


def before_and_after(name: str, notes: Timed, after: Real[np.ndarray, "N"]) -> Figure:
    figure = Figure(figsize=(12, 7), layout="constrained")
    _compare(figure, name, notes, {"before": notes.velocity, "after": after})
    return figure


def true_and_predicted(pieces: Sequence[tuple[str, Timed, Real[np.ndarray, "N"]]]) -> Figure:
    """A panel for each (name, notes, predicted velocities)."""
    figure = Figure(figsize=(6.5 * len(pieces), 6), layout="constrained")
    panels = figure.subfigures(1, len(pieces), squeeze=False)[0]
    for panel, (name, notes, predicted) in zip(panels, pieces, strict=True):
        _compare(panel, name, notes, {"true": notes.velocity, "predicted": predicted})
    return figure


def _compare(
    figure: Figure | SubFigure, title: str, notes: Timed, versions: Mapping[str, np.ndarray]
) -> None:
    """A roll for each version, coloured by velocity, over both versions' velocities in time."""
    *rolls, curves = figure.subplots(len(versions) + 1, sharex=True)
    size = float(np.clip(80 / np.sqrt(len(notes.pitch) + 1), 1, 4))
    for axes, (label, velocities), colour in zip(
        rolls, versions.items(), ("0.4", "C1"), strict=True
    ):
        lines = _roll(axes, notes, velocities)
        axes.set_ylabel(f"{label}: pitch")
        curves.plot(notes.start_seconds, velocities, ".", color=colour, ms=size, label=label)
    for axes in (*rolls, curves):
        for marks in (*axes.collections, *axes.lines):
            marks.set_rasterized(len(notes.pitch) > MOST_VECTOR_NOTES)
    curves.set(xlabel="seconds", ylabel="velocity", ylim=(0, 128))
    curves.legend(
        loc="lower left", bbox_to_anchor=(0, 0.98), ncols=2, markerscale=8 / size, frameon=False
    )
    figure.colorbar(lines, ax=rolls, label="velocity", extend="both", pad=0.01, aspect=30)
    figure.suptitle(title.encode(errors="replace").decode(), parse_math=False)


def _roll(axes: Axes, notes: Timed, velocities: Real[np.ndarray, "N"]) -> LineCollection:
    ends = np.array([[notes.start_seconds, notes.pitch], [notes.end_seconds, notes.pitch]])
    lines = LineCollection([*ends.transpose(2, 0, 1)], linewidths=2, capstyle="projecting")
    lines.set(array=velocities, **COLOURS)
    axes.add_collection(lines)
    axes.autoscale_view()
    axes.margins(x=0.01)
    return lines
