"""A model of a synthesiser that stacks voices, written from the MIDI standard alone."""

from collections import defaultdict

PEDALS = 64, 66, 67, 69


class Synthesiser:
    """Each note-on starts a voice, and each note-off ends the oldest of its key."""

    def __init__(self, played=()):
        self.voices = defaultdict(list)  # the start of each, by channel and pitch
        self.values = {}  # by channel and controller, "wheel" or "program"
        self.notes = []  # that have ended, as (channel, pitch, start, end)
        for time, message in played:
            self.play(time, message)

    def play(self, time, message):
        if message.type == "note_on" and message.velocity:
            self.voices[message.channel, message.note].append(time)
        elif message.type in ("note_on", "note_off"):
            self._end((message.channel, message.note), time, 1)
        elif message.type == "pitchwheel":
            self.values[message.channel, "wheel"] = message.pitch
        elif message.type == "program_change":
            self.values[message.channel, "program"] = message.program
        elif message.is_cc(121):
            rest = {1: 0, 11: 127, "wheel": 0} | dict.fromkeys(PEDALS, 0)
            self.values |= {(message.channel, name): value for name, value in rest.items()}
        elif message.is_cc(123):
            for key in [key for key in self.voices if key[0] == message.channel]:
                self._end(key, time, None)
        elif message.is_cc():
            self.values[message.channel, message.control] = message.value

    def _end(self, key, time, count):
        self.notes += [(*key, start, time) for start in self.voices[key][:count]]
        del self.voices[key][:count]

    def down(self):
        return {key: len(starts) for key, starts in self.voices.items() if starts}

    def settings(self):
        """The values other than a pedal or a wheel at rest."""
        return {k: v for k, v in self.values.items() if v or k[1] not in (*PEDALS, "wheel")}

    def hanging(self):
        return [*self.down(), *(key for key in self.settings() if key[1] in (*PEDALS, "wheel"))]

    def state(self, counted=False):
        """As `Concealer.resume` takes it."""
        state = {name: defaultdict(dict) for name in ("keys", "pedals", "bends", "programs")}
        for (channel, pitch), count in self.down().items():
            state["keys"][channel][pitch] = [70] * count if counted else 70
        for (channel, name), value in self.values.items():
            if isinstance(name, int):
                state["pedals"][channel][name] = value
            else:
                state["bends" if name == "wheel" else "programs"][channel] = value
        return state
