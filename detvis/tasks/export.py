"""A model for use without detvis: a stock module, and its ONNX graph."""

import inspect
import io
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from detvis.errors import UserError, first_line, import_extra
from detvis.images.windows import Window, compute_thresholds
from detvis.nn.model_folder import Saved
from detvis.nn.weights import load_into, without_prefix

TOLERANCE = 2e-3
_OPSET = 17


def _is_close(found: list[Any], expected: Tensor) -> bool:
    limit = TOLERANCE * max(1.0, float(expected.abs().max()))
    return found[0].shape == expected.shape and np.allclose(found[0], expected, rtol=0, atol=limit)


class OnnxGraph(NamedTuple):
    module: nn.Module
    # Inputs by name. The first is traced, and all are run in PyTorch and in onnxruntime.
    samples: list[dict[str, Tensor]]
    # The axes whose size may vary: of the first input, and of each output.
    input_axes: dict[int, str]
    outputs: dict[str, dict[int, str]]
    agree: Callable[[list[Any], Any], bool] = _is_close
    optional_inputs: Mapping[str, float] = {}
    # From the onnx module and this graph, where one trace does not do.
    assemble: Callable[[Any, Any], Any] | None = None

    def checked_bytes(self) -> bytes:
        onnx, runtime = (import_extra(name, "--format onnx") for name in ("onnx", "onnxruntime"))
        model = self._model(onnx)
        for name, default in self.optional_inputs.items():
            value = onnx.numpy_helper.from_array(np.array(default, np.float32), name)
            model.graph.initializer.append(value)
        content: bytes = model.SerializeToString()
        options = runtime.SessionOptions()
        options.log_severity_level = 3
        session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        for sample in self.samples:
            found = session.run(None, {name: value.numpy() for name, value in sample.items()})
            with torch.no_grad():
                expected = self.module(*sample.values())
            if not self.agree(found, expected):
                raise UserError("onnxruntime's results differ from PyTorch's. Use --format torch.")
        return content

    def _model(self, onnx: Any) -> Any:
        if self.assemble:
            return self.assemble(onnx, self)
        axes = {next(iter(self.samples[0])): self.input_axes} | self.outputs
        return traced(onnx, self.module, self.samples[0], list(self.outputs), axes)


def traced(
    onnx: Any,
    module: nn.Module,
    inputs: Mapping[str, Tensor],
    outputs: list[str],
    axes: Mapping[str, Mapping[int, str]],
) -> Any:
    # torchvision's detectors are written for the tracing exporter, the only one in older torch.
    has_choice = "dynamo" in inspect.signature(torch.onnx.export).parameters
    options: dict[str, Any] = {"dynamo": False} if has_choice else {}
    file: Any = io.BytesIO()
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                tuple(inputs.values()),
                file,
                input_names=list(inputs),
                output_names=outputs,
                dynamic_axes=axes,
                opset_version=_OPSET,
                **options,
            )
    except RuntimeError as error:
        raise UserError(
            f"PyTorch cannot put this model in ONNX: {first_line(error)}. Use --format torch."
        ) from None
    return onnx.load_from_string(file.getvalue())


class Export(NamedTuple):
    module: nn.Module
    left_to_user: str
    onnx: OnnxGraph | None = None
    # A file of `detvis.stock`, whose `build` takes `arguments`.
    builder: ModuleType | None = None
    arguments: Mapping[str, Any] = {}
    # A library's own call for the same module, where there is one.
    equivalent: str | None = None
    # More for the JSON file beside the model.
    facts: Mapping[str, Any] = {}
    # A file of `detvis.stock` that runs the model on large images, for either format.
    tiling: ModuleType | None = None


def describe_decoding(window: Window | None) -> tuple[str, dict[str, Any]]:
    """Return the steps from a file to 8-bit levels, and the JSON fields that they refer to."""
    text = (
        "Apply the EXIF orientation. Convert values of over 8 bits to 8-bit levels by {}. "
        "Composite transparency on white."
    )
    if not window:
        shift = "values >> (B - 8), with the least B of 8, 10, 12, 14 and 16 that holds them all"
        return text.format(shift), {}
    lookup = "numpy.searchsorted(intensity_thresholds, values, side='right')"
    return text.format(lookup), {"intensity_thresholds": compute_thresholds(window).tolist()}


def stock_module(builder: Any, arguments: Mapping[str, Any], saved: Saved, prefix: str = "") -> Any:
    module = builder.build(**arguments)
    load_into(module, without_prefix(prefix, saved.weights), saved.origin)
    return module


def sample_images(*shape: int) -> Tensor:
    """[N, C, H, W] with patches of colour, in 0 to 1."""
    coarse = torch.rand(*shape[:2], 7, 7, generator=torch.Generator().manual_seed(sum(shape)))
    images: Tensor = F.interpolate(coarse, shape[2:], mode="bicubic").clamp(0, 1)
    return images
