"""The fast RetinaNet computes what torchvision's does."""

from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn
from torchvision.models.detection import retinanet_resnet50_fpn_v2
from torchvision.models.detection._utils import Matcher
from torchvision.ops import box_iou

from detvis import UserError
from detvis.nn.model_folder import write_model
from detvis.settings import RetinaNetHyperparameters
from detvis.tasks.detection.anchors import anchor_grid, assign
from detvis.tasks.detection.postprocess import in_original_pixels
from detvis.tasks.detection.retinanet import LAYOUT, RetinaNet, RetinaNetArchitecture
from detvis.tasks.detection.retinanet_loss import MATCHINGS
from detvis.tasks.detection.task import RETINANET
from detvis.training.optimizers import build_optimizer
from tests.detectors import (
    CLASSES,
    SIZES_AND_BOXES,
    batch_both_ways,
    differing,
    like_trained,
    random_boxes,
)
from tests.support import flat, initialised_network, relative_error


def both_networks(norm):
    torch.manual_seed(0)
    stock = retinanet_resnet50_fpn_v2(num_classes=CLASSES, min_size=160)
    like_trained(stock, norm)
    ours = RetinaNet(RetinaNetArchitecture(CLASSES, norm=norm))
    ours.load_state_dict(stock.state_dict())
    ours.to(memory_format=torch.channels_last)
    return ours, stock


@pytest.fixture
def trial(retinanet, tmp_path):
    with retinanet.trial(tmp_path) as started:
        yield started


def gradients_both_ways(trial, ours, stock, contents, dtype):
    """Through the trial's own `compute_losses`. The losses are compared on the way."""
    batch, images, targets = batch_both_ways(contents, (160, 224))
    trial.network = trial.model = ours.to(dtype)
    losses = trial.compute_losses(batch)
    expected = stock.to(dtype)([image.to(dtype) for image in images], targets)
    losses["loss"].backward()
    sum(expected.values()).backward()

    close = partial(torch.testing.assert_close, rtol=1e-5, atol=0)
    close(losses["loss_classification"], expected["classification"])
    close(losses["loss_regression"], expected["bbox_regression"])
    names = [name for name, _ in ours.named_parameters()]
    return [[network.get_parameter(name).grad for name in names] for network in (ours, stock)]


@pytest.mark.parametrize(
    ("norm", "contents"),
    [("frozen", SIZES_AND_BOXES), ("batch", SIZES_AND_BOXES), ("frozen", [((160, 224), 0)])],
    ids=["frozen", "batch", "no objects"],
)
@pytest.mark.parametrize(("smooth", "tolerance"), [(False, 1e-2), (True, 1e-4)])
def test_loss_and_gradients_match_torchvision_in_fp32(trial, norm, contents, smooth, tolerance):
    """Rounding flips a few ReLUs, and each flip moves a gradient far more than rounding does.

    So the sharp comparison is made with a smooth function in their place, in both networks.
    """
    networks = both_networks(norm)
    for network in networks:
        for layer in network.modules():
            if smooth and isinstance(layer, nn.ReLU):
                layer.forward = nn.functional.silu

    ours, expected = gradients_both_ways(trial, *networks, contents, torch.float32)

    assert relative_error(flat(ours), flat(expected)) < tolerance


@pytest.mark.parametrize("norm", ["frozen", "batch"])
def test_every_gradient_matches_torchvision_in_fp64(trial, norm):
    ours, stock = both_networks(norm)
    # Our constants and both sides' images and boxes start as float32, which sets the tolerance.
    for pair in zip(
        *gradients_both_ways(trial, ours, stock, SIZES_AND_BOXES[::2], torch.float64), strict=True
    ):
        assert relative_error(*pair) < 1e-5


def test_detections_match_torchvision_which_loads_our_weights():
    ours, stock = both_networks("frozen")
    nn.init.constant_(ours.head.classification_head.cls_logits.bias, -3)
    stock.load_state_dict(ours.state_dict())
    batch, images, _ = batch_both_ways([((160, 200), 0)], (160, 224))

    with torch.no_grad():
        (expected,) = stock.double().eval()([images[0].double()])
        rows = ours.double().detect(batch.images, batch.sizes)
    (found,) = in_original_pixels(rows, batch.sizes, [(320, 600)])

    assert len(found) == 300
    scaled = expected["boxes"] * torch.tensor([3, 2, 3, 2])
    torch.testing.assert_close(found[:, :4], scaled, atol=1e-3, rtol=0)
    torch.testing.assert_close(found[:, 4], expected["scores"], atol=1e-6, rtol=0)
    assert found[:, 5].tolist() == expected["labels"].tolist()


