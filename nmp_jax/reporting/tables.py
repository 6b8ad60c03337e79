"""Scores as plain-text tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from nmp_jax.config.schema import NEVER_STRIKE, NEVER_STRIKES

_DYNAMICS_COLUMNS = {
    "mae": ("MAE", ".2f"),
    "centred_mae": ("centred", ".2f"),
    "mse": ("MSE", ".0f"),
    "correlation": ("correlation", ".3f"),
    "predicted_std": ("std", ".1f"),
    "true_std": ("true std", ".1f"),
    "share_close": ("within 12.7", ".1%"),
    "matrix_loss": ("matrix loss", ".2e"),
}
_HEARD_COLUMNS = {
    "frame_f1": "frame F1",
    "pedal_frame_f1": "+pedal",
    "onset_precision": "onset precision",
    "onset_recall": "recall",
    "frame_consonance": "consonance",
    "pedal_frame_consonance": "+pedal",
    "wrong_notes_per_second": "wrong notes/s",
    "pedal_wrong_notes_per_second": "+pedal",
}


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
    """The scores of either task."""
    first = next(iter(scores.values()))
    if "by_gap" in first:
        return _clock_table(scores)
    return _dynamics_table(scores) if "mae" in first else _gap_table(scores)


def heard_table(scores: Iterable[tuple[str, Mapping[str, Any]]]) -> str:
    """A row for each filler; one with no scores is a heading."""
    rows = [
        [name, *(number(row[key]) if row else "" for key in _HEARD_COLUMNS)] for name, row in scores
    ]
    return text_table([["", *_HEARD_COLUMNS.values()], *rows])


def summary_table(runs: Iterable[tuple[str, float, Mapping[str, Mapping[str, Any]]]]) -> str:
    """A row for each (name, epochs, test scores), with the plainest baseline in brackets."""
    rows = [["", "epochs", "loss", "mean AUC or MAE", "mean F1 or correlation", "consonance"]]
    for name, epochs, test in runs:
        model, plain = test["model"], test.get("hold") or test["constant"]
        keys = (
            ("mae", "correlation") if "mae" in model else ("mean_auc", "mean_f1", "mean_consonance")
        )
        cells = [f"{number(model[key], 4)} ({number(plain[key], 4)})" for key in keys]
        loss = model.get("loss") or model["matrix_loss"]
        rows.append([name, f"{epochs:.3g}", f"{loss:.4g}", *cells, ""][: len(rows[0])])
    return f"{text_table(rows)}\n(on the test parts; in brackets, holding the notes or a constant)"


def listening_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    rows = [["", "listeners", "right", "share", "95% interval"]]
    for test, row in scores.items():
        low, high = row["interval"]
        counts = str(row["listeners"]), f"{row['right']}/{row['answers']}"
        rows.append([test, *counts, f"{row['share']:.1%}", f"{low:.1%} to {high:.1%}"])
    return (
        f"{text_table(rows)}\n(chance is 50%, and says little unless the control is above it; "
        "intervals allow for listeners who differ)"
    )


def _clock_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """A block for each length of gap."""
    first = next(iter(scores.values()))
    fillers = {name: row["by_gap"] for name, row in scores.items()}
    if late := first.get("delayed"):
        fillers[f"model, told {late['detection_ms']} ms late"] = late["by_gap"]
    rows: list[tuple[str, Mapping[str, Any]]] = []
    for index, length in enumerate(first["by_gap"]["gap_ms"]):
        rows.append((f"{length} ms gaps", {}))
        for name, lists in fillers.items():
            rows.append((f"  {name}", {key: values[index] for key, values in lists.items()}))
    own = [
        f"{row}: {key} {number(scores[row][key], 4)}"
        for row in scores
        for key in first
        if ":" in key
    ]
    notes = [f"{first['gaps']:,} gaps of each length"]
    if first.get("strike") == NEVER_STRIKE:
        notes.append(NEVER_STRIKES)
    return "\n".join([heard_table(rows), *own, f"({'; '.join(notes)})"])


def _dynamics_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
    """A block for each genre and one for all, with a row for each predictor."""
    first = next(iter(scores.values()))
    columns = _DYNAMICS_COLUMNS | {name: (name, ".4f") for name in first if ":" in name}
    rows = [["", *(heading for heading, _ in columns.values())]]
    blocks = {
        genre: {
            name: row["genres"][genre] for name, row in scores.items() if genre in row["genres"]
        }
        for genre in first["genres"]
    }
    for label, block in [*blocks.items(), *([] if _one_genre(first) else [("all", scores)])]:
        rows.append([f"{label} ({next(iter(block.values()))['pieces']})", *[""] * len(columns)])
        for name, row in block.items():
            cells = (
                "-" if row[key] is None else format(row[key], form)
                for key, (_, form) in columns.items()
            )
            rows.append([f"  {name}", *cells])
    notes = [f"means over {first['pieces']} pieces of {first['notes']:,} notes, in velocity units"]
    if "performed" in scores:
        notes.append("performed is what `perform --replace` writes")
    return f"{text_table(rows)}\n({'; '.join(notes)})"


def _one_genre(row: Mapping[str, Any]) -> bool:
    return [each["pieces"] for each in row["genres"].values()] == [row["pieces"]]


def _gap_table(scores: Mapping[str, Mapping[str, Any]]) -> str:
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
    if "frame_loss" in first:
        notes.append(f"its next frame costs {first['frame_loss']:.3f} nats")
    if first["auc_method"] != "exact":
        notes.append(f"its AUC is from a {first['auc_method']}")
    return f"{text_table(rows)}\n({'; '.join(notes)})"
