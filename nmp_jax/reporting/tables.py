"""Scores as plain-text tables."""

from collections.abc import Mapping, Sequence
from typing import Any


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    )


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def score_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """A row for each predictor; precision, recall and notes are means over the horizons k."""
    first = next(iter(scores.values()))
    own = [name for name in first if ":" in name]  # the user's metrics go by their import paths
    header = ["", "mean AUC", "mean F1", "F1 k=1", "precision", "recall", "notes/step"]
    rows = [[*header, f"consonance k=1/{len(first['f1'])}", *own]]
    for name, row in scores.items():
        rows.append(
            [
                name,
                number(row["mean_auc"], 4),
                *map(
                    number,
                    (row["mean_f1"], row["f1"][0], row["mean_precision"], row["mean_recall"]),
                ),
                number(row["mean_notes_per_step"], 2),
                f"{number(row['consonance'][0])} / {number(row['consonance'][-1])}",
                *(number(row[metric], 4) for metric in own),
            ]
        )
    notes = [f"{first['windows']:,} windows"]
    if "threshold" in first:
        notes.append(
            f"the model's notes are those above {first['threshold']:.2f}, its validation threshold"
        )
    if first["auc_method"] != "exact":
        notes.append(f"its AUC is from a {first['auc_method']}")
    return f"{text_table(rows)}\n({'; '.join(notes)})"
