"""A line of a YOLO label file: a class, then a box, a polygon, or a box and keypoints."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError
from detvis.sources.boxes.labels import number
from detvis.sources.listing import read_text

# Rounding puts a box a little past the edge. Pixels go far past it.
_LARGEST_FRACTION = 2
_SLACK = 0.02
_LINES_TO_TRY = 5000


class Line(NamedTuple):
    file: str
    row: int
    class_id: int
    values: list[float]


def read_lines(file: str, names: Mapping[int, str], index_file: str) -> list[Line]:
    lines = []
    for row, line in enumerate(read_text(file).splitlines(), 1):
        cells = re.split(r"\s*;\s*|,?\s+", line.strip())
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            label, *values = map(number, cells if len(cells) > 1 else line.split(","))
            if label not in names:
                raise ValueError(f"class {label:g} is not in {index_file}")
        except ValueError as error:
            raise UserError(f"{file}, line {row}: {error}.") from None
        lines.append(Line(file, row, int(label), values))
    return lines


def corners_of(values: list[float]) -> list[float]:
    if len(values) in (4, 5):  # The fifth is a confidence.
        x, y, width, height = values = values[:4]
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif len(values) >= 6 and len(values) % 2 == 0:
        corners = [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]
    else:
        raise ValueError(
            "a line is a class, then x, y, width, height or a polygon's points. For a box with "
            "keypoints after it, set data.box_format to cxcywh"
        )
    if max(values) > _LARGEST_FRACTION:
        raise ValueError("these look like pixels, and YOLO's values are fractions of the image")
    return corners


def has_keypoints(lines: Sequence[Line]) -> bool:
    """Each line has the same number of keypoints, inside the box of its first four numbers."""
    if len({len(line.values) for line in lines}) != 1 or len(lines[0].values) < 6:
        return False
    values = np.array([line.values for line in lines[:: 1 + len(lines) // _LINES_TO_TRY]])
    centres, sides, rest = values[:, None, :2], values[:, None, 2:4], values[:, 4:]
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (-1, 0, 1, 2)).all():
        return True  # Each third number says whether its point is visible.
    if rest.shape[1] % 2:
        return False

    def are_inside(points: NDArray[Any]) -> NDArray[Any]:
        is_hidden = (points <= 0).all(2)
        return np.asarray((is_hidden | (abs(points - centres) <= sides / 2 + _SLACK).all(2)).all(1))

    in_image = (abs(centres - 0.5) + sides / 2 <= 0.5 + _SLACK).all((1, 2))
    if (are_inside(rest.reshape(len(values), -1, 2)) & in_image).mean() < 0.9:
        return False
    # The width and height would be a polygon's second point, and be near its others.
    if are_inside(sides).mean() < 0.7:
        return True
    if values.shape[1] > 8:  # Turned boxes have four points.
        raise UserError(
            f"The lines of {lines[0].file} may be polygons, or boxes with keypoints. Set "
            "data.box_format to polygon for the first, or cxcywh for the second."
        )
    return False
