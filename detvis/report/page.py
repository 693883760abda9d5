"""The page, its sections and its tables."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from markupsafe import Markup

from detvis.errors import UserError
from detvis.system.files import in_the_way, write_atomically
from detvis.system.text import brief

_NAME = "report.html"
_CHECKSUM = b"\n<!-- sha256 "
_PAGE = Markup("""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title><style>{style}</style></head>
<body><h1>{title}</h1><nav>{links}</nav>{sections}</body></html>""")
_STYLE = Markup("""
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: white;
  max-width: 1180px; margin: 0 auto; padding: 16px 24px 64px }
h1 { font-size: 24px } h1, figcaption { overflow-wrap: anywhere }
h2 { font-size: 20px; margin-top: 40px; border-bottom: 1px solid #ccd3dc }
h3 { font-size: 16px; margin: 24px 0 6px }
p { max-width: 820px }
nav a { margin-right: 16px; color: #1558b0; white-space: nowrap }
.scroll { overflow: auto; max-height: 900px; margin: 12px 0 }
table { border-collapse: collapse; font-size: 14px; white-space: nowrap;
  font-variant-numeric: tabular-nums }
th, td { padding: 3px 7px; text-align: right; border-bottom: 1px solid #e4e8ee }
thead th { position: sticky; top: 0; background: white; vertical-align: bottom }
.text { text-align: left }
.matrix td { text-align: center; border: 1px solid #e4e8ee; padding: 3px 6px; min-width: 20px }
.matrix thead span { writing-mode: vertical-rl; transform: rotate(180deg) }
.row { display: flex; flex-wrap: wrap; gap: 16px; align-items: flex-start }
figure { margin: 0; display: table } figure svg { max-width: 100% }
figcaption { display: table-caption; caption-side: bottom; font-size: 13px; min-width: 170px }
summary { cursor: pointer; color: #1558b0; margin-top: 12px }
""")


class Section(NamedTuple):
    title: str
    blocks: Sequence[Markup]


def joined(parts: Iterable[Markup]) -> Markup:
    return Markup("\n").join(parts)


def text(words: str) -> Markup:
    return Markup("<p>{}</p>").format(brief(words))


def heading(words: str) -> Markup:
    return Markup("<h3>{}</h3>").format(brief(words))


def side_by_side(blocks: Iterable[Markup]) -> Markup:
    return Markup('<div class="row">{}</div>').format(joined(blocks))


def folded(summary: str, block: Markup) -> Markup:
    return Markup("<details><summary>{}</summary>{}</details>").format(summary, block)


def table(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> Markup:
    """None is a cell with no value."""
    kinds = ["text" if isinstance(value, str) else "" for value in (rows or [columns])[0]]

    def line(tag: str, values: Sequence[object]) -> Markup:
        cell, pairs = Markup('<{0} class="{1}">{2}</{0}>'), zip(kinds, values, strict=True)
        cells = (cell.format(tag, kind, _shown(value)) for kind, value in pairs)
        return Markup("<tr>{}</tr>").format(Markup().join(cells))

    return scrolling_table(line("th", columns), (line("td", row) for row in rows))


def scrolling_table(head: Markup, rows: Iterable[Markup], kind: str = "") -> Markup:
    return Markup(
        '<div class="scroll"><table class="{}"><thead>{}</thead><tbody>{}</tbody></table></div>'
    ).format(kind, head, joined(rows))


def _shown(value: object) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else brief(value)


def place_for_page(folder: Path) -> Path:
    """Refuses at once if it could not be written, or would replace a user's file."""
    file = folder.expanduser() / _NAME
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if os.path.lexists(file):
            content = file.read_bytes()
            if content != _sealed(content.rpartition(_CHECKSUM)[0]):
                raise in_the_way(file, "--report")
    except OSError as error:
        raise _cannot_write(file, error) from None
    return file


def write_page(file: Path, title: str, sections: Sequence[Section]) -> None:
    link = Markup('<a href="#part-{}">{}</a>')
    part = Markup('<section id="part-{}"><h2>{}</h2>{}</section>')
    page = _PAGE.format(
        title=brief(title),
        style=_STYLE,
        links=joined(link.format(n, section.title) for n, section in enumerate(sections)),
        sections=joined(part.format(n, s.title, joined(s.blocks)) for n, s in enumerate(sections)),
    )
    try:
        write_atomically(file, _sealed(page.encode()))
    except OSError as error:
        raise _cannot_write(file, error) from None


def _sealed(content: bytes) -> bytes:
    """With a checksum, by which an edited page is known."""
    return content + _CHECKSUM + hashlib.sha256(content).hexdigest().encode() + b" -->\n"


def _cannot_write(file: Path, error: OSError) -> UserError:
    return UserError(f"Cannot write {file}: {error.strerror}. Change --report.")
