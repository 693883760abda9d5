"""How a saved detector is asked to predict."""

from typing import Annotated, Literal

from pydantic import Field

from detvis.settings import MAX_DETECTIONS, AnyCase, ImageSide, Section, Share


class DetectorOptions(Section):
    threshold: AnyCase[Literal["best"]] | Share | None = None
    nms_iou: Share | None = None
    agnostic_nms: bool | None = None
    max_detections: Annotated[int, Field(ge=1, le=MAX_DETECTIONS)] | None = None
    input_size: ImageSide | None = None
    tiles: bool | None = None
    tile_size: ImageSide | None = None
