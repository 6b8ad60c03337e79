"""The manual's examples run, and its tables of keys are whole."""

import re

from nmp_jax.config import Config
from nmp_jax.config.loading import flatten
from nmp_jax.config.sweep import SearchConfig, load_sweep
from nmp_jax.train import train
from tests.support import ROOT


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_every_key_is_documented():
    assert [key for key in flatten(Config()) if f"`{key}`" not in page("configuration")] == []
    assert [key for key in SearchConfig.model_fields if key not in page("sweeps")] == []


def test_the_example_sweep_loads(tmp_path):
    (tmp_path / "sweep.yaml").write_text(*blocks("sweeps", "yaml"))
    assert load_sweep(tmp_path / "sweep.yaml").variant_keys == ["model.cell"]


def test_a_users_model_and_metric_train_and_can_be_called(chords, tmp_path, monkeypatch):
    model, metric, use = blocks("extending", "python")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_models.py").write_text(model + metric)
    (tmp_path / "mine.yaml").write_text(*blocks("extending", "yaml"))
    scores = train("mine.yaml", chords, "runs/mine-chorales")["test"]
    assert scores["model"]["my_models:brier"] < scores["random"]["my_models:brier"]
    exec(use, variables := {})
    assert variables["notes"].shape == (10, 64)
