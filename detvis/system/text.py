"""Users' words as they are compared, and numbers and tables for a terminal."""

import unicodedata
from collections.abc import Mapping, Sequence


def tidy(name: str) -> str:
    """One spelling for what looks the same: accents, wide letters and kinds of space."""
    return unicodedata.normalize("NFKC", name).strip()


def plain(name: str) -> str:
    """As file systems that ignore letter case and the encoding of accents see it."""
    return unicodedata.normalize("NFC", name).casefold()


def brief(value: object) -> str:
    """Control characters in a user's text would be run by the terminal."""
    text = f"{value:.3g}" if isinstance(value, float) else str(value)
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [list(map(brief, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def call_text(function: str, arguments: Mapping[str, object]) -> str:
    return f"{function}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"
