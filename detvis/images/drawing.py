"""Thumbnails, boxes, captions and sheets of them."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from torch import Tensor

from detvis.images.labels import Label, make_label, wrap_label

_LINE_HEIGHT = 13
_GAP = 4
_MIN_NAME_WIDTH = 110
_CELL = 34


def thumbnail(image: Tensor, side: int) -> Image.Image:
    """uint8 [H, W, 3], with its long side scaled to `side`."""
    height, width = (
        max(1, round(length * side / max(image.shape[:2]))) for length in image.shape[:2]
    )
    return Image.fromarray(image.numpy()).resize((width, height))


def with_boxes(
    image: Tensor, rows: Iterable[Sequence[float]], names: Sequence[str], side: int
) -> Image.Image:
    """Rows are x1, y1, x2, y2, score, class. A score of 1 is not shown."""
    picture, scale = thumbnail(image, side), side / max(image.shape[:2])
    pen = ImageDraw.Draw(picture)
    # The best are drawn last, so that their labels are on top.
    for *corners, score, label in sorted(rows, key=lambda row: row[4]):
        box = np.sort(np.reshape(corners, (2, 2)) * scale, axis=0).ravel().tolist()
        colour = f"hsl({int(label) * 137 % 360}, 100%, 65%)"  # The golden angle keeps hues apart.
        name = names[int(label)]
        pen.rectangle(box, outline=colour, width=2)
        lines = wrap_label(name if score == 1 else f"{name} {score:.2f}", picture.width - 4)
        width, height = max(line.width for line in lines) + 4, _LINE_HEIGHT * len(lines)
        left, top = max(0, min(box[0], picture.width - width)), max(0, box[1] - height)
        pen.rectangle((left, top, left + width, top + height), colour)
        _draw_lines(picture, lines, left + 2, top, "black")
    return picture


def captioned(
    picture: Image.Image, lines: Sequence[str], colour: str = "black", least_width: int = 0
) -> Image.Image:
    width = max(picture.width, least_width, _MIN_NAME_WIDTH)
    labels = [label for line in lines for label in wrap_label(line, width - 2)]
    tile = Image.new("RGB", (width, picture.height + _LINE_HEIGHT * len(labels)), "white")
    tile.paste(picture)
    _draw_lines(tile, labels, 1, picture.height, colour)
    return tile


def count_grid(counts: NDArray[np.int64], names: Sequence[str], corner: str) -> Image.Image:
    """A square table, each cell shaded by its share of its row."""
    labels = [make_label(name) for name in names]
    name_width = max([_MIN_NAME_WIDTH, *(label.width + 4 for label in labels)])
    side = name_width + _CELL * len(names)
    page, strip = (Image.new("RGB", (width, side), "white") for width in (side, name_width))
    for row, label in enumerate(labels):
        _draw_lines(strip, [label], 2, name_width + _CELL * row + 10, "black")
    page.paste(strip)
    page.paste(strip.transpose(Image.Transpose.ROTATE_90))
    pen, shares = ImageDraw.Draw(page), counts / counts.sum(1, keepdims=True).clip(1)
    pen.text((2, 2), corner, "grey")
    for (row, column), share in np.ndenumerate(shares):
        left, top = name_width + _CELL * column, name_width + _CELL * row
        pen.rectangle(
            (left, top, left + _CELL, top + _CELL), shade(share, row == column), "lightgrey"
        )
        pen.text((left + 4, top + 10), str(counts[row, column] or ""), "black")
    return page


def shade(share: float, is_right: bool) -> str:
    return f"hsl({210 if is_right else 10}, 80%, {100 - round(45 * share**0.5)}%)"


def sheet(tiles: Sequence[Image.Image], columns: int) -> Image.Image:
    width, height = np.max([tile.size for tile in tiles], axis=0) + _GAP
    size = (width * min(columns, len(tiles)), height * math.ceil(len(tiles) / columns))
    page = Image.new("RGB", size, "white")
    for number, tile in enumerate(tiles):
        page.paste(tile, (number % columns * width, number // columns * height))
    return page


def as_tensor(picture: Image.Image) -> Tensor:
    """uint8 [3, H, W], as TensorBoard takes it."""
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)


def _draw_lines(
    picture: Image.Image, lines: Sequence[Label], left: float, top: float, colour: str
) -> None:
    pen = ImageDraw.Draw(picture)
    for index, line in enumerate(lines):
        pen.text((left, top + _LINE_HEIGHT * index), line.text, colour, line.font)
