"""The concealer never makes what has arrived worse."""

import pytest
from mido import Message

from data_pipeline import UserError
from nmp_jax import Concealer
from tests.streaming.music import (
    FIGURE,
    control,
    drive,
    in_order,
    left_hanging,
    mpe,
    off,
    on,
    ostinato,
    pedal,
    strikes,
)

GM_ON = Message("sysex", data=[0x7E, 0x7F, 9, 1])
RHYTHM_PART_11 = Message("sysex", data=bytes.fromhex("41 10 42 12 40 1A 15 02 0F"))
AGAIN = [(1, off(60)), (1, on(60))]  # one packet


def bend(pitch, channel=0):
    return Message("pitchwheel", pitch=pitch, channel=channel)


def holding(*messages, time=0.0, **options):
    concealer = Concealer("hold", **options)
    for message in messages:
        concealer.receive(message, time)
    return concealer


def fed(concealer, arriving):
    return [each for time, message in arriving for each in concealer.receive(message, time)]


def released_after(gap, length):
    """When a key is let go whose note-off a gap may hold, after many notes of that length."""
    notes = [(length * start, on(50)) for start in range(-200, 0, 2)]
    stream = in_order(notes, [(time + length, off(50)) for time, _ in notes], [(0.0, on(60))])
    concealer = holding()
    fed(concealer, stream)
    concealer.lose(gap[0])
    concealer.resume(gap[1])
    due = concealer.next_due
    assert concealer.tick(due) == [off(60)]
    return due


def test_doubt_follows_the_gaps_length_and_the_lengths_of_the_notes():
    assert released_after((0.1, 0.3), 0.2) < released_after((0.1, 0.12), 0.2) < 30
    assert released_after((0.1, 0.3), 0.2) < 0.5
    assert released_after((7.9, 8.1), 8) < 20
    assert released_after((0.1, 0.3), 8) == pytest.approx(30.1)  # the bound


def test_gap_after_gap_does_not_put_off_the_bound():
    gaps = [(start, start + 0.001) for start in range(1, 40)]
    played = drive(holding(), [(0.0, on(60)), (0.0, pedal(90)), (0.0, bend(5))], 32, gaps)
    assert played[-1][0] == pytest.approx(31, abs=0.01) and not left_hanging(played)


def test_a_key_in_doubt_that_is_struck_again_does_not_stack():
    stream = [(0.0, on(60)), (1.01, off(60)), (2.0, on(60)), (3.0, off(60))]
    played = drive(holding(), stream, 3.1, [(1, 1.02)])
    assert played == [(0, on(60)), (2, off(60)), (2, on(60)), (3, off(60))]


@pytest.mark.parametrize(
    ("arriving", "expected"),
    [
        ([(1, on(60)), (1, on(60)), (2, off(60))], [0, 2]),
        ([(0, on(60)), *AGAIN, *AGAIN, (9, off(60))], [0, 1, 2, 5]),
        (
            [(0, on(60)), *AGAIN, (1.02, on(72)), *AGAIN, (9, off(60)), (9, off(72))],
            [0, 1, 2, 3, 6, 7],
        ),
        ([(1, on(60)), (1, off(60)), (1, on(60)), (2, off(60))], [0, 1, 2, 3]),  # no duplicate
        ([(0, on(60)), (1, on(60)), (2, off(60)), (2, off(60))], [0, 1, 2, 3]),  # nor this
        ([(0, on(60)), (1.04, off(60)), (1.02, on(60)), (1, off(60))], [0, 1, 2, 3]),
        ([(1, control(7, 90)), (0.9, control(7, 10))], [0]),
    ],
)
def test_duplicates_and_their_look_alikes(arriving, expected):
    concealer, played = holding(), []
    for time, message in arriving:
        played += concealer.tick(time) + concealer.receive(message, time)
    assert played == [arriving[index][1] for index in expected] and concealer.close() == []


def test_a_repeated_change_of_pedal_is_dropped_and_cannot_hang():
    concealer = holding(pedal(0), pedal(127))
    concealer.heartbeat(0.0)
    assert fed(concealer, [(0.0, pedal(0)), (0.0, pedal(127))]) + concealer.tick(29) == []
    assert concealer.tick(30) == [pedal(0)]  # the repeat may have been a real release


def test_a_message_that_is_known_to_be_unique_is_never_dropped():
    concealer = holding(on(60))
    assert concealer.receive(on(60), 0.0, unique=True) == [on(60)]
    assert concealer.close() == [off(60), off(60)]


def test_a_note_whose_end_overtakes_it_is_played_whole():
    concealer = holding()
    assert fed(concealer, [(1.03, off(60)), (1.0, on(60))]) == [off(60), on(60)]
    assert concealer.tick(1.02) == [] and concealer.tick(1.1) == [off(60)]


