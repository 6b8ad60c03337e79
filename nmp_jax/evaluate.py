"""Scores a model beside the baselines, on the same pieces and windows.

It takes the test part of a given split. Otherwise it takes every file but the works that the model
was trained or validated on.

Example:
  python -m nmp_jax.evaluate --model=runs/quickstart-chorales --data=my_midi
"""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

from data_pipeline import Corpus, DataError, Piece, UserError
from data_pipeline.command import run_command
from data_pipeline.errors import nearest
from nmp_jax import runtime
from nmp_jax.config import Config, load_config
from nmp_jax.config.command_line import DATA_HELP
from nmp_jax.config.data import load_data
from nmp_jax.config.loading import Overrides, Settings, flatten, parse_overrides
from nmp_jax.reporting.tables import score_table
from nmp_jax.training.model_file import TrainedModel, load_model

BASELINES = ("hold", "random", "semirandom")
FIXED_BY_TRAINING = ("model.", "data.keys", "data.window")

logger = logging.getLogger("nmp_jax.evaluate")


def evaluate(
    model: str | os.PathLike[str],
    data: str | os.PathLike[str],
    genre: str | None = None,
    overrides: Overrides = (),
) -> dict[str, dict[str, Any]]:
    """Returns the scores of `"model"` and of each baseline.

    Args:
        model: A work folder, a model file or a baseline's name.
        data: A corpus's name, a folder or a manifest.
        genre: Scores only the pieces of this genre.
        overrides: Config changes, such as `"data.downsample=1"`.
    """
    changes = parse_overrides(overrides)
    trained = None if model in BASELINES else _open(model)
    config = _config(trained, changes | {"data.source": str(data)})
    corpus = load_data(config)
    if trained:
        _check_beat(trained, corpus, changes)
    pieces = _select(corpus, genre, trained)

    runtime.configure()  # JAX takes seconds to load, so mistakes are reported first
    from nmp_jax.tasks import make_task

    task = make_task(config)
    scored = [piece for piece in pieces if task.usable(piece)]
    if not scored:
        raise DataError(
            f"the {len(pieces)} pieces of {data} are all too short to give any {task.unit}"
        )
    if len(scored) < len(pieces):
        logger.info("%d pieces are too short to score", len(pieces) - len(scored))
    logger.info("scoring %d pieces: %s", len(scored), ", ".join(piece.name for piece in scored))
    if trained:
        task.check_fits(trained.params)
        return task.test_scores(trained.params, trained.calibration, scored)
    baselines = task.baseline_scores(scored)
    return {"model": baselines[str(model)]} | baselines


def _open(model: str | os.PathLike[str]) -> TrainedModel:
    if not Path(model).expanduser().exists():
        hint = nearest(str(model), BASELINES)
        raise UserError(f'"{model}" is not a work folder, a model file or a baseline; {hint}')
    return load_model(model)


def _config(trained: TrainedModel | None, changes: Settings) -> Config:
    config = load_config(trained.config if trained else None, changes)
    if trained:
        before, now = flatten(trained.config), flatten(config)
        for key in changes:
            if key.startswith(FIXED_BY_TRAINING) and before.get(key) != now[key]:
                raise UserError(
                    f"the model was trained with {key}={before.get(key)}; leave that key out"
                )
    return config


def _check_beat(trained: TrainedModel, corpus: Corpus, changes: Settings) -> None:
    """An overridden beat describes the training files, and would silently garble others."""
    ticks = trained.config.data.ticks_per_beat
    if (
        ticks
        and "data.ticks_per_beat" not in changes
        and corpus.fingerprint != trained.data_fingerprint
    ):
        raise UserError(
            f"the model's own data was read at {ticks} ticks a beat; add --set "
            f"data.ticks_per_beat={ticks} to do so here, or =null to trust these headers"
        )


def _select(corpus: Corpus, genre: str | None, trained: TrainedModel | None) -> Sequence[Piece]:
    pieces: Sequence[Piece] = corpus.part("test") if corpus.split_given else corpus.pieces
    if genre is not None:
        genres = sorted({piece.genre for piece in pieces} - {""})
        if genre not in genres:
            hint = nearest(genre, genres) if genres else "the data names no genres"
            raise DataError(f'no piece to score has the genre "{genre}"; {hint}')
        pieces = [piece for piece in pieces if piece.genre == genre]
    if trained is None:
        return pieces
    seen = trained.works.contains(pieces)
    fate = "they stay in, since the split is given" if corpus.split_given else "they are left out"
    said = (
        f"{seen.sum()} of {len(pieces)} pieces are works that the model was trained or validated on"
    )
    if seen.all() and not corpus.split_given:
        raise DataError(f"{said}; give other music, or a manifest whose split puts these in test")
    logger.info("%s", f"{said}; {fate}" if seen.any() else said)
    return [
        piece for piece, known in zip(pieces, seen, strict=True) if corpus.split_given or not known
    ]


def _main(given: flags.FlagValues) -> None:
    scores = evaluate(given.model, given.data, given.genre, given.set)
    if given.json:
        print(json.dumps(scores, allow_nan=False))
        return
    if given.model in BASELINES:
        del scores["model"]
    print(score_table(scores))


def _flags() -> flags.FlagValues:
    own = flags.FlagValues()
    model_help = f"A work folder, a model file, or a baseline: {', '.join(BASELINES)}."
    flags.DEFINE_string("model", None, model_help, flag_values=own)
    flags.DEFINE_string("data", None, DATA_HELP, flag_values=own)
    flags.DEFINE_string("genre", None, "Scores only the pieces of this genre.", flag_values=own)
    flags.DEFINE_multi_string(
        "set", [], "Changes one key, as in data.downsample=1. Repeat it for more.", flag_values=own
    )
    flags.DEFINE_bool("json", False, "Prints every score as JSON.", flag_values=own)
    flags.register_validator("model", bool, "give a work folder, a model file or a baseline", own)
    flags.register_validator("data", bool, "give a corpus, a folder or a manifest", own)
    return own


if __name__ == "__main__":
    run_command(_main, _flags(), __doc__)
