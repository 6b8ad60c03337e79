"""TensorBoard event files, written without a thread, so that a sweep can hold hundreds open."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import UInt8
from tensorboardX import summary
from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from nmp_jax.training.step import Progress

FLUSH_SECONDS = 10


class Board:
    """One TensorBoard run. Use it with `contextlib.closing`."""

    def __init__(self, folder: Path, resumed_at: int = 0) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = EventsWriter(str(folder / "events"), f".{time.time_ns()}")
        self._flushed = time.monotonic()
        # This makes TensorBoard drop what a killed run logged after its last checkpoint.
        self._write(step=resumed_at + 1, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, values: Mapping[str, Any], prefix: str = "") -> None:
        """Logs the floats among `values`."""
        for name, value in values.items():
            if isinstance(value, float | np.floating):
                self._write(step=step, summary=summary.scalar(prefix + name, float(value)))

    def losses(self, progress: Progress) -> None:
        losses = {"train/loss": progress.train_loss, "valid/loss": progress.valid_loss}
        self.scalars(int(progress.step), losses)

    def pictures(
        self, step: int, pictures: Mapping[str, UInt8[np.ndarray, "H W 3"]], prefix: str
    ) -> None:
        for name, pixels in pictures.items():
            self._write(step=step, summary=summary.image(prefix + name, pixels, dataformats="HWC"))

    def hyperparameters(self, values: Mapping[str, Any]) -> None:
        """Lists this run in the HParams tab, which finds the metrics by itself."""
        shown = {key: "null" if value is None else value for key, value in values.items()}
        self._write(summary=summary.hparams(shown, {})[1])

    def flush(self) -> None:
        self._writer.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._writer.close()

    def _write(self, **fields: Any) -> None:
        self._writer.write_event(Event(wall_time=time.time(), **fields))
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()
