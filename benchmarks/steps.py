"""Whole training steps of the real trainer: drawing the batch, loss, gradients and Adam."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

from benchmarks import torch_trainer
from benchmarks.timing import OUR_XLA_SCAN, OURS, Contender, Row, compare
from data_pipeline import Corpus, RollSettings, write_roll
from nmp_jax import runtime
from nmp_jax.config import Config, load_config
from nmp_jax.config.data import load_data
from nmp_jax.scan import LSTM, choose
from nmp_jax.tasks import Problem
from nmp_jax.training.devices import Layout
from nmp_jax.training.population import Population


def trainer_contender(config: Config, corpus: Corpus, steps: int, trials: int = 1) -> Contender:
    """`steps` updates of each trial, laid out as `train` or `sweep` would."""
    problem = Problem.of(config, corpus)
    layout = Layout.for_one_trial(problem.training) if trials == 1 else Layout.for_trials(trials)
    population = Population(problem, layout, trials)
    population.load(population.blank())
    for slot in range(trials):
        population.start(slot, load_config(config, {"train.seed": slot}))
    chosen = None if trials == 1 else [True] * trials
    return Contender(
        lambda: population.advance(steps, chosen), lambda _: jax.block_until_ready(population.state)
    )


def thesis_step(trials: int, trials_on_cpu: int) -> Row:
    runtime.configure()
    on_cpu = jax.default_backend() == "cpu"
    trials, steps = (trials_on_cpu, 4) if on_cpu else (trials, 64)
    config, corpus = _full_runs()
    contenders = {OURS: trainer_contender(config, corpus, steps, trials)}
    if choose(LSTM, 128).name == "kernel":
        on_xla = load_config(config, {"scan.implementation": "xla"})
        contenders[OUR_XLA_SCAN] = trainer_contender(on_xla, corpus, steps, trials)
    runs = [torch_trainer.Runs(corpus.part(split)) for split in ("train", "valid")]
    peers = (
        {"cuDNN float32": False, "cuDNN float16": True}
        if jax.default_backend() == "gpu"
        else {"PyTorch": False}
    )
    for name, half in peers.items():
        peer = torch_trainer.Trainer(runs, half)
        contenders[name] = Contender(
            functools.partial(_repeat, peer.step, steps * trials), peer.wait
        )
    each = f", {trials} trials, each on its own batch" if trials > 1 else ""
    return for_one_step(compare(f"thesis LSTM, whole step, T=100, B=64{each}", contenders), steps)


def for_one_step(row: Row, steps: int) -> Row:
    return dataclasses.replace(
        row,
        ours_ms=row.ours_ms / steps,
        peers_ms={name: ms / steps for name, ms in row.peers_ms.items()},
        xla_scan_ms=row.xla_scan_ms and row.xla_scan_ms / steps,
    )


def _repeat(step: Callable[[], None], times: int) -> None:
    for _ in range(times):
        step()


def _full_runs() -> tuple[Config, Corpus]:
    """Random music that fills every batch, so that neither side gains by skipping padding."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        config = load_config("thesis_lstm", {"data.source": folder})
        for split, runs in (("train", 256), ("valid", 1), ("test", 1)):
            roll = random.random((100 * runs + 19, 64)) < 0.06
            roll[-1, 0] = True
            Path(folder, split).mkdir()
            write_roll(Path(folder, split, "piece.mid"), roll, RollSettings(config.data.keys))
        return config, load_data(config)


ROWS = {
    "thesis_step": functools.partial(thesis_step, 1, 1),
    "thesis_sweep_step": functools.partial(thesis_step, 64, 2),
}
