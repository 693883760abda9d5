"""Images in the page. Boxes and their labels lie over them as vectors, so any name shows."""

import base64
import io
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from markupsafe import Markup
from torch import Tensor

from detvis.images.drawing import thumbnail
from detvis.report.page import joined
from detvis.system.text import brief

# They differ for colour-blind readers too.
BLUE, GREEN, RED, YELLOW = "#56b4e9", "#00d89e", "#ff5a3c", "#f0e442"
_MOST_BOXES = 1000
_MOST_LABELS = 25
_BOX = Markup(
    '<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="transparent" stroke="{}" '
    'stroke-width="1.5"><title>{}</title></rect>'
)
_LABEL = Markup(
    '<text x="{:.1f}" y="{:.1f}" fill="{}" font-size="12" stroke="black" stroke-width="2.5" '
    'paint-order="stroke" pointer-events="none">{}</text>'
)


class Box(NamedTuple):
    corners: Sequence[float]  # x1, y1, x2, y2 in the image's pixels
    colour: str
    label: str
    # The others' labels show under the mouse.
    is_labelled: bool = True


def picture(image: Tensor, side: int, *layers: Sequence[Box]) -> Markup:
    """uint8 [H, W, C] with `side` as its long side, once for each list of boxes."""
    small, scale = thumbnail(image.expand(-1, -1, 3), side), side / max(image.shape[:2])
    small.save(content := io.BytesIO(), "JPEG", quality=85)
    svg = Markup(
        '<svg width="{0}" viewBox="0 0 {0} {1}">'
        '<image width="{0}" height="{1}" href="data:image/jpeg;base64,{2}"/>{3}</svg>'
    )
    encoded = base64.b64encode(content.getvalue()).decode()
    return joined(
        svg.format(*small.size, encoded, _drawn(boxes, scale)) for boxes in layers or [()]
    )


def _drawn(boxes: Sequence[Box], scale: float) -> Markup:
    frames, labels = [], []
    for box in boxes[:_MOST_BOXES]:
        x1, y1, x2, y2 = (value * scale for value in box.corners)
        frames.append(_BOX.format(x1, y1, x2 - x1, y2 - y1, box.colour, brief(box.label)))
        if box.is_labelled:
            # A detection's label is below, so that it does not hide that of the true box.
            y = y2 - 3 if box.colour == RED else max(y1 - 3, 11)
            labels.append(_LABEL.format(max(x1, 0) + 2, y, box.colour, brief(box.label)))
    return joined([*frames, *(labels if len(labels) <= _MOST_LABELS else [])])


def figure(pictures: Iterable[Markup], caption: Sequence[str]) -> Markup:
    lines = Markup("<br>").join(map(brief, caption))
    return Markup("<figure>{}<figcaption>{}</figcaption></figure>").format(joined(pictures), lines)
