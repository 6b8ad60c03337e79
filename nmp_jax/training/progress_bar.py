"""A progress bar on standard error that also suits a batch job's log."""

import sys

from tqdm import tqdm


def progress_bar(total: int, done: int, unit: str) -> tqdm:
    seconds = 0.2 if sys.stderr.isatty() else 30
    return tqdm(
        total=total,
        initial=done,
        unit=unit,
        mininterval=seconds,
        maxinterval=60,
        smoothing=0.05,
        dynamic_ncols=True,
    )
