"""One self-contained HTML page. All that is put on it is text, and figures are images."""

import base64
import html
import io
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SIGNATURE = b'<meta name="generator" content="nmp_jax.report">'

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { border-top: 1px solid #ccc; margin-top: 2.5rem; padding-top: 1rem }
.table { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2rem .7rem; text-align: right; white-space: nowrap;
         border-bottom: 1px solid #e4e4e4 }
th:first-child, td:first-child { text-align: left; padding-left: 0 }
figure { margin: 1.2rem 0 } img { max-width: 100% } figcaption { color: #555 }
a { margin-right: .8rem }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


class Page:
    def __init__(self, title: str) -> None:
        self._title, self._parts = title, [_element("h1", title)]
        self.figures: dict[str, bytes] = {}  # SVG, by file name

    def heading(self, text: str, level: int = 2) -> None:
        self._parts.append(_element(f"h{level}", text))

    def text(self, text: str) -> None:
        self._parts.append(_element("p", text))

    def table(self, rows: Sequence[Sequence[str]]) -> None:
        """The first row is the head."""
        lines = (
            "<tr>" + "".join(_element("td" if number else "th", cell) for cell in row) + "</tr>"
            for number, row in enumerate(rows)
        )
        self._parts.append(f'<div class="table"><table>{"".join(lines)}</table></div>')

    def figure(
        self,
        figure: "Figure",
        name: str,
        caption: str,
        files: Iterable[tuple[str, str, bytes]] = (),
    ) -> None:
        """`files` are (label, name, content) of MIDI to offer beside it."""
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        file_name = f"{len(self.figures) + 1:02}-{_plain(name)}.svg"
        self.figures[file_name] = svg.getvalue()
        source = _address("image/svg+xml", svg.getvalue())
        links = "".join(
            f'<a download="{_plain(stem)}.mid" href="{_address("audio/midi", content)}">'
            f"{html.escape(label)}</a>"
            for label, stem, content in files
        )
        self._parts.append(
            f'<figure><img alt="{html.escape(caption)}" src="{source}">'
            f"<figcaption>{html.escape(caption)} {links}</figcaption></figure>"
        )

    def render(self) -> bytes:
        head = (
            '<!doctype html><html lang="en"><meta charset="utf-8">'
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
            '<meta name="viewport" content="width=device-width">'
            f"{SIGNATURE.decode()}{_element('title', self._title)}"
        )
        return "\n".join([head, f"<style>{_STYLE}</style>", *self._parts]).encode(errors="replace")


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(text)}</{tag}>"


def _address(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _plain(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+", "-", name).strip("-")[-100:]
