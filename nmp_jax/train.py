"""Trains a model and scores it on the test part. Run the same command again to resume.

Example:
  python -m nmp_jax.train --config=thesis_lstm --data=my_midi --set train.epochs=50
"""

import os
import shlex
from pathlib import Path
from typing import Any

from absl import flags

from data_pipeline.command import run_command
from nmp_jax import runtime
from nmp_jax.config import Config
from nmp_jax.config.command_line import default_workdir, define_run_flags, resolve
from nmp_jax.config.data import load_data
from nmp_jax.config.loading import Overrides
from nmp_jax.reporting.tables import score_table
from nmp_jax.training.work_folder import WorkFolder


def train(
    config: str | os.PathLike[str] | Config,
    data: str | os.PathLike[str] | None = None,
    workdir: str | os.PathLike[str] | None = None,
    overrides: Overrides = (),
) -> dict[str, Any]:
    """Trains or resumes a run, and returns the contents of its `metrics.json`.

    Args:
        config: A preset's name, a YAML path or a `Config`.
        data: A corpus's name, a folder or a manifest; by default the config's `data.source`.
        workdir: By default `runs/CONFIG-DATA`.
        overrides: `"train.epochs=10"` strings, or a mapping such as `{"train.epochs": 10}`.
    """
    resolved = resolve(config, data, overrides)
    folder = WorkFolder(Path(workdir or default_workdir(config, resolved)).expanduser())
    folder.check_config(resolved)
    corpus = load_data(resolved)

    runtime.configure()  # JAX takes seconds to load, so mistakes are reported first
    from nmp_jax.reporting.plots import training_pictures
    from nmp_jax.training.run import run

    return run(resolved, corpus, folder, training_pictures)


def _main(given: flags.FlagValues) -> None:
    config = resolve(given.config, given.data, given.set)
    workdir = given.workdir or default_workdir(given.config, config)
    results = train(config, workdir=workdir)
    print(score_table(results["test"]))
    print(f"\nResults are in {workdir}. For curves and pictures:")
    print(f"  {shlex.join([runtime.program('tensorboard'), '--logdir', str(workdir)])}")


if __name__ == "__main__":
    run_command(_main, define_run_flags(), __doc__)
