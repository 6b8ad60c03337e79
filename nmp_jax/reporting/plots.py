"""Figures of scores and predictions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import UInt8
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from nmp_jax.reporting.velocities import true_and_predicted

if TYPE_CHECKING:  # a report needs no JAX
    from nmp_jax.tasks import Scores
    from nmp_jax.tasks.dynamics.task import Played
    from nmp_jax.tasks.gap_filling.task import Filled


def training_pictures(
    scores: "Scores", example: "Filled | list[Played]"
) -> dict[str, UInt8[np.ndarray, "H W 3"]]:
    if isinstance(example, list):
        return {"velocities": _pixels(true_and_predicted(example))}
    figures = {
        "auc_heat_map": auc_heat_maps({"model": scores}, example.lowest_pitch),
        "predicted_rolls": predicted_rolls(example),
    }
    return {name: _pixels(figure) for name, figure in figures.items()}


def auc_heat_maps(predictors: Mapping[str, "Scores"], lowest_pitch: int) -> Figure:
    figure = Figure(figsize=(2 + 4.5 * len(predictors), 2.8), layout="constrained")
    row = figure.subplots(1, len(predictors), sharey=True, squeeze=False)[0]
    for axes, (name, scores) in zip(row, predictors.items(), strict=True):
        values = np.array(scores["auc_heat_map"], float)
        horizons, keys = values.shape
        extent = (lowest_pitch - 0.5, lowest_pitch + keys - 0.5, 0.5, horizons + 0.5)
        image = axes.imshow(
            values,
            origin="lower",
            aspect="auto",
            extent=extent,
            clim=(0.5, 1),
            interpolation="none",
        )
        axes.set(xlabel="MIDI pitch", title=name)
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    row[0].set_ylabel("steps ahead")
    figure.colorbar(image, ax=row, label="AUC", extend="min")
    return figure


def predicted_rolls(example: "Filled") -> Figure:
    """For each gap: the heard steps in grey, then probabilities in blue with the truth as dots."""
    count, window, keys = example.actual.shape
    low = example.lowest_pitch
    figure = Figure(figsize=(10, 4.5))
    figure.subplots_adjust(0.07, 0.11, 0.98, 0.9, wspace=0.06)
    row = figure.subplots(1, count, sharey=True, squeeze=False)[0]
    for axes, heard, actual, predicted in zip(row, *example[:3], strict=True):
        for values, colours, first in ((0.6 * heard, "Greys", 1 - window), (predicted, "Blues", 1)):
            extent = (first - 0.5, first + window - 0.5, low - 0.5, low + keys - 0.5)
            axes.imshow(
                values.T, colours, origin="lower", aspect="auto", extent=extent, vmin=0, vmax=1
            )
        steps, pitches = np.nonzero(actual)
        axes.plot(steps + 1, pitches + low, ".", color="tab:orange", markersize=4)
        axes.axvline(0.5, color="black", linewidth=0.8)
        axes.set(xlim=(0.5 - window, window + 0.5), xlabel="steps into the gap")
    row[0].set_ylabel("MIDI pitch")
    figure.suptitle("heard (grey), predicted probability (blue) and truth (dots)")
    return figure


def _pixels(figure: Figure) -> UInt8[np.ndarray, "H W 3"]:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]
