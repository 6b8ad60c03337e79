"""MIDI files, piano rolls and corpora, in NumPy alone."""