@pytest.mark.parametrize("bends", [None, {0: 900}])
def test_what_heartbeats_confirm_is_kept(bends):
    concealer = holding(bend(900), on(60), on(60, 71))
    concealer.lose(1.0)
    assert concealer.resume(1.02) == []
    for time in range(2, 100):
        assert concealer.heartbeat(time, {0: [60]}, {}, bends) + concealer.tick(time) == []
    assert fed(concealer, [(100, off(60)), (101, off(60))]) == [off(60), off(60)]


def test_a_doubled_key_with_one_lost_release_does_not_hang():
    concealer = holding(on(60), on(60, 71))
    concealer.lose(1.0)
    concealer.resume(1.02, {0: [60]})
    assert concealer.receive(off(60), 50) + concealer.tick(80) == [off(60), off(60)]


@pytest.mark.parametrize(("ours", "theirs"), [(127, 20), (20, 127)])
def test_a_pedal_takes_the_senders_value(ours, theirs):
    assert holding(pedal(ours)).heartbeat(1.0, pedals={0: {64: theirs}}) == [pedal(theirs)]


@pytest.mark.parametrize("setup", [[], mpe([])])
def test_a_lost_release_goes_before_a_lost_press_of_the_pedal(setup):
    channel = 1 if setup else 0
    concealer = holding(*(message for _, message in setup), on(60, channel=channel))
    concealer.lose(1.0)
    assert concealer.resume(1.1, {}, {0: {64: 127}}) == [off(60, channel), pedal(127)]


def test_an_unchanged_pedal_is_not_pressed_again():
    concealer = holding(control(66, 127))
    concealer.lose(1.0)
    assert concealer.resume(1.1, {}, {0: {66: 127}}) + concealer.tick(100) == []


def test_the_senders_state_mends_controllers_the_wheel_and_the_program():
    concealer = holding(control(7, 100, 1), control(10, 3, 1), bend(50, 2))
    state = {"pedals": {1: {7: 100, 11: 110, 0: 8, 123: 0}}, "bends": {1: -9}, "programs": {1: 4}}
    program = Message("program_change", channel=1, program=4)
    expected = [control(0, 8, 1), program, bend(-9, 1), control(11, 110, 1), bend(0, 2)]
    assert concealer.heartbeat(1.0, **state) == expected
    assert concealer.heartbeat(2.0, **state) == []
    concealer.receive(control(121, 0, 1), 3.0)
    assert concealer.heartbeat(4.0, **state) == [bend(-9, 1), control(11, 110, 1)]


def test_a_late_reset_of_controllers_spares_what_is_newer():
    concealer = holding(control(67, 127))
    late = [(1.2, pedal(127)), (1.1, control(121, 0)), (1.0, bend(70))]
    assert fed(concealer, late) == [pedal(127), control(67, 0)]
    assert concealer.close() == [pedal(0)]


@pytest.mark.parametrize("reset", [Message("reset"), GM_ON])
def test_a_reset_clears_the_keys_and_pedals_and_a_late_one_spares_newer_notes(reset):
    concealer = holding(on(60), pedal(127), on(50, channel=7))
    assert concealer.receive(reset, 1.0) == [reset] and concealer.close() == []
    concealer = holding(on(60), pedal(127))
    assert fed(concealer, [(1.2, on(62)), (1.1, reset)]) == [on(62), off(60), pedal(0)]


@pytest.mark.parametrize("ticking", [False, True])
@pytest.mark.parametrize("mistake", ["heartbeat", "tick", "close"])
def test_it_recovers_from_a_clock_that_jumps(mistake, ticking):
    concealer = holding(on(60), off(60), time=10.0, timeout=0.03)
    concealer.close() if mistake == "close" else getattr(concealer, mistake)(3600.0)
    played, start = [], 0.0 if mistake == "close" else 10.02
    for index in range(100):
        time = start + 0.02 * index
        played += concealer.tick(time) if ticking else []
        if message := {1: on(60), 90: off(60)}.get(index):
            assert played + concealer.receive(message, time) == [message]
        played += concealer.heartbeat(time, {0: [60] if 1 <= index < 90 else []})
    assert played == []


@pytest.mark.parametrize(
    "state",
    [
        {"keys": {16: [60]}},
        {"keys": {0: [128]}},
        {"keys": {0: {61: 200}}},
        {"keys": {0: 60}},
        {"keys": [60]},
        {"keys": {}, "pedals": {0: {64: 1.5}}},
        {"keys": {}, "pedals": {0: [64]}},
        {"bends": {0: 8192}},
        {"programs": {-1: 0}},
    ],
)
def test_an_impossible_state_is_refused_and_changes_nothing(state):
    concealer = holding(on(60), pedal(127))
    concealer.lose(1.0)
    for call in concealer.heartbeat, concealer.resume:
        with pytest.raises(UserError, match=f"{[*state][-1]} has"):
            call(1.1, **state)
    assert concealer.in_gap and concealer.close() == [off(60), pedal(0)]


