"""Detectors on timm's models, and on starts from the hub."""

import pytest
import safetensors.torch
import timm
import torch
from torchvision.transforms.functional import to_tensor

import detvis
from detvis import UserError
from detvis.nn.model_folder import write_model
from detvis.nn.weights import read_pretrained
from detvis.stock.detectors import TimmBody
from detvis.tasks.detection.task import FASTER_RCNN, RETINANET
from tests.exported_models import formats
from tests.support import initialised_network, new_network

SMALL = {"global_batch_size": 1, "head_channels": 64, "min_size": 64, "max_size": 160}


def started(task=RETINANET, **keys):
    return initialised_network(task, task.schema.hparams(**SMALL | keys), "ab")


@pytest.mark.parametrize(
    ("pretrained", "backbone", "mean"),
    [
        ("timm/resnet18.a1_in1k", "resnet18", 0.485),
        ("timm/resnet34.ra4_e3600_r224_in1k", "resnet34.ra4_e3600_r224_in1k", 0.5),
        ("timm/test_convnext.r160_in1k", "test_convnext.r160_in1k", 0.5),
        ("facebook/detr-resnet-50", "resnet50", 0.485),
    ],
)
def test_the_backbone_and_its_mean_follow_from_the_weights(pretrained, backbone, mean):
    hparams = RETINANET.schema.hparams(**SMALL, pretrained=pretrained)
    network, description = new_network(RETINANET, hparams, "ab")

    assert description.architecture["backbone"] == backbone
    assert description.preprocessing["mean"][0] == mean == pytest.approx(network.mean[0] / 255)


@pytest.mark.parametrize(
    "name",
    [
        "test_efficientnet",
        "test_convnext",
        "test_resnet",
        "mobilenetv3_large_100",
        "swin_tiny_patch4_window7_224",
    ],
)
def test_timms_weights_give_timms_maps(name, tmp_path):
    donor, file = timm.create_model(name).eval(), tmp_path / "weights.safetensors"
    for name_of_value, value in donor.named_buffers():
        if name_of_value.endswith(("running_mean", "running_var")):
            value.add_(0.2 * torch.rand_like(value))
    safetensors.torch.save_file(donor.state_dict(), file)
    body = started(backbone=name, pretrained=str(file))[0].backbone.body
    images = torch.randn(1, 3, 224, 224)

    last = donor.forward_intermediates(images, intermediates_only=True)[-1].permute(0, 2, 3, 1)
    expected = torch.layer_norm(last, last.shape[3:]).permute(0, 3, 1, 2)
    torch.testing.assert_close(body(images)["2"], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "vit_tiny_patch16_224"])
def test_every_weight_that_trains_gets_a_gradient(name):
    counts = []
    for stages in (0, 1, 3, 5):
        network, _ = started(backbone=name, trainable_stages=stages)
        images = torch.randint(256, (1, 64, 96, 3), dtype=torch.uint8)
        trained = [weight for weight in network.parameters() if weight.requires_grad]
        torch.autograd.grad(sum(part.sum() for part in network.probe(images)), trained)
        counts.append(sum(weight.requires_grad for weight in network.backbone.body.parameters()))

    assert 0 == counts[0] < counts[1] < counts[2] < counts[3]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"backbone": "convnext_tony"}, "Did you mean convnext_tiny"),
        ({"backbone": "mixer_s32_224"}, "does not give feature maps"),
        ({"backbone": "test_convnext", "pretrained": "timm/resnet18.a1_in1k"}, "to resnet18"),
    ],
)
def test_a_backbone_that_cannot_serve_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        started(**keys)


def test_detrs_backbone_is_taken():
    name = "facebook/detr-resnet-50"
    theirs = read_pretrained(name, None)["model.backbone.conv_encoder.model.layer3.2.conv2.weight"]

    assert started(pretrained=name)[0].backbone.body.layer3[2].conv2.weight.equal(theirs)


def test_dinov2s_weights_are_taken():
    name, layer = "facebook/dinov2-small", "encoder.layer.7"
    theirs, block = (
        read_pretrained(name, None),
        started(pretrained=name)[0].backbone.body.model.blocks[7],
    )

    for part, weight in zip(("query", "key", "value"), block.attn.qkv.weight.chunk(3), strict=True):
        assert weight.equal(theirs[f"{layer}.attention.attention.{part}.weight"])
    assert block.ls2.gamma.equal(theirs[f"{layer}.layer_scale2.lambda1"])
    assert not block.ls2.gamma.requires_grad


def test_a_vision_transformers_tokens_are_timms():
    body, images = TimmBody("vit_tiny_patch16_224", "frozen").eval(), torch.randn(1, 3, 224, 224)

    (last,) = body.model.forward_intermediates(images, 1, intermediates_only=True)
    expected = torch.layer_norm(last.permute(0, 2, 3, 1), [192]).permute(0, 3, 1, 2)
    torch.testing.assert_close(body(images)["3"], torch.nn.functional.avg_pool2d(expected, 2))


@formats
@pytest.mark.parametrize(
    ("task", "keys"),
    [
        (RETINANET, {"backbone": "test_convnext", "anchors_per_cell": 1}),
        (RETINANET, {"backbone": "vit_tiny_patch16_224"}),
        (FASTER_RCNN, {"backbone": "test_efficientnet", "norm": "frozen", "proposals": 100}),
        (RETINANET, {"backbone": "resnet18", "box_voting": True}),
        (FASTER_RCNN, {"backbone": "resnet18", "box_voting": True, "proposals": 100}),
    ],
)
def test_they_export(task, keys, exported, tmp_path):
    torch.manual_seed(0)
    network, description = started(task, **keys)
    if task is RETINANET:  # Scores that differ, above the least that is kept.
        torch.nn.init.zeros_(network.head.classification_head.cls_logits.bias)
    write_model(tmp_path / "model", description, network.state_dict())
    # Every random score passes the threshold, so by default `load` would raise the export's limits.
    ours, theirs = detvis.load(tmp_path, max_detections=3), exported(tmp_path, tmp_path)

    for shape in ((64, 128, 3), (96, 64, 3)):
        pixels = torch.randint(256, shape, dtype=torch.uint8).numpy()
        found, (boxes, scores, _) = ours(pixels), theirs(to_tensor(pixels))
        assert scores[:3] == pytest.approx(found.scores[:3], abs=1e-4)
        assert boxes[0] == pytest.approx(found.boxes[0], abs=0.01)
