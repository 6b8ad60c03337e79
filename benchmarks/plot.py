"""Draws each row's speed-up over its fastest peer."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.timing import Row


def draw(rows: Mapping[str, Row], path: Path) -> None:
    rows = {name: row for name, row in rows.items() if row.peers_ms}
    figure = Figure(figsize=(8, 1.1 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    speedups = [row.speedup or 0 for row in rows.values()]
    colours = ["#2a6fb0" if speedup >= 1 else "#c8553d" for speedup in speedups]
    bars = axes.barh(list(rows), speedups, color=colours, log=True)
    labels = [f"{row.speedup:.2f}× {row.fastest_peer}" for row in rows.values()]
    axes.bar_label(bars, labels, padding=7, fontsize=8, backgroundcolor="white")
    axes.axvline(1, color="0.3", linewidth=0.8, linestyle="--")
    devices = ", ".join(dict.fromkeys(row.device for row in rows.values()))
    axes.set_xlabel(f"speed-up over the fastest peer, on {devices}")
    axes.set_xlim(min([1, *speedups]) / 2, 3.5 * max([1, *speedups]))  # room for the labels
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=150)
