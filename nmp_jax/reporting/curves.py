"""Figures of losses, of scores by horizon or by length of gap, and of a sweep's trials."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from nmp_jax.config.sweep import Range
from nmp_jax.reporting.results import Curves, Search

Predictors = Mapping[str, Mapping[str, Any]]
_BY_GAP = {
    "frame_f1": "frame F1",
    "pedal_frame_f1": "frame F1 with the pedal",
    "onset_precision": "onset precision",
    "onset_recall": "onset recall",
    "frame_consonance": "consonance",
    "wrong_notes_per_second": "wrong notes a second",
}


def loss_curves(curves: Curves, best_step: int | None) -> Figure:
    figure, (axes,) = _panels(1, 1, width=6)
    for part, (steps, values) in curves.items():
        axes.plot(steps, values, marker="." if len(steps) < 30 else "", label=part)
    settled = np.concatenate([values[len(values) // 50 :] for _, values in curves.values()])
    settled = settled[np.isfinite(settled)]
    if len(settled) > 100 and (spread := np.ptp(settled)):  # the first few would flatten the rest
        axes.set_ylim(settled.min() - spread / 20, settled.max() + spread / 20)
    if best_step is not None:
        axes.axvline(best_step, color="0.6", linestyle=":", label="the weights that are kept")
    axes.set(xlabel="update", ylabel="loss", xlim=(0, None))
    axes.legend(frameon=False)
    return figure


def by_horizon(predictors: Predictors) -> Figure:
    """Bands are the bootstrap's intervals."""
    figure, panels = _panels(3, 3)
    names = {"auc": "AUC", "f1": "F1", "consonance": "consonance"}
    for axes, (key, label) in zip(panels, names.items(), strict=True):
        for name, scores in predictors.items():
            values = np.array(scores[key], float)
            ahead = np.arange(1, len(values) + 1)
            (line,) = axes.plot(ahead, values, marker=".", label=name)
            if bounds := scores.get("intervals", {}).get(key):
                low, high = np.array(bounds, float)
                axes.fill_between(ahead, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        axes.set(xlabel="steps ahead", title=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    return _with_legend(figure, panels[0])


def by_gap(predictors: Predictors) -> Figure:
    figure, panels = _panels(len(_BY_GAP), 3)
    for axes, (key, label) in zip(panels, _BY_GAP.items(), strict=True):
        for name, scores in predictors.items():
            lengths = scores["by_gap"]["gap_ms"]
            axes.semilogx(lengths, np.array(scores["by_gap"][key], float), marker=".", label=name)
            axes.set_xticks(lengths, [*map(str, lengths)])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="gap (ms)", title=label)
    return _with_legend(figure, panels[0])


def effects(search: Search) -> Figure:
    """The objective against each varied key. A pruned trial is shown where it stopped."""
    figure, panels = _panels(len(search.config.space), 3)
    for axes, (key, dimension) in zip(panels, search.config.space.items(), strict=True):
        scored = [row for row in search.trials if row["value"]]
        if isinstance(dimension, Range):
            places = [float(row[key]) for row in scored]
            if dimension.log:
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())
                if dimension.high < 1000 * dimension.low:
                    axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        else:
            choices = sorted({row[key] for row in scored}, key=_in_order)
            places = [choices.index(row[key]) for row in scored]
            labels = [
                Path(each).name if key == "data.source" else each or "null" for each in choices
            ]
            axes.set_xticks(range(len(choices)), labels)
            axes.margins(x=0.2)
        for state, marker, colour in (("pruned", "x", "0.65"), ("complete", "o", "C0")):
            own = [index for index, row in enumerate(scored) if row["state"] == state]
            points = [places[i] for i in own], [float(scored[i]["value"]) for i in own]
            axes.plot(*points, marker, color=colour, markersize=4, alpha=0.8, label=state)
        axes.set_xlabel(key)
    panels[0].set_ylabel(f"validation {search.config.search.objective}")
    return _with_legend(figure, panels[0])


def _in_order(choice: str) -> tuple[float, str]:
    try:
        return float(choice), choice
    except ValueError:
        return math.inf, choice


def _panels(count: int, most_across: int, width: float = 3.6) -> tuple[Figure, Sequence[Axes]]:
    across = min(count, most_across)
    down = -(-count // across)
    figure = Figure(figsize=(max(5, width * across), 2.8 * down + 0.4), layout="constrained")
    return figure, [figure.add_subplot(down, across, index + 1) for index in range(count)]


def _with_legend(figure: Figure, source: Axes) -> Figure:
    lines = source.get_lines()
    labels = [str(line.get_label()) for line in lines]  # given outright, or a leading _ hides one
    across = max(1, min(5, 100 // (8 + max(map(len, labels)))))
    figure.set_figheight(figure.get_figheight() + 0.22 * (len(labels) // across))
    figure.legend(lines, labels, loc="outside lower center", ncols=across, frameon=False)
    return figure
