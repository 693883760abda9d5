"""Drawn text tells class names apart, in any script and with any installed fonts."""

import numpy as np
import pytest
import torch

from detvis.images import drawing, labels

IMAGE = torch.zeros(100, 100, 3, dtype=torch.uint8)
DRAWINGS = {
    "box": lambda name: drawing.with_boxes(IMAGE, [[90, 40, 99, 60, 0.5, 0]], [name], 100),
    "caption": lambda name: drawing.captioned(drawing.thumbnail(IMAGE, 100), [name]),
    "matrix": lambda name: drawing.count_grid(np.ones((1, 1), np.int64), [name], ""),
}
NAME_PAIRS = [
    ("猫", "狗"),
    ("кошка", "мышка"),
    ("żuk", "łuk"),
    ("pâte", "pête"),
    ("แมว", "หมา"),
    ("a long common prefix of two classes: 1", "a long common prefix of two classes: 2"),
]


@pytest.mark.parametrize("has_system_fonts", [False, True])
@pytest.mark.parametrize("kind", DRAWINGS)
def test_drawing_differs_for_different_names(kind, has_system_fonts, monkeypatch):
    if not has_system_fonts:
        monkeypatch.setattr(labels, "_load_system_fonts", list)

    for names in NAME_PAIRS:
        first, second = (DRAWINGS[kind](name).tobytes() for name in names)
        assert first != second, names


def test_make_label_escapes_characters_that_no_font_has(monkeypatch):
    monkeypatch.setattr(labels, "_load_system_fonts", list)

    assert labels.make_label("żuk\n").text == r"\u017cuk\n"
