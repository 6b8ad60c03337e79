"""Measured rows as JSON and as a Markdown table."""

import json
from collections.abc import Mapping

from benchmarks.timing import OUR_XLA_SCAN, Row


def as_json(rows: Mapping[str, Row]) -> str:
    records = [
        {
            "name": name,
            "device": row.device,
            "ours_ms": row.ours_ms,
            "peer": row.fastest_peer,
            "peer_ms": min(row.peers_ms.values(), default=None),
        }
        for name, row in rows.items()
    ]
    return json.dumps(records, indent=2)


def as_table(rows: Mapping[str, Row]) -> str:
    """Every contender of every row, with a warning for each that the XLA scan did faster."""
    lines = [["name", "work", "ours (ms)", "speed-up", "the others (ms)"]]
    warnings = []
    for name, row in rows.items():
        others = sorted(row.peers_ms.items(), key=lambda peer: peer[1])
        if row.xla_scan_ms is not None:
            others.append((OUR_XLA_SCAN, row.xla_scan_ms))
            if row.xla_scan_ms < row.ours_ms:
                warnings.append(f"SLOWER: in {name}, the kernel loses to {OUR_XLA_SCAN}.")
        listed = "; ".join(f"{who} {_figure(ms)}" for who, ms in others)
        speedup = f"{row.speedup:.2f}×" if row.speedup else ""
        lines.append([name, row.work, _figure(row.ours_ms), speedup, listed])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    table = [f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines]
    devices = ", ".join(dict.fromkeys(row.device for row in rows.values()))
    return "\n".join(
        [*table, "", f"On {devices}. The speed-up is over the fastest peer.", *warnings]
    )


def _figure(ms: float) -> str:
    return f"{ms:.0f}" if ms >= 99.95 else f"{ms:#.3g}"
