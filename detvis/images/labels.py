"""Text in a form that an available font can draw, so that different names look different."""

import math
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from PIL import ImageFont

from detvis.system.text import brief

# Pillow's own font has only ASCII. It finds these by name, if the system has them.
_SYSTEM_FONTS = ("DejaVuSans.ttf", "NotoSansCJK-Regular.ttc", "Arial Unicode.ttf")
_FONT_SIZE = 11
_NONCHARACTER = "\uffff"  # Every font draws it with its glyph for a missing character.


class Label(NamedTuple):
    text: str
    font: Any

    @property
    def width(self) -> int:
        return math.ceil(float(self.font.getlength(self.text)))


def make_label(text: str) -> Label:
    """Use the first font that has every character, or else escapes such as \\u884c."""
    text = brief(text)
    for font in () if text.isascii() else _load_system_fonts():
        if all(_has_glyph(font, character) for character in text):
            return Label(text, font)
    return Label(text.encode("ascii", "backslashreplace").decode(), _load_default_font())


def wrap_label(text: str, max_width: int) -> list[Label]:
    """Return lines of at most `max_width` pixels. A clipped name could match another class."""
    label, lines = make_label(text), []
    while label.width > max_width and len(label.text) > 1:
        length = 1
        while label.font.getlength(label.text[: length + 1]) <= max_width:
            length += 1
        lines.append(label._replace(text=label.text[:length]))
        label = label._replace(text=label.text[length:])
    return [*lines, label]


@cache
def _load_default_font() -> Any:
    return ImageFont.load_default()


@cache
def _load_system_fonts() -> list[Any]:
    fonts = []
    for name in _SYSTEM_FONTS:
        with suppress(OSError, ImportError):  # ImportError: Pillow was built without FreeType.
            fonts.append(ImageFont.truetype(name, _FONT_SIZE))
    return fonts


@lru_cache(maxsize=4096)
def _has_glyph(font: Any, character: str) -> bool:
    return bytes(font.getmask(character)) != bytes(font.getmask(_NONCHARACTER))
