"""Line charts and a shaded matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup
from numpy.typing import NDArray

from detvis.images.drawing import shade
from detvis.report.page import joined, scrolling_table
from detvis.system.text import brief

_COLOURS = ("#0072b2", "#d55e00", "#1c2430", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#888")
MOST_LINES = len(_COLOURS)
_LEFT, _TOP, _WIDTH, _HEIGHT = 44, 10, 480, 260
_TICKS = 5
_LINE = Markup('<path d="M{}" fill="none" stroke="{}" stroke-width="{}" stroke-dasharray="{}"/>')
_TEXT = Markup('<text x="{:.0f}" y="{:.0f}" text-anchor="{}" font-size="13">{}</text>')


def line_chart(
    lines: Mapping[str, NDArray[Any]],
    x_name: str,
    mark: float | None = None,
    y_range: tuple[float, float] = (0, 1),
) -> Markup:
    """Each line has values at even steps of x, from 0 to 1. NaN is not drawn."""
    low, high = y_range

    def path(points: Any, colour: str, width: int = 1, dashes: str = "none") -> Markup:
        places = np.reshape(points, (-1, 2)) * [_WIDTH, -_HEIGHT] + [_LEFT, _TOP + _HEIGHT]
        steps = " ".join(f"{x:.1f},{y:.1f}" for x, y in places if np.isfinite(y))
        return _LINE.format(steps, colour, width, dashes) if steps else Markup()

    parts = [_TEXT.format(_LEFT + _WIDTH / 2, _TOP + _HEIGHT + 38, "middle", x_name)]
    for at in np.linspace(0, 1, _TICKS + 1):
        y, value = _TOP + _HEIGHT * (1 - at) + 4, f"{low + at * (high - low):.2g}"
        parts += [path([at, 0, at, 1], "#e4e8ee"), path([0, at, 1, at], "#e4e8ee")]
        parts.append(_TEXT.format(_LEFT + _WIDTH * at, _TOP + _HEIGHT + 18, "middle", f"{at:.1f}"))
        parts.append(_TEXT.format(_LEFT - 6, y, "end", value))
    if mark is not None:
        parts.append(path([mark, 0, mark, 1], "#555", dashes="4"))
    legend = []
    for (name, values), colour in zip(lines.items(), _COLOURS, strict=False):
        points = np.column_stack([np.linspace(0, 1, len(values)), (values - low) / (high - low)])
        parts.append(path(points, colour, 2))
        legend.append(Markup('<b style="color:{}">&#9632;</b> {} ').format(colour, brief(name)))
    return Markup(
        '<figure><svg width="{}" height="{}">{}</svg><figcaption>{}</figcaption></figure>'
    ).format(_LEFT + _WIDTH + 16, _TOP + _HEIGHT + 46, joined(parts), joined(legend))


def matrix(counts: NDArray[np.int64], names: Sequence[str], corner: str) -> Markup:
    """Each cell is shaded by its share of its row."""
    shares = counts / counts.sum(1, keepdims=True).clip(1)

    def cell(row: int, column: int) -> Markup:
        if not counts[row, column]:
            return Markup("<td></td>")
        colour = shade(shares[row, column], row == column)
        return Markup('<td style="background:{}">{}</td>').format(colour, counts[row, column])

    head = joined(Markup("<th><span>{}</span></th>").format(brief(name)) for name in names)
    rows = (
        Markup("<tr><th>{}</th>{}</tr>").format(
            brief(name), Markup().join(cell(row, column) for column in range(len(names)))
        )
        for row, name in enumerate(names)
    )
    return scrolling_table(Markup("<tr><th>{}</th>{}</tr>").format(corner, head), rows, "matrix")
