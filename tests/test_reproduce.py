import pytest

from data_pipeline import UserError, read_midi
from nmp_jax.config import load_config
from nmp_jax.config.loading import presets
from nmp_jax.config.sweep import load_sweep
from nmp_jax.reproduce import reproduce
from nmp_jax.reproducing import experiments, pictures


def test_every_experiment_has_a_preset_that_loads_in_both_modes(tmp_path):
    assert {name for name in presets() if name.startswith(("thesis_5", "stylenet"))} == {
        *experiments.QUICK
    }
    for corpus in "jsb", "nottingham", "piano_midi", "piano_dataset":
        (tmp_path / corpus).mkdir()
    for name, quick in experiments.QUICK.items():
        for changes in {}, quick | experiments.local_sources(name, tmp_path):
            if experiments.is_sweep(name):
                sweep = load_sweep(name, overrides=changes)
                assert sweep.search.sampler == "grid" and len(sweep.variant_keys) == len(
                    sweep.space
                )
                configs = [sweep.at(point) for point in sweep.probes()]
            else:
                configs = [load_config(name, changes)]
            assert all(
                each.data.source.startswith(str(tmp_path)) == bool(changes) for each in configs
            )


def test_the_c_major_pattern_is_in_c_major_and_outlasts_its_gap(tmp_path):
    (tmp_path / "c.mid").write_bytes(pictures.c_major())
    notes = read_midi(tmp_path / "c.mid")
    assert set(notes.pitch % 12) == {0, 2, 4, 5, 7, 9, 11}
    assert notes.end_beats.max() >= pictures.GAP_BEATS[1] + 5


def test_mistakes_come_before_any_training(tmp_path):
    with pytest.raises(UserError, match="did you mean"):
        reproduce(tmp_path / "w", only=["thesis_5.2"])
    with pytest.raises(UserError, match="has no folder piano_midi"):
        reproduce(tmp_path / "w", corpora=tmp_path)
    assert not (tmp_path / "w").exists()