@pytest.mark.parametrize("seed", range(5))
def test_matching_agrees_with_torchvision_where_overlaps_tie(seed):
    torch.manual_seed(seed)
    anchors = anchor_grid(96, 160, LAYOUT, 32, torch.device("cpu")).boxes
    boxes = (random_boxes(35, 96, 160) / 2).round() * 2 + torch.tensor([0, 0, 1, 1])
    boxes[20:25] = boxes[:5]
    padded = torch.cat([boxes, torch.zeros(3, 4)])

    ours = assign(anchors, padded[None], torch.arange(38)[None], MATCHINGS["iou"]).labels[0]

    assert ours.equal(Matcher(0.5, 0.4, allow_low_quality_matches=True)(box_iou(boxes, anchors)))


def small(classes="ab", **keys):
    hparams = RetinaNetHyperparameters(
        **{"global_batch_size": 1, "backbone": "resnet18", "head_channels": 64} | keys
    )
    return *initialised_network(RETINANET, hparams, classes), hparams


def test_an_imagenet_backbone_loads_from_a_file_with_early_stages_frozen(tmp_path):
    from torchvision.models import resnet18

    resnet = resnet18()
    safetensors.torch.save_file(resnet.state_dict(), tmp_path / "resnet.safetensors")
    network, _, hparams = small(pretrained=str(tmp_path / "resnet.safetensors"))

    assert hparams.norm == "frozen"
    assert not differing(network.backbone.body, resnet)
    frozen = {
        name.split(".")[2]
        for name, weight in network.named_parameters()
        if not weight.requires_grad
    }
    assert frozen == {"conv1", "layer1"}
    with pytest.raises(UserError, match=r"are for resnet18.*hyperparameters\.backbone"):
        small(pretrained=str(tmp_path / "resnet.safetensors"), backbone="resnet34")


def test_coco_weights_load_with_a_new_class_head(tmp_path):
    stock = retinanet_resnet50_fpn_v2(num_classes=91)
    torch.save(stock.state_dict(), tmp_path / "coco.pth")

    network, *_ = small(
        pretrained=str(tmp_path / "coco.pth"), backbone="resnet50", head_channels=256
    )

    assert differing(network, stock) == {
        RetinaNet.class_head + "weight",
        RetinaNet.class_head + "bias",
    }


def test_init_from_keeps_the_class_head_only_for_the_same_classes(tmp_path):
    source, description, _ = small("ab")
    write_model(tmp_path / "model", description, source.state_dict())

    assert not differing(small("ab", init_from=str(tmp_path))[0], source)
    assert differing(small("ba", init_from=str(tmp_path))[0], source) == {
        RetinaNet.class_head + "weight"
    }
    with pytest.raises(UserError, match="has anchor_size 32, and this config has 16"):
        small(init_from=str(tmp_path), anchor_size=16)


class Payload:
    def __reduce__(self):
        return exec, ("raise SystemExit('the file was executed')",)


def test_a_weights_file_is_never_executed(tmp_path):
    torch.save({"conv1.weight": Payload()}, tmp_path / "weights.pth")
    with pytest.raises(UserError, match="not a file of plain tensors"):
        small(pretrained=str(tmp_path / "weights.pth"))


@pytest.mark.parametrize(("optimizer", "decay_of_norms"), [("adamw", 0), ("sgd", 1e-4)])
def test_weight_decay_follows_the_published_recipes(optimizer, decay_of_norms):
    network, _, hparams = small(optimizer=optimizer)
    groups = build_optimizer(network, hparams, fused=False).param_groups
    decay = {weight: group["weight_decay"] for group in groups for weight in group["params"]}

    assert decay.keys() == set(network.parameters())
    assert decay[network.backbone.body.bn1.weight] == decay_of_norms
    assert decay[network.backbone.body.conv1.weight] == hparams.weight_decay
