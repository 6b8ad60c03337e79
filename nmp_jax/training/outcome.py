"""When a trial is over, and what is kept of it. A run and a sweep go by the same rules."""

import math
from typing import Any

import jax

from data_pipeline import Corpus, UserError, WorkSet
from nmp_jax.config.schema import MAX_STEPS, Config
from nmp_jax.tasks import Problem, Tree
from nmp_jax.training.model_file import TrainedModel
from nmp_jax.training.step import Progress


def total_steps(config: Config, problem: Problem) -> int:
    steps = min(config.train.epochs * problem.training.batches, config.train.max_steps or math.inf)
    if steps > MAX_STEPS:
        raise UserError(
            f"train.epochs asks for {steps:,} steps; lower it to give under {MAX_STEPS:,}"
        )
    return int(steps)


def is_over(config: Config, problem: Problem, progress: Progress) -> bool:
    stale = progress.stale >= (config.train.patience or math.inf)
    return bool(stale or progress.step >= total_steps(config, problem))


def parameter_count(params: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def trained_model(
    config: Config, corpus: Corpus, problem: Problem, params: Tree, step: int
) -> TrainedModel:
    return TrainedModel(
        config=config,
        params=params,
        calibration=problem.task.calibrate(params, problem.validation),
        works=WorkSet.of(corpus.part("train") + corpus.part("valid")),
        data_fingerprint=corpus.fingerprint,
        step=step,
    )


def final_results(
    model: TrainedModel, corpus: Corpus, problem: Problem, steps: int
) -> dict[str, Any]:
    """The contents of `metrics.json`. This is training's only use of the test part."""
    task = problem.task
    tested = [piece for piece in corpus.part("test") if task.usable(piece)]
    return {
        "test": task.test_scores(model.params, model.calibration, tested),
        "valid": {"model": task.validation_scores(model.params, problem.validation)},
        "run": {
            "planned_steps": total_steps(model.config, problem),
            "steps": steps,
            "steps_per_epoch": problem.training.batches,
            "best_step": model.step,
            "parameters": parameter_count(model.params),
        },
        "test_pieces": [piece.name for piece in tested],
        "examples": task.showcase(model.params, model.calibration, tested),
    }
