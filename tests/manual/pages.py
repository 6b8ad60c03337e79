"""The examples in the README and the manual."""

import re
import shlex

from tests.support import ROOT

PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
_EXAMPLE = re.compile(
    r"^```(?P<language>\w+)\n(?P<block>.*?)^```"
    r"|^(?:    |#   )(?P<command>python -m (?:nmp_jax|data_pipeline)\.[^\n]*)",
    re.DOTALL | re.MULTILINE,
)


def page(name):
    return PAGES[name].read_text(encoding="utf-8")


def examples(text):
    """In order: ("command", the words after `python -m`), or a fenced block's language and text."""
    return [
        ("command", shlex.split(found["command"], comments=True)[2:])
        if found["command"]
        else (found["language"], found["block"])
        for found in _EXAMPLE.finditer(text)
    ]


def blocks(name, language):
    return [block for kind, block in examples(page(name)) if kind == language]
