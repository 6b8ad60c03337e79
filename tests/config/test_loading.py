import subprocess
import sys

import pytest

from data_pipeline import UserError
from nmp_jax.config import load_config, presets
from nmp_jax.config.loading import flatten, to_yaml
from nmp_jax.config.own_code import code_fingerprints
from nmp_jax.config.sweep import load_sweep
from tests.support import ROOT, command

CLEAN = "model:\n  cell: gru\ntrain:\n  learning_rate: 0.002\n  epochs: 7\n"


@pytest.mark.parametrize("name", presets())
def test_every_preset_loads_and_survives_being_saved(name, tmp_path):
    def load(source):
        is_sweep = "sweep:" in presets()[name].read_text()
        return load_sweep(source).settings() if is_sweep else flatten(load_config(source))

    (tmp_path / "saved.yaml").write_bytes(to_yaml(load(name)))
    assert load(tmp_path / "saved.yaml") == load(name)


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("0.002", "2e-3").encode(),
        CLEAN.replace("7", '"7"').encode(),
        CLEAN.replace("7", "007").encode(),
        f"---\n# é\n{CLEAN}data:\n...\n".encode(),
        b"model.cell: gru\ntrain.learning_rate: 0.002\ntrain.epochs: 7",
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "config.yaml").write_bytes(saved)
    config = load_config(tmp_path / "config.yaml")
    assert (config.model.cell, config.train.learning_rate, config.train.epochs) == ("gru", 0.002, 7)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epoch=3", 'did you mean "train.epochs"'),
        ("learning_rate=0.1", 'did you mean "train.learning_rate"'),
        ("train.transpose=0", 'did you mean "data.transpose"'),
        ("model.cell=lsmt", 'model.cell is "lsmt"; did you mean "lstm"'),
        ("model.name=recurent", 'did you mean "recurrent"'),
        ("scan.precision=float", 'did you mean "float32"'),
        ("data.keys=61", "88, 64, 49"),
        ("train.epochs=0", "train.epochs is 0; it should be greater"),
        ("train.epochs=2.5", "train.epochs is 2.5"),
        ("train.epochs=true", "should be a number"),
        ("train.learning_rate=.nan", "finite"),
        ("train.learning_rate=0,001", "valid number"),
        ("train.schedule=cosine", "set train.schedule_steps"),
        ("train.epochs", "needs a key and a value"),
        ("sweep.trials=3", "python -m nmp_jax.sweep"),
    ],
)
def test_a_mistake_is_named_with_its_mend(override, message):
    with pytest.raises(UserError, match=message):
        load_config("thesis_lstm", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"train:\n\tepochs: 1", "line 2.*spaces"),
        (b"train:\n  epochs: 1\n  epochs: 2", "duplicate"),
        (b"train:\n  epochs: 1\ntrain.epochs: 2", "set twice"),
        (b"# caf\xe9\n" + CLEAN.encode(), "save it as UTF-8"),
        ("train:\xa0\n  epochs: 1".encode(), "non-breaking spaces"),
        (b"", "holds no settings"),
        (b"extends: config.yaml", "extends itself"),
        (b"extends: thesis_lsmt", 'did you mean "thesis_lstm"'),
        (b"train: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_broken_file_is_refused(text, message, tmp_path):
    (tmp_path / "config.yaml").write_bytes(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "config.yaml")


def test_overrides_beat_a_file_which_beats_what_it_extends(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: thesis_gru\ntrain: {epochs: 2, seed: 5}")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ntrain: {epochs: 3, batch_size: 9}")
    config = load_config(tmp_path / "mine.yaml", ["train.batch_size=4"])
    assert config.model.cell == "gru"
    assert (config.train.seed, config.train.epochs, config.train.batch_size) == (5, 3, 4)


def test_a_fingerprint_follows_imports_and_ignores_comments(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_model.py").write_text("import numpy\nfrom my_sizes import WIDTH\n")
    (tmp_path / "my_sizes.py").write_text("WIDTH = 3\n")
    config = load_config(None, ["model.name=my_model:Model"])
    first = code_fingerprints(config)
    assert list(first) == ["my_model", "my_sizes"]
    (tmp_path / "my_sizes.py").write_text("WIDTH  =  3  # wide enough\n")
    assert code_fingerprints(config) == first
    (tmp_path / "my_sizes.py").write_text("WIDTH = 4\n")
    assert code_fingerprints(config)["my_sizes"] != first["my_sizes"]


@pytest.mark.parametrize("module", ["nmp_jax.train", "nmp_jax.evaluate", "nmp_jax.sweep"])
def test_a_command_helps_and_refuses_in_one_line(module):
    assert f"Example:\n  python -m {module}" in command(module, "--help").stdout
    refused = command(module, "--date=x")
    assert refused.returncode == 1
    assert refused.stderr == 'error: unknown flag --date; did you mean "--data"?\n'


def test_a_misplaced_database_address_is_not_quoted():
    refused = command("nmp_jax.sweep", "--config=x", "STORAGE=postgresql://me:hunter2@db/x")
    assert refused.stderr == 'error: unexpected argument "STORAGE=postgresql://…"; see --help\n'


def test_the_commands_load_no_jax_before_they_need_it():
    code = "import sys, nmp_jax.train, nmp_jax.evaluate, nmp_jax.sweep; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True) == "False\n"
