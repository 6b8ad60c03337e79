"""Mistakes that a user can mend. Commands print them as one line, with no traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """The message is one line that names the cause and the mend."""


class MidiError(UserError):
    """A file cannot be read as MIDI."""


class DataError(UserError):
    """A corpus, manifest or download cannot be used."""


def nearest(name: str, valid: Iterable[str]) -> str:
    """Ends an error message: the valid name closest to `name`, or else all of them."""
    names = list(valid)
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f'did you mean "{close[0]}"?'
    return f"choose from {', '.join(names)}"


def up_to_address(text: str) -> str:
    """What a user typed, safe to quote: the rest of a URL may hold a password."""
    start, scheme_end, _ = text.partition("://")
    return f"{start}://…" if scheme_end else text
