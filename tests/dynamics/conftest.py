import contextlib

import jax
import pytest

from nmp_jax.train import train
from tests.data_pipeline.building import write_files
from tests.dynamics.playing import TINY, piano, played


@contextlib.contextmanager
def unoptimised():
    """These models are tiny, so compiling them well takes longer than it saves."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def quick_compilation():
    with unoptimised():
        yield


@pytest.fixture(scope="session")
def two_genres(tmp_path_factory):
    """Laid out as split/genre. One genre has more pieces than the other."""
    counts = {"train/up": 5, "train/down": 3} | dict.fromkeys(
        ["valid/up", "valid/down", "test/up", "test/down"], 1
    )
    names = [f"{folder}/{n}.mid" for folder, count in counts.items() for n in range(count)]
    files = {
        name: piano(played(seed, name.split("/")[1], count=100 + 7 * seed))
        for seed, name in enumerate(names)
    }
    return write_files(tmp_path_factory.mktemp("two_genres"), files)


@pytest.fixture(scope="session")
def touch_run(two_genres, tmp_path_factory):
    """A work folder, and its results."""
    folder = tmp_path_factory.mktemp("touch_run")
    quick = {"train.max_steps": 200, "train.schedule_steps": 200, "train.warmup_steps": 0}
    settings = TINY["touch"] | quick | {"train.learning_rate": 2e-2, "train.validate_steps": 200}
    with unoptimised():
        return folder, train("touch", two_genres, folder, settings)
