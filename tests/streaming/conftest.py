import jax
import numpy as np
import pytest

from data_pipeline import WorkSet
from nmp_jax.config import load_config
from nmp_jax.models import build_model
from nmp_jax.training.model_file import TrainedModel, load_model


@pytest.fixture(scope="session")
def live():
    return load_model("echo_live")


@pytest.fixture(scope="session")
def reckless(live):
    """It strikes far more than any model should, which tries the guards harder."""
    eager = {"calibration": live.calibration | {"strike": 0.02, "release": 0.1}}
    return TrainedModel(**vars(live) | eager)


@pytest.fixture(scope="session")
def thesis_lstm():
    """Untrained, with a threshold at which it plays a few keys."""
    config = load_config("thesis_lstm", {"model.units": 8, "model.bottleneck": 8})
    params = jax.jit(build_model(config).fresh_parameters)(jax.random.key(0))
    params = jax.tree.map(np.asarray, params)
    return TrainedModel(config, params, {"threshold": 0.51}, WorkSet.of([]), "", 1)
