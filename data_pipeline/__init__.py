"""MIDI files, piano rolls and corpora, in NumPy alone."""

from data_pipeline.clock import ClockSettings
from data_pipeline.corpus import Corpus, Piece, load_corpus
from data_pipeline.errors import DataError, MidiError, UserError
from data_pipeline.notes import Notes, read_midi
from data_pipeline.rolls import KEYBOARDS, RollSettings, downsample, to_roll, upsample, write_roll
from data_pipeline.sources import CORPUS_NAMES
from data_pipeline.splits import SPLITS
from data_pipeline.work_set import WorkSet

__all__ = [
    "CORPUS_NAMES",
    "KEYBOARDS",
    "SPLITS",
    "ClockSettings",
    "Corpus",
    "DataError",
    "MidiError",
    "Notes",
    "Piece",
    "RollSettings",
    "UserError",
    "WorkSet",
    "downsample",
    "load_corpus",
    "read_midi",
    "to_roll",
    "upsample",
    "write_roll",
]
