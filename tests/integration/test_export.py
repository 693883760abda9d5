"""An exported model gives detvis's predictions, with no detvis in it."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from torchvision.transforms.functional import to_tensor

import detvis
from detvis import UserError
from detvis.nn.model_folder import write_model
from detvis.tasks.classification.crops import prepare_for_inference
from detvis.tasks.detection.task import FASTER_RCNN, RETINANET
from detvis.tasks.export import OnnxGraph
from tests.exported_models import formats, in_onnx, in_torch
from tests.support import new_network, optional
from tests.translators import PROJECTED, random_model


@formats
@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_a_detector(model, exported, trained, boxes, tmp_path):
    run = trained(model).folder.path
    ours, theirs = detvis.load(run), exported(run, tmp_path)

    for size in [(96, 64), (64, 128), (50, 40), (192, 128)]:
        image = Image.open(boxes / "val/val_00002.jpg").resize(size)
        found, (corners, scores, labels) = ours(image), theirs(to_tensor(image))

        assert len(found.rows) > 3
        # detvis resizes in 8 bits, and torchvision in floats.
        rough = size[1] != 64 and size[0] != 64
        rows = np.column_stack([corners / 100, scores, labels - (model == "faster_rcnn")])
        gaps = np.abs(found.rows[:3, None] / [100, 100, 100, 100, 1, 1] - rows).max(2).min(1)
        assert gaps.max() < (0.02 if rough else 1e-4)
        assert rough or len(scores) == len(found.rows)


@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_an_onnx_detector_takes_a_batch(model, trained, boxes, tmp_path):
    run = trained(model).folder.path
    files = sorted(boxes.glob("val/*.jpg"))[:5]
    images = [Image.open(file).resize((96, 64)) for file in files]

    corners, scores, labels = in_onnx(run, tmp_path)(torch.stack(list(map(to_tensor, images))))

    optional("onnx").checker.check_model(tmp_path / "m.onnx")
    ours = detvis.load(run)
    assert json.loads((tmp_path / "m.onnx.json").read_text())["threshold"] == ours.threshold
    for number, found in enumerate(ours.stream(images)):
        count = len(found.rows)
        assert scores[number, :count] == pytest.approx(found.scores, abs=1e-4)
        assert corners[number, 0] == pytest.approx(found.boxes[0], abs=0.01)
        assert (labels[number, count:] == -1).all() and not scores[number, count:].any()


@formats
def test_a_classifier(exported, trained, tmp_path):
    run = trained("classifier").folder.path
    ours, pixels = detvis.load(run), torch.randint(256, (70, 90, 3), dtype=torch.uint8)
    steps = ours.description.preprocessing
    x = (prepare_for_inference(pixels, steps) / 255 - torch.tensor(steps["mean"])) / torch.tensor(
        steps["std"]
    )

    (logits,) = exported(run, tmp_path)(x.permute(2, 0, 1)[None].contiguous())

    assert logits[0] == pytest.approx(ours(pixels.numpy()).logits.numpy(), abs=1e-4)


@formats
@pytest.mark.parametrize("direction", ["AB", "BA"])
@pytest.mark.parametrize("is_projected", [False, True])
def test_a_generator(is_projected, direction, exported, trained, tmp_path):
    run = trained("cyclegan").folder.path
    if is_projected:
        run = random_model(tmp_path, **PROJECTED)
    pixels = torch.randint(256, (36, 52, 3), dtype=torch.uint8)

    (made,) = exported(run, tmp_path, direction=direction)(
        pixels.permute(2, 0, 1)[None] / 127.5 - 1
    )

    ours = np.array(detvis.load(run, direction=direction)(pixels.numpy()))
    assert np.abs((made[0].transpose(1, 2, 0) + 1) * 127.5 - ours).max() < 0.51


@pytest.mark.parametrize(
    ("task", "keys"),
    [
        (RETINANET, {}),
        (FASTER_RCNN, {"version": "v1"}),
        (FASTER_RCNN, {"version": "v2"}),
    ],
)
def test_a_full_size_detector_loads_into_torchvisions_own(task, keys, tmp_path):
    hparams = task.schema.hparams(global_batch_size=1, norm="frozen", **keys)
    network, description = new_network(task, hparams, "ab")
    write_model(tmp_path / "model", description, network.state_dict())

    result = detvis.export(tmp_path, "torch", tmp_path / "m.pt")

    stock = eval(result.description["same_as"], {"torchvision": torchvision})
    stock.load_state_dict(torch.load(tmp_path / "m.pt"), strict=True)
    assert all(stock.state_dict()[k].equal(v) for k, v in network.state_dict().items())


def test_a_fine_tuned_classifier_loads_into_timms_own(classifier, tmp_path):
    run = classifier.train(tmp_path / "run", norm="frozen", max_batches=1).folder.path

    result = detvis.export(run, "torch", tmp_path / "m.pt")

    stock = eval(result.description["same_as"], {"timm": timm})
    assert not any(stock.load_state_dict(torch.load(tmp_path / "m.pt"), strict=True))


@pytest.mark.parametrize("model", ["retinanet", "classifier"])
def test_a_graph_that_differs_is_not_written(model, trained, tmp_path, monkeypatch):
    def trace_then_change(graph, onnx):
        traced = trace(graph, onnx)
        [*graph.module.parameters()][-1].data += 0.5
        return traced

    trace = OnnxGraph._model
    monkeypatch.setattr(OnnxGraph, "_model", trace_then_change)
    with pytest.raises(UserError, match="differ from PyTorch's"):
        detvis.export(trained(model).folder.path, "onnx", tmp_path / "m.onnx")
    assert not (tmp_path / "m.onnx").exists()


def test_an_export_replaces_only_an_earlier_one(trained, tmp_path):
    run = trained("cyclegan").folder
    for _ in range(2):
        detvis.export(run.path, "torch", tmp_path / "g.safetensors")
    with pytest.raises(UserError, match="is not as detvis wrote it"):
        detvis.export(run.path, "torch", run.model / "model.safetensors")


WINDOW = [100, 900, 1400, 60_000]


def convert_to_levels(values, description):
    """Follow the instructions for values of over 8 bits."""
    assert "searchsorted(intensity_thresholds, values, side='right')" in description["left_to_you"]
    return np.searchsorted(description["intensity_thresholds"], values, side="right")


@formats
@pytest.mark.parametrize("networks", ["post", "light"])
def test_export_instructions_reproduce_a_16_bit_translation(networks, exported, tmp_path):
    preprocessing = {"height": 32, "width": 32, "intensity_window": {"A": WINDOW, "B": [20, 4000]}}
    preprocessing["domains"] = {"B": {"is_deep": True, "is_grey": True}}
    model = random_model(tmp_path, preprocessing=preprocessing, networks=networks)
    run_export = exported(model, tmp_path)
    description = json.loads(next(tmp_path.glob("m.*.json")).read_text())

    for shape in [(150, 401), (13, 9), (32, 45)]:
        values = np.random.default_rng(0).integers(800, 1600, shape, np.uint16)
        images = torch.from_numpy(convert_to_levels(values, description)).float() / 127.5 - 1
        (translated,) = run_export(images.expand(1, 3, -1, -1).contiguous())
        levels = ((translated[0] + 1) * 127.5).mean(0)
        output = np.interp(levels, range(256), description["output_values"])

        assert np.abs(output - np.array(detvis.load(model)(values))).max() < 1


def test_export_instructions_reproduce_detections_through_a_window(trained, boxes, tmp_path):
    model = shutil.copytree(trained("retinanet").folder.model, tmp_path / "model")
    fields = json.loads((model / "model.json").read_text())
    fields["preprocessing"]["intensity_window"] = WINDOW
    (model / "model.json").write_text(json.dumps(fields))
    image = Image.open(boxes / "val/val_00002.jpg").resize((96, 64))
    values = 880 + 3 * np.array(image, np.uint16)

    run_export = in_torch(model, tmp_path)
    levels = convert_to_levels(values, json.loads((tmp_path / "m.pt.json").read_text()))
    _, scores, _ = run_export(to_tensor(levels.astype(np.uint8)))

    assert len(scores) > 3
    assert scores == pytest.approx(detvis.load(model)(values).scores, abs=1e-4)
