"""One run, from its work folder's last checkpoint to its test scores."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from data_pipeline import Corpus, UserError, WorkSet
from nmp_jax.config.schema import MAX_STEPS, Config
from nmp_jax.tasks import Problem, Scores, Tree
from nmp_jax.training.checkpoints import Checkpoints, open_checkpoints
from nmp_jax.training.devices import Layout
from nmp_jax.training.model_file import TrainedModel
from nmp_jax.training.pacing import Allowance, Cadence, deferring_signals
from nmp_jax.training.population import Population, new_trials, pick
from nmp_jax.training.progress_bar import progress_bar
from nmp_jax.training.step import Progress, Trial
from nmp_jax.training.tensorboard import Board
from nmp_jax.training.work_folder import WorkFolder, write_json

DISPATCH_SECONDS = 1.0  # between looks at the clock, the loss and the signals
REPORT_SHARE = 0.05  # of the time goes to validation scores and pictures

Draw = Callable[[Scores, Tree], Mapping[str, np.ndarray]]
logger = logging.getLogger(__name__)


class DivergedError(UserError):
    """The loss or a weight is no longer finite."""


def run(config: Config, corpus: Corpus, folder: WorkFolder, draw: Draw) -> dict[str, Any]:
    """Trains what is left, and returns what it writes to `metrics.json`.

    `draw` turns validation scores and the task's example into pictures for TensorBoard.
    """
    problem = Problem.of(config, corpus)
    last_step = total_steps(config, problem)
    trials = new_trials(problem.task, [config])  # a model that cannot be built claims no folder
    with folder.claim(config, corpus.fingerprint):
        if results := folder.finished(config):
            logger.info("%s is already trained; raise train.epochs to go on", folder.path)
            return results
        with open_checkpoints(folder.checkpoints) as checkpoints:
            if checkpoints.latest is not None:
                trials = checkpoints.restore(trials)
                logger.info("resuming from step %d", checkpoints.latest)
            with contextlib.closing(Board(folder.tensorboard, checkpoints.latest or 0)) as board:
                training = _Run(config, corpus, problem, folder, checkpoints, board, draw)
                return training.finish(training.fit(trials, last_step))


def total_steps(config: Config, problem: Problem) -> int:
    steps = min(config.train.epochs * problem.training.batches, config.train.max_steps or math.inf)
    if steps > MAX_STEPS:
        raise UserError(
            f"train.epochs asks for {steps:,} steps, over the limit of {MAX_STEPS:,}; lower it"
        )
    return int(steps)


def is_stale(config: Config, progress: Progress) -> bool:
    return config.train.patience is not None and progress.stale >= config.train.patience


def best_model(config: Config, corpus: Corpus, problem: Problem, trial: Trial) -> TrainedModel:
    return TrainedModel(
        config=config,
        params=trial.best_params,
        calibration=problem.task.calibrate(trial.best_params, problem.validation),
        works=WorkSet.of(corpus.part("train") + corpus.part("valid")),
        data_fingerprint=corpus.fingerprint,
        step=int(trial.progress.best_step),
    )


def final_results(
    model: TrainedModel, corpus: Corpus, problem: Problem, progress: Progress
) -> dict[str, Any]:
    """The contents of `metrics.json`. This is the only use of the test part."""
    task = problem.task
    tested = [piece for piece in corpus.part("test") if task.usable(piece)]
    return {
        "test": task.test_scores(model.params, model.calibration, tested),
        "valid": {"model": task.validation_scores(model.params, problem.validation)},
        "run": {
            "epochs": model.config.train.epochs,
            "steps": int(progress.step),
            "best_step": model.step,
            "stopped_early": bool(progress.step < total_steps(model.config, problem)),
            "parameters": _size(model.params),
        },
        "test_pieces": [piece.name for piece in tested],
    }


@dataclasses.dataclass
class _Run:
    config: Config
    corpus: Corpus
    problem: Problem
    folder: WorkFolder
    checkpoints: Checkpoints
    board: Board
    draw: Draw
    model: TrainedModel | None = None

    def fit(self, trials: Trial, last_step: int) -> Trial:
        train, training = self.config.train, self.problem.training
        population = Population(self.problem, Layout.for_one_trial(training), trials)
        progress = pick(trials.progress, 0)
        self._introduce(population.layout, trials, last_step)
        validation = Cadence.of_validation(train, training.batches)
        saving = Cadence(train.checkpoint_steps, train.checkpoint_minutes)
        reports, stride = Allowance(REPORT_SHARE), 1

        with (
            deferring_signals() as stop,
            progress_bar(last_step, int(progress.step), "step") as bar,
        ):
            while (step := int(progress.step)) < last_step and not is_stale(self.config, progress):
                steps = min(
                    stride, last_step - step, validation.steps_left(step), saving.steps_left(step)
                )
                good, before, start = population.state, progress, time.perf_counter()
                population.advance(steps)
                progress, step = pick(population.progress(), 0), step + steps
                seconds = time.perf_counter() - start
                stride = max(1, int(steps * DISPATCH_SECONDS / seconds))
                speed = float(progress.recent.terms - before.recent.terms) / seconds

                validating = validation.due(step) or step == last_step
                if validating:
                    population.validate()
                    progress = pick(population.progress(), 0)
                    validation.done()
                if not progress.finite:
                    self._give_up(population.layout.gather(good), step)
                if validating:
                    self._log(progress, steps / seconds, speed)
                    bar.set_postfix_str(f"valid loss {progress.valid_loss:.4f}", refresh=False)
                if validating and reports.available():
                    with reports.spending():
                        self._report(step, pick(population.trials().params, 0))
                bar.update(steps)
                if saving.due(step) or stop.signal:
                    self._save(population.trials())
                    saving.done()
                if stop.signal:
                    logger.info("\nsaved step %d; the same command goes on from there", step)
                    stop.leave()
        if progress.step < last_step:
            logger.info("stopped early: no better in %d validations", progress.stale)
        self._save(trials := population.trials())
        return pick(trials, 0)

    def finish(self, trial: Trial) -> dict[str, Any]:
        assert self.model is not None, "the last step is always validated"
        results = final_results(self.model, self.corpus, self.problem, trial.progress)
        step, example = int(trial.progress.step), self._example(trial.best_params)
        self.board.scalars(step, results["test"]["model"], "test/")
        self.board.scalars(step, results["valid"]["model"], "best/")
        pictures = self.draw(results["valid"]["model"], example)
        self.board.pictures(step, {f"best/{name}": pixels for name, pixels in pictures.items()})
        self.board.flush()
        write_json(self.folder.metrics, results)
        return results

    def _introduce(self, layout: Layout, trials: Trial, last_step: int) -> None:
        logger.info(
            "training %s parameters for %s steps (%d an epoch) on %d × %s",
            f"{_size(trials.params):,}",
            f"{last_step:,}",
            self.problem.training.batches,
            len(layout.devices),
            layout.devices[0].device_kind,
        )

    def _log(self, progress: Progress, steps_per_second: float, speed: float) -> None:
        values = {
            "train/loss": progress.train_loss,
            "valid/loss": progress.valid_loss,
            "speed/steps_per_second": steps_per_second,
            f"speed/{self.problem.task.unit}_per_second": speed,
        }
        self.board.scalars(int(progress.step), values)

    def _report(self, step: int, params: Tree) -> None:
        scores = self.problem.task.validation_scores(params, self.problem.validation)
        self.board.scalars(step, scores | {"loss": None}, "valid/")  # the loss is logged already
        pictures = self.draw(scores, self._example(params))
        self.board.pictures(step, {f"valid/{name}": pixels for name, pixels in pictures.items()})

    def _example(self, params: Tree) -> Tree:
        return self.problem.task.example(params, self.problem.validation)

    def _save(self, trials: Trial) -> None:
        trial = pick(trials, 0)
        self.board.flush()
        self.checkpoints.save(int(trial.progress.step), trials)
        if trial.progress.best_step > (self.model.step if self.model else 0):
            self.model = best_model(self.config, self.corpus, self.problem, trial)
            self.model.save(self.folder.model)

    def _give_up(self, last_good: Trial, step: int) -> None:
        self._save(last_good)
        raise DivergedError(
            f"the loss is no longer finite by step {step}; the checkpoint of step "
            f"{self.checkpoints.latest} is kept in {self.folder.path}. "
            "Try a lower train.learning_rate, in another --workdir"
        )


def _size(params: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))
