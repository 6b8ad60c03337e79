import json
from collections import Counter

import mido
import numpy as np
import pytest

from data_pipeline import MidiError, UserError, read_midi
from data_pipeline.events import parse_events
from nmp_jax import Concealer
from nmp_jax.conceal import conceal
from nmp_jax.streaming import losses
from nmp_jax.streaming.playback import play, tempi
from tests.streaming.music import (
    control,
    drive,
    left_hanging,
    mpe,
    off,
    on,
    ostinato,
    pedal,
    random_stream,
    write,
)
from tests.support import command


def by_track(path):
    """As mido reads it."""
    midi = mido.MidiFile(path)
    return [
        [
            *zip(
                np.cumsum([m.time for m in track]).tolist(),
                (m.copy(time=0) for m in track),
                strict=True,
            )
        ]
        for track in midi.tracks
    ]


def test_the_command_fills_scores_and_draws(tmp_path):
    source = write(tmp_path / "in.mid", ostinato(12))
    flags = f"--input={source}", f"--output={tmp_path / 'out.mid'}", "--gaps=8.0-8.4,10-10.5"
    done = command("nmp_jax.conceal", *flags, f"--picture={tmp_path / 'a.png'}", "--json")
    assert done.returncode == 0, done.stderr
    scores = json.loads(done.stdout)
    assert scores["gaps"] == [[8.0, 8.4], [10.0, 10.5]]
    assert scores["model"]["onset_precision"] == scores["model"]["onset_recall"] == 1
    assert scores["model"]["frame_f1"] > 0.7 > scores["hold"]["frame_f1"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    again = command("nmp_jax.conceal", *flags)
    assert again.returncode and again.stderr.count("\n") == 1 and "--overwrite" in again.stderr


@pytest.mark.parametrize("keys_known", [False, True])
@pytest.mark.parametrize("name", ["reckless", "thesis_lstm"])
def test_events_outside_gaps_survive_and_no_track_is_left_hanging(
    name, keys_known, request, tmp_path
):
    source = write(tmp_path / "in.mid", *(random_stream(seed, 8) for seed in range(2)))
    events, gaps = parse_events(source.read_bytes()), np.array([[0.5, 0.6], [3, 3.7], [6, 7.5]])
    concealer = Concealer(request.getfixturevalue(name), tempo_map=tempi(events))
    (tmp_path / "out.mid").write_bytes(play(events, gaps, concealer, 0.03, keys_known))
    invented = 0
    for before, after in zip(by_track(source), by_track(tmp_path / "out.mid"), strict=True):
        outside = [(t, m) for t, m in before[:-1] if not any(a <= t / 1000 < b for a, b in gaps)]
        rest = iter(after)
        assert all(event in rest for event in outside)  # in their order
        assert not left_hanging([(t, m) for t, m in after if hasattr(m, "note")])
        invented += sum(
            m.type == "note_on" and 3000 <= t < 7500 for t, m in after if (t, m) not in before
        )
    assert invented


def test_a_file_is_heard_whole_as_a_live_stream_is(live, tmp_path):
    events = parse_events(write(tmp_path / "in.mid", ostinato(12)).read_bytes())
    from_file, streamed = Concealer(live), Concealer(live)
    play(events, np.array([[11, 11.5]]), from_file, 0, False)
    drive(streamed, ostinato(12), 12, [(11, 11.5)])
    np.testing.assert_allclose(from_file.predictions[0], streamed.predictions[0], atol=1e-6)


def test_known_keys_follow_all_notes_off_and_never_silence_a_real_note(tmp_path):
    cleared = [(0.0, on(50)), (1.0, mido.Message("control_change", control=123))]
    tracks = [*cleared, (4.0, on(60)), (5.0, off(60))], [(2.0, on(60)), (3.05, off(60))]
    events = parse_events(write(tmp_path / "in.mid", *tracks).read_bytes())
    for keys_known, ends in (True, 3100), (False, 3999):
        (tmp_path / "out.mid").write_bytes(
            play(events, np.array([[3, 3.1]]), Concealer("hold"), 0, keys_known)
        )
        first, second = by_track(tmp_path / "out.mid")
        assert first == by_track(tmp_path / "in.mid")[0]
        assert second[:-1] == [(2000, on(60)), (ends, off(60))]


def test_it_never_sees_what_lay_in_a_gap(reckless, tmp_path):
    outputs = []
    for hidden in [], [(4.1, on(30)), (4.2, on(99, channel=4))]:
        events = parse_events(write(tmp_path / "in.mid", ostinato(6) + hidden).read_bytes())
        outputs.append(play(events, np.array([[4, 4.5]]), Concealer(reckless), 0, False))
    assert outputs[0] == outputs[1]


def test_with_no_gap_every_odd_file_keeps_its_events(reference_files):
    def listed(events):
        kept = (events.status != 0xFF) | (events.data1 != 0x2F)
        return Counter(
            (events.track[i], events.tick[i], events.content(i)) for i in np.flatnonzero(kept)
        )

    tried = 0
    for path in [
        *reference_files.glob("midi_cases/**/*.mid"),
        *reference_files.glob("data/malformed/*"),
    ]:
        try:
            events = parse_events(path.read_bytes())
        except MidiError:
            continue
        if len(events.tick) < 5000 and events.tick.max(initial=0) < 10**6:
            written = parse_events(play(events, np.empty((0, 2)), Concealer("hold"), 0, False))
            assert listed(written) == listed(events), path
            tried += 1
    assert tried > 25


def heard(source, model="hold", **options):
    """The output's notes, and the scores."""
    target = source.with_name("heard.mid")
    scores = conceal(source, target, model, overwrite=True, **options)["model"]
    return notes_in(target), scores


def notes_in(path):
    notes = read_midi(path)
    return np.column_stack([notes.pitch, notes.start_ticks, notes.end_ticks]).tolist()


@pytest.fixture
def organ(tmp_path):
    chords = [(start, pitch + start // 8) for start in (0, 8, 16) for pitch in (48, 60, 64, 67)]
    ends = [(start + 7.99, off(pitch)) for start, pitch in chords]
    return write(tmp_path / "in.mid", [(start, on(pitch)) for start, pitch in chords] + ends)


@pytest.mark.parametrize("keys_known", [False, True])
def test_gaps_that_lose_nothing_change_no_long_note(live, organ, keys_known, tmp_path):
    events = parse_events(organ.read_bytes())
    for gap in [0.1, 0.12], [8.5, 8.52], [9.5, 10.3]:
        played = play(events, np.array([gap]), Concealer(live), 0, keys_known)
        (tmp_path / "out.mid").write_bytes(played)
        assert notes_in(tmp_path / "out.mid") == notes_in(organ), gap


@pytest.mark.parametrize("keys_known", [False, True])
def test_a_long_pedal_outlasts_a_short_gap(keys_known, tmp_path):
    source = write(tmp_path / "in.mid", [(0, pedal(127)), *ostinato(1), (12, pedal(0))])
    heard(source, gaps="1.00-1.02", keys_known=keys_known)
    assert by_track(tmp_path / "heard.mid") == by_track(source)


def test_the_whole_performance_is_scored(tmp_path):
    notes = [(60, 0, 10), (62, 1.2, 1.4), (64, 0.5, 1.5), (65, 2.5, 5)]
    source = write(tmp_path / "in.mid", [e for p, a, b in notes for e in [(a, on(p)), (b, off(p))]])
    _, scores = heard(source, gaps="1-4")  # the keys are held to 3 s, and struck again at 4
    assert (scores["notes_missed"], scores["notes_added"]) == (2, 2)
    assert (scores["note_seconds_cut"], scores["note_seconds_arrived"]) == (1, 10)
    assert scores["note_seconds_added"] == 1.5
    _, scores = heard(source, gaps="1-4", keys_known=False)
    assert (scores["notes_added"], scores["note_seconds_cut"]) == (0, 7)


@pytest.mark.parametrize("keys_known", [False, True])
def test_a_zone_is_concealed_as_one_channel_is(live, keys_known, tmp_path):
    outputs = []
    for stream in ostinato(10), mpe(ostinato(10)):
        events = parse_events(write(tmp_path / "in.mid", stream).read_bytes())
        played = play(events, np.array([[7.1, 7.5], [9, 9.3]]), Concealer(live), 0, keys_known)
        (tmp_path / "out.mid").write_bytes(played)
        outputs.append(notes_in(tmp_path / "out.mid"))
    assert outputs[0] == outputs[1] and len(outputs[0]) == 50


@pytest.mark.parametrize("one_track", [False, True])
def test_each_port_is_concealed_by_itself(one_track, tmp_path):
    def on_port(port, stream):
        return [
            e for t, m in stream for e in [(t, mido.MetaMessage("midi_port", port=port)), (t, m)]
        ]

    tracks = on_port(0, [(0, on(60)), (1.1, off(60))]), on_port(1, [(0, on(60)), (1.2, pedal(127))])
    tracks[1].append((3, off(60)))
    source = write(tmp_path / "in.mid", *([tracks[0] + tracks[1]] if one_track else tracks))
    assert heard(source, gaps="1-1.5")[0] == [[60, 0, 1500], [60, 0, 3000]]


def test_the_journal_brings_what_a_gap_has_lost_of_the_setup(tmp_path):
    drums = mido.Message("sysex", data=bytes.fromhex("41 10 42 12 40 1A 15 02 0F"))
    setup = [drums, control(101, 0), control(100, 0), control(6, 12), control(7, 9)]
    setup.append(mido.Message("program_change", program=5))
    source = write(tmp_path / "in.mid", [(0.1, each) for each in setup] + ostinato(1, 10)[2:])
    assert heard(source, gaps="0-0.2")[0] == []
    (track,) = by_track(tmp_path / "heard.mid")
    assert [m for tick, m in track if tick == 200] == [*setup[:4], setup[5], setup[4]]


@pytest.mark.parametrize("link", [{"gaps": "2-3"}, {"gaps": "2-9999999"}, {"loss": "1%"}])
def test_a_stray_message_far_away_costs_no_time(link, tmp_path, monkeypatch):
    source = write(tmp_path / "in.mid", [*ostinato(10), (268_435, control(123, 0))])
    ticks, tick = [], Concealer.tick
    monkeypatch.setattr(Concealer, "tick", lambda self, now: ticks.append(now) or tick(self, now))
    heard(source, packet_ms=1, **link)
    assert len(ticks) < 1000 and by_track(tmp_path / "heard.mid")[0][-2][0] == 268_435_000


@pytest.mark.slow
def test_pop_keeps_what_arrived_without_the_senders_word(reference_files, tmp_path):
    cut = arrived = 0
    for path in sorted((reference_files / "data/pop").glob("*.mid"))[1::4]:
        scores = conceal(path, tmp_path / path.name, "hold", loss="1%", keys_known=False)["model"]
        cut, arrived = cut + scores["note_seconds_cut"], arrived + scores["note_seconds_arrived"]
    assert cut < 0.02 * arrived


def test_gilbert_elliott_has_netems_loss_rate_and_burst_length():
    link = losses.GilbertElliott.parse("loss gemodel 2% 25%")
    lost = link.draw(200_000, seed=1)
    assert lost.mean() == pytest.approx(2 / 27, rel=0.05)
    assert np.diff(losses.gaps_of(lost, 1000)).mean() == pytest.approx(4, rel=0.05)
    assert (link.draw(100, seed=1) == lost[:100]).all() and (link.draw(999, 2) != lost[:999]).any()
    assert losses.GilbertElliott.parse("5") == (0.05, 0.95, 1, 0)
    leaky = losses.GilbertElliott.parse("10%,10%,50%,2%").draw(200_000, seed=0)
    assert leaky.mean() == pytest.approx(0.26, rel=0.05)


@pytest.mark.parametrize(
    "saved",
    [
        b"00110",
        b"0\n0\n1\n1\n0\n",
        b"\xef\xbb\xbf0\r\n0\r\n1\r\n1\r\n0\r\n\r\n",
        b'# caf\xe9\n"0";"0";1;1;0;',
        b"[0, 0, 1, 1, 0]",
        pytest.param(b"0,0,1,1,0" + b"," * 1_000_000, id="padded"),
        b"0E+00\t0.000e+00 1.000000e+00\r1.\r0",
    ],
)
def test_traces_as_people_save_them(saved, tmp_path):
    (tmp_path / "trace").write_bytes(saved)
    gaps = losses.gaps_of(losses.read_trace(tmp_path / "trace"), packet_ms=20)
    assert gaps.tolist() == [[0.04, 0.08]]


def test_listed_gaps_are_sorted_and_joined():
    assert losses.listed_gaps("5-6, 1.5–2;5.5-7,").tolist() == [[1.5, 2], [5, 7]]


def test_mistakes_are_named_and_nothing_is_written(tmp_path):
    source, target = write(tmp_path / "in.mid", ostinato(2)), tmp_path / "out.mid"
    for name, content in {
        "wide": "01".encode("utf-16"),
        "two": b"0 1\n2",
        "none": b"\n",
        "hole": b"0,,1",
        "failed": b"#DIV/0!,1",
    }.items():
        (tmp_path / name).write_bytes(content)
    for options, said in (
        ({}, "exactly one of"),
        ({"gaps": "1-2", "loss": "1%"}, "exactly one of"),
        ({"gaps": "2-1"}, "is no gap"),
        ({"gaps": "1,0-1,5"}, "decimal points"),
        ({"gaps": "500-900"}, "give seconds"),
        ({"loss": "0.05"}, "percent or a share"),
        ({"loss": "0,5%"}, "decimal points"),
        ({"loss": "120%"}, "percentages"),
        ({"loss": "1%", "packet_ms": 0}, "packet's length"),
        ({"trace": tmp_path / "wide"}, "not UTF-8"),
        ({"trace": tmp_path / "two"}, '"2" in line 2'),
        ({"trace": tmp_path / "hole"}, "empty cell in line 1"),
        ({"trace": tmp_path / "failed"}, "#DIV/0!"),
        ({"trace": tmp_path / "none"}, "no packets"),
        ({"gaps": "1-2", "picture": "a.gif"}, "should end in"),
        ({"gaps": "1-2", "output": source, "overwrite": True}, "would replace an input"),
    ):
        with pytest.raises(UserError, match=said):
            conceal(**{"input": source, "output": target, "model": "hold"} | options)
    assert not target.exists()