def test_drums_are_never_invented_whichever_channel_they_are_on(live):
    melody_on_10 = Message("sysex", data=bytes.fromhex("41 10 42 12 40 10 15 00 1B"))
    setup = [(0.0, RHYTHM_PART_11), (0.0, melody_on_10)]
    stream = in_order(setup, ostinato(8, 9), ostinato(8, 10))
    played = drive(Concealer(live), stream, 8.6, [(8, 8.5)], keys={10: [36]})
    assert {message.channel for time, message in strikes(played) if time >= 8} == {9}


def test_a_filled_note_in_a_zone_has_a_channel_of_its_own_and_no_old_bend(live):
    stream = in_order(mpe(ostinato(8)), [(6.0, bend(700, channel)) for channel in range(1, 16)])
    played = [m for time, m in drive(Concealer(live), stream, 8.5, [(8, 9)]) if time >= 8]
    filled = [message for message in played if message.type == "note_on"]
    assert [message.note for message in filled] == [*FIGURE[:3]]
    assert len({message.channel for message in filled} - {0}) == 3
    assert all(played[played.index(each) - 1] == bend(0, each.channel) for each in filled)


def test_a_note_that_sounds_when_a_zone_is_made_still_ends():
    concealer = holding(on(60, channel=3))
    fed(concealer, [(1.0, message) for _, message in mpe([])])
    assert concealer.receive(off(60, 3), 2.0) == [off(60, 3)] and concealer.close() == []


def test_a_beat_grid_stays_in_place_when_the_clock_is_put_right(thesis_lstm):
    concealer = Concealer(thesis_lstm, tempo_map=[(0.0, 120.0)])
    concealer.tick(3600.13)
    played = drive(concealer, [*ostinato(4), (4.0, pedal(127))], 8, [(4.3, 9)])
    assert (6.75, pedal(0)) in played  # the horizon: ten quavers from the one at 4.25 s


@pytest.mark.parametrize("declared_over", [False, True])
@pytest.mark.parametrize("latency", [0.0, 0.1, 0.3])
def test_a_steady_latency_makes_no_message_late_after_a_gap(latency, declared_over):
    concealer = holding()
    concealer.tick(0.9 + latency)
    fed(concealer, [(0.9, on(60)), (0.9, pedal(127))])
    concealer.lose(1.0)
    concealer.tick(1.2 + latency)
    if declared_over:
        assert concealer.resume(1.2 + latency, {0: [60, 62]}, {0: {64: 127}}) == [on(62)]
    following = [pedal(0), off(62), on(64), off(60), on(62), off(62), off(64)]
    assert fed(concealer, [(1.2 + 0.01 * n, each) for n, each in enumerate(following)]) == following
    assert not concealer.in_gap and concealer.close() == []


@pytest.mark.parametrize("mistake", ["heartbeat", "tick"])
def test_one_time_from_long_ago_releases_nothing(mistake):
    concealer, played = holding(on(60), pedal(127), time=100.0, timeout=0.03), []
    for index in range(5001, 5050):
        played += getattr(concealer, mistake)(0.0) if index == 5010 else []
        played += concealer.heartbeat(0.02 * index) + concealer.tick(0.02 * index)
    assert played == [] and concealer.next_due == float("inf")


@pytest.mark.parametrize(
    ("newer", "late"),
    [
        (Message("aftertouch", value=0), Message("aftertouch", value=90)),
        (Message("polytouch", note=60, value=0), Message("polytouch", note=60, value=90)),
        (RHYTHM_PART_11, GM_ON),
    ],
)
def test_a_late_message_undoes_no_newer_pressure_or_drum_channel(newer, late):
    other_key = Message("polytouch", note=0, value=90)
    assert fed(holding(), [(1.1, newer), (1.0, late), (1.0, other_key)]) == [newer, other_key]


def test_the_pitches_may_be_any_iterable():
    assert holding(on(60), on(62)).heartbeat(1.0, {0: filter(None, [62])}) == [off(60)]


@pytest.mark.parametrize(("gap_end", "released"), [(4.5, 8.0), (6.0, 5.0)])
def test_a_model_holds_an_organs_key_for_as_long_as_hold_does(live, gap_end, released):
    chords = [(time, f(pitch)) for pitch in range(48, 60) for time, f in [(-9.0, on), (-1.0, off)]]
    concealer = Concealer(live)
    fed(concealer, in_order(chords))
    played = drive(concealer, [(0.0, on(60)), (8.0, off(60))], 8.1, [(3.0, gap_end)])
    assert next(time for time, each in played if each == off(60)) == pytest.approx(released)
