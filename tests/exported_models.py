"""Exports a model in each format, and runs the exported files without detvis."""

import json
import runpy

import pytest
import torch

import detvis
from tests.support import optional

onnxruntime = optional("onnxruntime")


def in_torch(run, out, **options):
    file, code, *_, description = detvis.export(run, "torch", out / "m.pt", **options).files
    assert "import detvis" not in code.read_text() and "from detvis" not in code.read_text()
    model = runpy.run_path(code)["build"](**json.loads(description.read_text())["arguments"])
    model.load_state_dict(torch.load(file, weights_only=True), strict=True)

    def call(x):
        with torch.no_grad():
            if x.dim() == 4:
                return [model(x).numpy()]
            (found,) = model([x])
            return [found[name].numpy() for name in ("boxes", "scores", "labels")]

    return call


def in_onnx(run, out, **options):
    file, *_ = detvis.export(run, "onnx", out / "m.onnx", **options).files
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    (only,) = session.get_inputs()

    def call(x):
        if x.dim() == 4:
            return session.run(None, {only.name: x.numpy()})
        found = session.run(None, {"images": x[None].numpy()})
        return [column[found[2] >= 0] for column in found]

    return call


formats = pytest.mark.parametrize("exported", [in_torch, in_onnx])
