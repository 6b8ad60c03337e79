"""A work folder belongs to one run: one config, one corpus and one version of the user's code."""

import contextlib
import importlib.metadata
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from data_pipeline import UserError
from data_pipeline.files import atomic_write
from nmp_jax.config.loading import flatten, to_yaml, validate
from nmp_jax.config.own_code import code_fingerprints
from nmp_jax.config.schema import Config
from nmp_jax.training.model_file import FILE_NAME

FORMAT = 1
PACKAGES = ("nmp_jax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
ELSEWHERE = "choose another --workdir for a new run"


class WorkFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "run.json"
        self.config = path / "config.yaml"
        self.model = path / FILE_NAME
        self.metrics = path / "metrics.json"
        self.checkpoints = path / "checkpoints"
        self.tensorboard = path / "tensorboard"

    def check_config(self, config: Config) -> None:
        """Refuses a folder that holds another run, before any data is read."""
        if self.path.is_file():
            raise UserError(f"{self.path} is a file; give a folder as --workdir")
        if not self.record.exists():
            for taken in (self.config, self.model, self.metrics, self.checkpoints):
                if taken.exists():
                    raise UserError(f"{taken} exists and is not from a run of ours; {ELSEWHERE}")
            return
        before, now = flatten(validate(flatten(self._recorded()["config"]))), flatten(config)
        for key in before | now:
            old, new = before.get(key), now.get(key)
            raised = key == "train.epochs" and now[key] > before[key]
            if old != new and not raised and key != "data.source":  # data goes by its fingerprint
                raise UserError(
                    f"{self.path} holds a run with {key}={json.dumps(old)}, not {json.dumps(new)}, "
                    f"and only a higher train.epochs continues a run; {ELSEWHERE}"
                )

    @contextlib.contextmanager
    def claim(self, config: Config, data_fingerprint: str) -> Iterator[None]:
        """Locks the folder and records the run, or refuses if either belongs to another."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise UserError(
                f"a run is going on in {self.path}; wait for it, or {ELSEWHERE}"
            ) from None
        with held:
            self.check_config(config)
            self._write_record(config, data_fingerprint)
            yield

    def finished(self, config: Config) -> dict[str, Any] | None:
        """The results, if the run has already come as far as `config` asks."""
        if not (self.metrics.exists() and self.model.exists()):
            return None
        results = read_json(self.metrics)
        return results if results["run"]["epochs"] == config.train.epochs else None

    def _write_record(self, config: Config, data_fingerprint: str) -> None:
        code = code_fingerprints(config)
        record: dict[str, Any] = {
            "format": FORMAT,
            "data": data_fingerprint,
            "code": code,
            "versions": [],
        }
        if self.record.exists():
            record = self._recorded()
        if record["data"] != data_fingerprint:
            raise UserError(
                f"the files or the split of {config.data.source} are not those that the run in "
                f"{self.path} began with; restore them, or {ELSEWHERE}"
            )
        if changed := dict(record["code"].items() ^ code.items()):
            raise UserError(
                f"your module {min(changed)} has changed since the run in {self.path} began; "
                f"restore it, or {ELSEWHERE}"
            )
        if (versions := _versions()) not in record["versions"]:
            record["versions"].append(versions)
        write_json(self.record, record | {"config": config.model_dump(mode="json")})
        with atomic_write(self.config) as file:
            file.write(to_yaml(config))

    def _recorded(self) -> dict[str, Any]:
        record = read_json(self.record)
        if not {"format", "config", "data", "code", "versions"} <= set(record):
            raise UserError(f"{self.record} is not from a run of ours; {ELSEWHERE}")
        if record["format"] > FORMAT:
            raise UserError(f"{self.path} was written by a newer nmp_jax; upgrade to open it")
        return record


def read_json(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); restore it, or {ELSEWHERE}") from None


def write_json(path: Path, tree: dict[str, Any]) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(tree, indent=1, allow_nan=False).encode())


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # run from a checkout
            versions[package] = importlib.metadata.version(package)
    return versions
