import math
from fractions import Fraction

import miditoolkit
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipeline import (
    KEYBOARDS,
    MidiError,
    RollSettings,
    UserError,
    downsample,
    load_corpus,
    read_midi,
    to_roll,
    upsample,
    write_roll,
)
from tests.data_pipeline.building import notes_of, quick, spans

roll_settings = st.builds(
    RollSettings,
    keys=st.sampled_from(list(KEYBOARDS)),
    steps_per_beat=st.sampled_from([1, 4, 7, 24]),
    downsample=st.sampled_from([1, 5, 12]),
    ticks_per_beat=st.sampled_from([None, 120]),
)
notes = st.tuples(
    st.sampled_from([20, 21, 33, 36, 60, 61, 84, 96, 108, 109]),
    st.integers(0, 700),
    st.integers(0, 300),
).map(lambda note: (note[0], note[1], note[1] + note[2]))


def rasterise_naively(notes, division, settings):
    per_tick = Fraction(settings.steps_per_beat, settings.ticks_per_beat or division)
    cells = set()
    for pitch, *ticks in notes:
        start, end = (math.floor(tick * per_tick + Fraction(1, 2)) for tick in ticks)
        cells |= {(step, pitch) for step in range(start, max(end, start + 1))}
    beats = max(step for step, _ in cells) // settings.steps_per_beat + 1
    roll = np.zeros((beats * settings.steps_per_beat, 128), bool)
    roll[tuple(zip(*cells, strict=True))] = True
    return roll[:, KEYBOARDS[settings.keys]]


@quick
@given(st.lists(notes, min_size=1, max_size=8), st.sampled_from([48, 100, 480]), roll_settings)
def test_roll_equals_a_fine_roll_drawn_naively_and_then_downsampled(notes, division, settings):
    fine, factor = rasterise_naively(notes, division, settings), settings.downsample
    expected = np.array([fine[i : i + factor].any(axis=0) for i in range(0, len(fine), factor)])
    roll = to_roll(notes_of(spans(notes, division=division)), settings)
    np.testing.assert_array_equal(roll, expected, strict=True)
    np.testing.assert_array_equal(downsample(fine, factor), expected, strict=True)


def test_smpte_files_are_drawn_in_beats():
    in_seconds = spans([(60, 50, 200)], division=(256 - 25) << 8 | 4)
    rolls = [to_roll(notes_of(d), RollSettings()) for d in (in_seconds, spans([(60, 100, 400)]))]
    np.testing.assert_array_equal(*rolls)


def test_no_notes_give_no_steps():
    roll = to_roll(notes_of(spans([])), RollSettings())
    assert roll.shape == downsample(roll, 3).shape == (0, 64)


def test_a_roll_past_the_limit_is_refused():
    with pytest.raises(MidiError, match="too long"):
        to_roll(notes_of(spans([(60, 0, 5_000_000)])), RollSettings(ticks_per_beat=1))


def test_upsampling_repeats_steps():
    assert upsample(np.array([[True], [False]]), 2).ravel().tolist() == [True, True, False, False]


@settings(quick, max_examples=40)
@given(roll_settings, st.integers(0, 1000))
def test_a_written_roll_reads_back(tmp_path_factory, settings, seed):
    roll = np.random.default_rng(seed).random((9, settings.keys)) < 0.1
    roll[-1, 0] = True
    path = tmp_path_factory.mktemp("roll") / "roll.mid"
    write_roll(path, roll, settings)
    again = to_roll(read_midi(path), settings)
    np.testing.assert_array_equal(again[:9], roll)
    assert not again[9:].any()


def test_consecutive_steps_are_written_as_one_note(tmp_path):
    roll = np.zeros((4, 64), bool)
    roll[[0, 1, 3], 60 - 33] = True
    write_roll(tmp_path / "a.mid", roll, RollSettings(), velocity=70, beats_per_minute=60)
    midi = miditoolkit.MidiFile(tmp_path / "a.mid")
    assert midi.instruments[0].notes == [
        miditoolkit.Note(70, 60, 0, 480),
        miditoolkit.Note(70, 60, 720, 960),
    ]
    assert read_midi(tmp_path / "a.mid").end_seconds.tolist() == [1, 2]


def test_silence_is_written_as_a_file_without_notes(tmp_path):
    write_roll(tmp_path / "a.mid", np.zeros((4, 64), bool), RollSettings())
    assert len(read_midi(tmp_path / "a.mid")) == 0


@pytest.mark.parametrize("roll", [np.zeros((4, 88), bool), np.full((4, 64), 0.1)])
def test_probabilities_and_other_keyboards_are_not_written(tmp_path, roll):
    with pytest.raises(UserError, match=r"booleans of shape \(steps, 64\)"):
        write_roll(tmp_path / "a.mid", roll, RollSettings())


@pytest.mark.parametrize(
    ("name", "value"),
    [("keys", 61), ("downsample", 0), ("steps_per_beat", 2.5), ("ticks_per_beat", -1)],
)
def test_bad_settings_are_refused(name, value):
    with pytest.raises(UserError, match=f"{name} is {value}"):
        RollSettings(**{name: value})


@pytest.mark.parametrize(
    ("corpus", "settings", "windows"),
    [
        ("piano_midi", RollSettings(keys=88, downsample=1), 228_293),
        ("piano_midi", RollSettings(), 18_589),
        ("nottingham", RollSettings(), 41_458),
        ("jsb", RollSettings(), 9_939),
        ("jsb", RollSettings(ticks_per_beat=120), 7_987),
    ],
)
def test_benchmark_test_sets_have_the_known_windows(reference_files, corpus, settings, windows):
    pieces = load_corpus(reference_files / "data" / corpus / "test", settings).pieces
    assert sum(max(piece.steps - 19, 0) for piece in pieces) == windows
