"""The thesis's LSTM as a careful PyTorch user would train it: the peer of the step and sweep rows.

Its runs are cut beforehand and stay on the device, and it is spared the transposition.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensorboardX import SummaryWriter

from benchmarks.timing import torch_contender, torch_device
from data_pipeline import Piece

WINDOW, KEYS, RUN, BATCH = 10, 64, 100, 64


class Runs:
    def __init__(self, pieces: Sequence[Piece], length: int = RUN) -> None:
        span = length + 2 * WINDOW - 1
        cuts = [
            piece.roll[first : first + span]
            for piece in pieces
            for first in range(0, piece.steps - 2 * WINDOW + 1, length)
        ]
        steps = np.stack([np.pad(cut, ((0, span - len(cut)), (0, 0))) for cut in cuts], 1)
        real = np.arange(length)[:, None] < [len(cut) - 2 * WINDOW + 1 for cut in cuts]
        self.steps, self.real = (
            torch.tensor(x, device=torch_device()).float() for x in (steps, real)
        )

    def __len__(self) -> int:
        return self.real.shape[1]


class Trainer:
    """On a GPU the step and the validation are CUDA graphs, which `restart` leaves valid."""

    def __init__(self, parts: Sequence[Runs], dtype: str) -> None:
        device, self._dtype = torch_device(), getattr(torch, dtype)
        self._training, self._validation = parts
        self._steps = {runs: runs.steps.to(self._dtype) for runs in parts}
        self._lstm = torch.nn.LSTM(WINDOW * KEYS, 128, device=device)
        self._head = torch.nn.Sequential(
            torch.nn.Linear(128, 64), torch.nn.Linear(64, WINDOW * KEYS)
        ).to(device)
        self._all = torch.nn.ModuleList([self._lstm, self._head])
        self._adam = torch.optim.Adam(
            self._all.parameters(), eps=1e-7, fused=True, capturable=device == "cuda"
        )
        self._rows = torch.arange(BATCH, device=device) % len(self._training)
        self._epoch: list[torch.Tensor] = []
        self._valid_loss = torch.zeros((), device=device)
        self._update, self._validate = (
            torch_contender(self._updating),
            torch_contender(self._validating),
        )
        self.wait = self._update.wait

    def step(self) -> None:
        self._epoch = self._epoch or [
            *torch.randperm(len(self._training), device=torch_device()).split(BATCH)
        ]
        rows = self._epoch.pop()
        if rows.is_cuda:  # a graph has one shape, so a short batch keeps some earlier rows
            self._rows[: len(rows)] = rows
        else:
            self._rows = rows
        self._update.start()

    def restart(self) -> None:
        layers: list[Any] = [self._lstm, *self._head]
        for layer in layers:
            layer.reset_parameters()
        for state in self._adam.state.values():
            for tensor in state.values():
                tensor.zero_()

    def validate(self) -> torch.Tensor:
        self._validate.start()
        return self._valid_loss

    def save(self, path: Path) -> None:
        weights = {name: value.cpu().numpy() for name, value in self._all.state_dict().items()}
        np.savez(path, allow_pickle=False, **weights)

    def _loss(self, steps: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
        windows = steps.unfold(0, WINDOW, 1).transpose(2, 3).flatten(2)
        half = self._dtype != torch.float32
        with torch.autocast(torch_device(), self._dtype if half else None, half, False):
            logits = self._head(self._lstm(windows[:-WINDOW])[0])
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, windows[WINDOW:].to(logits.dtype), reduction="none"
        )
        return (losses.mean(2) * real).sum() / real.sum()

    def _updating(self) -> None:
        self._adam.zero_grad()
        self._loss(
            self._steps[self._training][:, self._rows], self._training.real[:, self._rows]
        ).backward()
        self._adam.step()

    @torch.no_grad()
    def _validating(self) -> None:
        self._valid_loss.copy_(self._loss(self._steps[self._validation], self._validation.real))


def run_trials(trainers: Sequence[Trainer], steps: int, validate_steps: int, folder: Path) -> None:
    """One trial for each trainer, side by side on CUDA streams, validated, logged and saved."""
    streams = [torch.cuda.Stream() if torch_device() == "cuda" else None for _ in trainers]
    boards = [SummaryWriter(str(folder / str(index))) for index in range(len(trainers))]
    for trainer in trainers:
        trainer.restart()
    trainers[0].wait(None)
    for step in range(1, steps + 1):
        losses = []
        for trainer, stream in zip(trainers, streams, strict=True):
            with torch.cuda.stream(stream):
                trainer.step()
                if step % validate_steps == 0:
                    losses.append(trainer.validate())
        if losses:
            trainers[0].wait(None)
        for board, loss in zip(boards, losses, strict=False):
            board.add_scalar("valid/loss", float(loss), step)
    for index, (trainer, board) in enumerate(zip(trainers, boards, strict=True)):
        trainer.save(folder / f"{index}.npz")
        board.close()
