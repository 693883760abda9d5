"""torchvision's detector as an ONNX graph that takes any number of images.

Traced whole, its loops over the images would fix their number. So the backbone is traced for a
batch, the rest for one image, and an ONNX `Scan` runs the rest on each.
"""

from collections.abc import Mapping
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detvis.tasks.detection.postprocess import MIN_SCORE
from detvis.tasks.export import TOLERANCE, OnnxGraph, sample_images, traced

_OUTPUTS = ("boxes", "scores", "labels")
_DETECTIONS_COMPARED = 20


def detector_graph(model: Any, side: int) -> OnnxGraph:
    shapes = [(2, side * 5 // 4, side * 3 // 2), (1, side * 2, side * 5 // 4)]
    shapes.append((3, side // 2, side * 3 // 4))
    # The lowest score is an input, so that the check can use 0.
    samples = [
        {
            "images": sample_images(count, 3, *size),
            "min_score": torch.tensor(0.0),
            "resize_enabled": torch.tensor(float(index < 2)),
        }
        for index, (count, *size) in enumerate(shapes)
    ]
    return OnnxGraph(
        _Padded(model).eval(),
        samples,
        {0: "batch", 2: "height", 3: "width"},
        {name: {0: "batch"} for name in _OUTPUTS},
        _same_detections,
        {"min_score": MIN_SCORE, "resize_enabled": 1},
        _scanned,
    )


def get_row_limit(model: Any) -> int:
    head = getattr(model, "roi_heads", model)
    return int(model.transform.nms[1] if model.transform.nms else head.detections_per_img)


class _Padded(nn.Module):
    """The stock module, with as many rows for each image as it may find."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, min_score: Tensor, resize: Tensor) -> tuple[Tensor, ...]:
        rows = [self.of_one(image, min_score, resize) for image in images]
        return tuple(map(torch.stack, zip(*rows, strict=True)))

    def of_one(self, image: Tensor, min_score: Tensor, resize: Tensor) -> tuple[Tensor, ...]:
        self.model.transform.resize_enabled = resize
        getattr(self.model, "roi_heads", self.model).score_thresh = min_score
        most = get_row_limit(self.model)
        (found,) = self.model([image])
        spare = torch.zeros(most, 4), torch.zeros(most), torch.full([most], -1)
        return tuple(torch.cat([found[k], x])[:most] for k, x in zip(_OUTPUTS, spare, strict=True))


class _Backbone(_Padded):
    def forward(self, images: Tensor, resize: Tensor) -> Any:  # type: ignore[override]
        transform = self.model.transform
        transform.resize_enabled = resize
        # Its resizing and padding take one image, with any number of channels.
        planes, _ = transform.resize(transform.normalize(images).flatten(0, 1))
        below, right = (-planes.shape[axis] % transform.size_divisible for axis in (1, 2))
        planes = F.pad(planes, (0, right, 0, below))
        return self.model.backbone(planes.reshape(-1, 3, *planes.shape[1:]))


class _Rest(_Padded):
    def __init__(self, model: Any, levels: list[str]) -> None:
        super().__init__(model)
        self.levels = levels

    def forward(
        self, image: Tensor, min_score: Tensor, resize: Tensor, *maps: Tensor
    ) -> tuple[Tensor, ...]:
        features = {level: x[None] for level, x in zip(self.levels, maps, strict=True)}
        with mock.patch.object(self.model.backbone, "forward", lambda _: features):
            return self.of_one(image, min_score, resize)


def _scanned(onnx: Any, graph: OnnxGraph) -> Any:
    model, sample = graph.module.model, graph.samples[0]
    backbone, most = _Backbone(model).eval(), get_row_limit(model)
    inputs = {name: sample[name] for name in ("images", "resize_enabled")}
    with torch.no_grad():
        features: Mapping[str, Tensor] = backbone(*inputs.values())
    maps = {f"map_{level}": x for level, x in features.items()}
    axes = {name: {0: "batch", 2: f"{name}_rows", 3: f"{name}_columns"} for name in maps}
    axes["images"] = graph.input_axes
    whole = traced(onnx, backbone, inputs, list(maps), axes)
    # Names must differ between the two graphs.
    whole = onnx.compose.add_prefix(whole, "backbone", rename_inputs=False, rename_outputs=False)

    inputs = {"one_image": sample["images"][0], "min_score": sample["min_score"]}
    inputs["resize_enabled"] = sample["resize_enabled"]
    inputs |= {f"one_{name}": x[0] for name, x in maps.items()}
    axes = {name: {1: f"{name}_rows", 2: f"{name}_columns"} for name in inputs if inputs[name].ndim}
    outputs = [f"one_{name}" for name in _OUTPUTS]
    body = traced(onnx, _Rest(model, list(features)).eval(), inputs, outputs, axes).graph
    whole.graph.input.append(body.input.pop(1))
    del body.input[1]  # The body reads `resize_enabled` from the outer graph too.
    scanned = [name.name.removeprefix("one_") for name in body.input[1:]]
    scan = onnx.helper.make_node(
        "Scan", ["images", *scanned], _OUTPUTS, body=body, num_scan_inputs=len(body.input)
    )
    whole.graph.node.append(scan)
    del whole.graph.output[:]
    for name, one, rest in zip(_OUTPUTS, body.output, ([4], [], []), strict=True):
        kind, shape = one.type.tensor_type.elem_type, ["batch", most, *rest]
        whole.graph.output.append(onnx.helper.make_tensor_value_info(name, kind, shape))
    return whole


def _same_detections(found: list[Any], expected: tuple[Tensor, ...]) -> bool:
    """Rounding can swap near ties and change the result of NMS, so a few may be missing."""
    rows, wanted = (
        np.dstack([np.asarray(boxes) / 100, scores, labels])
        for boxes, scores, labels in (found, expected)
    )
    if rows.shape != wanted.shape:
        return False
    wanted = wanted[:, :_DETECTIONS_COMPARED]
    gaps, is_real = np.abs(wanted[:, :, None] - rows[:, None]).max(3).min(2), wanted[..., 5] >= 0
    return bool(is_real.any() and (gaps[is_real] < TOLERANCE).mean() >= 0.8)
