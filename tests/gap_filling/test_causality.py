"""A model that reads ahead, or forgets between chunks, is refused before it trains."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from data_pipeline import UserError, WorkSet
from nmp_jax.config import load_config
from nmp_jax.evaluate import evaluate
from nmp_jax.models import GapModel, build_model
from nmp_jax.tasks.gap_filling.causality import check_streams
from nmp_jax.train import train
from nmp_jax.training.model_file import TrainedModel


class Convolution(GapModel):
    """With its defaults it is sound, and each other setting is a common slip."""

    padding: str = "CAUSAL"
    reach: int = 3
    gated: bool = False
    centring: float = 0.0
    dtype: str = "float32"

    @nn.compact
    def __call__(self, state, steps, dropout):
        joined = jnp.concatenate([state, steps.swapaxes(0, 1)], 1)
        layer = nn.Conv(self.window * self.keys, self.reach, padding=self.padding, dtype=self.dtype)
        logits = layer(joined - self.centring * joined.mean(1, keepdims=True))
        if self.gated:
            logits *= self.param("gate", nn.initializers.zeros, ())
        logits = logits[:, state.shape[1] :].swapaxes(0, 1) - 3
        return joined[:, len(steps) :], logits.reshape(*steps.shape[:2], self.window, self.keys)


class OffByOne(Convolution):
    def predict_every(self, state, steps, dropout, every):
        state, logits = self(state, steps, dropout)
        return state, logits[::every]


def own(name="Convolution", stride=1, **fields):
    settings = {"model.name": f"{__name__}:{name}", "data.window": 3, "data.keys": 49}
    return load_config(None, settings | {"model": fields, "data.stride": stride})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_model_passes(dtype):
    check_streams(own(dtype=dtype))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (own(padding="SAME", gated=True), "sees the future"),
        (own(padding="SAME", dtype="bfloat16"), "sees the future"),
        (own(centring=0.01), "sees the future"),
        (own(reach=4), "whole and in chunks"),
        (own("OffByOne", stride=2), "predict_every"),
    ],
)
def test_each_slip_is_named(config, cause):
    with pytest.raises(UserError, match=cause):
        check_streams(config)


@pytest.mark.slow
def test_a_model_that_reads_ahead_is_neither_trained_nor_scored(chords, tmp_path):
    config = own(padding="SAME")
    with pytest.raises(UserError, match="sees the future"):
        train(config, chords, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    params = jax.jit(build_model(config).fresh_parameters)(jax.random.key(0))
    TrainedModel(config, params, {"threshold": 0.5}, WorkSet.of([]), "", 1).save(tmp_path / "m.npz")
    with pytest.raises(UserError, match="sees the future"):
        evaluate(tmp_path / "m.npz", chords)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["thesis_feedforward", "thesis_lstm", "echo_small", "echo_live"])
def test_our_own_models_pass(preset):
    small = {"model.units": 8, "data.run_length": 64, "data.stride": 4, "data.window": 4}
    if "echo" in preset:
        small |= {"model.layers": 1, "model.memory": 64}
    check_streams(load_config(preset, small))
