"""The fast Faster R-CNN computes what torchvision's does."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torchvision.models import detection
from torchvision.ops import MultiScaleRoIAlign

from detvis.settings import FasterRCNNHyperparameters
from detvis.tasks.detection.anchors import BACKGROUND, IGNORED, AnchorTargets
from detvis.tasks.detection.faster_rcnn import FasterRCNN, FasterRCNNArchitecture
from detvis.tasks.detection.faster_rcnn_loss import faster_rcnn_losses
from detvis.tasks.detection.pooling import Pyramid
from detvis.tasks.detection.proposals import random_keys, sample_boxes
from detvis.tasks.detection.task import FASTER_RCNN
from tests.detectors import CLASSES, batch_both_ways, differing, like_trained, random_boxes
from tests.support import flat, initialised_network, last_weights, relative_error

STOCK = {"v1": detection.fasterrcnn_resnet50_fpn, "v2": detection.fasterrcnn_resnet50_fpn_v2}
PROPOSALS, REGIONS = 200, 32
CANVAS = (96, 128)
# The second has no objects, and the last is crowded past what the matcher takes at once.
CONTENTS = [((96, 128), 3), ((96, 100), 0), ((96, 120), 20)]


def both_networks(version, norm):
    torch.manual_seed(0)
    counts = {
        f"rpn_{when}_nms_top_n_{mode}": PROPOSALS // share
        for when in ("pre", "post")
        for mode, share in (("train", 1), ("test", 2))
    }
    stock = STOCK[version](
        weights_backbone=None,
        num_classes=1 + CLASSES,
        min_size=96,
        box_batch_size_per_image=REGIONS,
        **counts,
    )
    like_trained(stock, norm)
    sizes = {"proposals": PROPOSALS, "regions_per_image": REGIONS}
    ours = FasterRCNN(FasterRCNNArchitecture(CLASSES, version=version, norm=norm, **sizes))
    ours.load_state_dict(stock.state_dict())
    ours.to(memory_format=torch.channels_last)
    return ours, stock


def drawing_ours(drawn, box_counts=None):
    """A sampler for torchvision that takes our places, and checks them against its own labels."""

    def sampler(all_labels):
        objects, others = [], []
        for image, labels in enumerate(all_labels):
            places = drawn.indices[image]
            if box_counts:  # torchvision's true boxes follow its proposals with no gap.
                gap = PROPOSALS + box_counts[image] - len(labels)
                places = torch.where(places >= PROPOSALS, places - gap, places)
            assert labels[places].long().equal(drawn.labels[image] + 1)
            chosen = torch.zeros_like(labels, dtype=torch.bool).index_fill(0, places, True)
            objects.append(chosen & (labels > 0))
            others.append(chosen & (labels == 0))
        return objects, others

    return sampler


@pytest.mark.parametrize(
    ("version", "norm", "dtype", "tolerance"),
    [
        ("v1", "frozen", torch.float64, 1e-5),
        ("v2", "frozen", torch.float64, 1e-5),
        ("v2", "batch", torch.float64, 1e-5),
        ("v1", "frozen", torch.float32, 1e-2),  # Rounding flips ReLUs, as for RetinaNet.
    ],
)
def test_all_four_losses_and_every_gradient_match_torchvision(version, norm, dtype, tolerance):
    ours, stock = (network.to(dtype) for network in both_networks(version, norm))
    batch, images, targets = batch_both_ways(CONTENTS, CANVAS)
    stages = ours(batch.images, batch.sizes, batch.boxes, batch.labels, torch.arange(3))
    losses = faster_rcnn_losses(*stages)
    stock.rpn.fg_bg_sampler = drawing_ours(stages[0].sampled)
    stock.roi_heads.fg_bg_sampler = drawing_ours(stages[1].sampled, [n for _, n in CONTENTS])
    targets = [
        {"boxes": target["boxes"].to(dtype), "labels": target["labels"] + 1} for target in targets
    ]
    expected = stock([image.to(dtype) for image in images], targets)

    losses.pop("loss").backward()
    sum(expected.values()).backward()

    assert min(expected.values()) > 0
    # torchvision's objectness loss is float32 in any network.
    torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0, check_dtype=False)
    for name, weight in ours.named_parameters():
        assert relative_error(weight.grad, stock.get_parameter(name).grad) < tolerance, name


@pytest.mark.parametrize("version", STOCK)
def test_detections_match_torchvision_which_loads_our_weights(version):
    ours, stock = both_networks(version, "frozen")
    nn.init.normal_(ours.roi_heads["box_predictor"].cls_score.weight, std=0.05)
    stock.load_state_dict(ours.state_dict())
    batch, images, _ = batch_both_ways([((96, 120), 0)], CANVAS)

    with torch.no_grad():
        (expected,) = stock.double().eval()([images[0].double()])
        (found,) = ours.double().eval().detect(batch.images, batch.sizes)

    assert len(found) > 20
    torch.testing.assert_close(found[:, :4], expected["boxes"], atol=1e-3, rtol=0)
    torch.testing.assert_close(found[:, 4], expected["scores"], atol=1e-6, rtol=0)
    assert (found[:, 5] + 1).tolist() == expected["labels"].tolist()


def test_pooling_matches_torchvision_on_every_level_and_at_the_edges():
    torch.manual_seed(0)
    shapes = [(2, 3, 640 // stride, 768 // stride) for stride in (4, 8, 16, 32, 64)]
    levels = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    odd = [[0, 0, 768, 640], [767, 639, 768, 640], [9, 9, 9.1, 9.1], [0, 0, 0, 0], [0, 8, 224, 232]]
    sized = [random_boxes(5, 60, 70) * scale for scale in (0.5, 2, 4, 6)]
    boxes = torch.cat([torch.tensor(odd), *sized]).double().expand(2, -1, -1)

    ours = Pyramid(levels).under(boxes)
    stock = MultiScaleRoIAlign(list("0123"), 7, 2)
    expected = stock(dict(zip("0123", levels, strict=False)), list(boxes), [(640, 768)])

    torch.testing.assert_close(ours, expected, atol=1e-10, rtol=0)
    slope = torch.randn_like(expected)
    gradients = [
        flat(torch.autograd.grad(result, levels[:4], slope)) for result in (ours, expected)
    ]
    torch.testing.assert_close(*gradients, atol=1e-10, rtol=0)


def drawn_from(labels, seeds):
    boxes = torch.tensor([0.0, 0, 1, 1]).expand(len(seeds), len(labels), 4)
    targets = AnchorTargets(labels.expand(len(seeds), -1), boxes)
    return sample_boxes(boxes, targets, random_keys(seeds, torch.arange(len(labels))), 16, 0.25)


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 30), st.integers(0, 2**62))
def test_a_draw_has_torchvisions_counts_and_no_repeats(objects, others, ignored, seed):
    labels = torch.tensor([2] * objects + [BACKGROUND] * others + [IGNORED] * ignored)
    drawn = drawn_from(labels, torch.tensor([seed]))

    real = drawn.labels[0] != IGNORED
    assert (drawn.labels == 2).sum() == min(objects, 4)
    assert (drawn.labels == BACKGROUND).sum() == min(others, 16 - min(objects, 4))
    assert drawn.indices[0, real].unique().numel() == real.sum()
    assert labels[drawn.indices[0, real]].equal(drawn.labels[0, real])


def test_every_candidate_is_drawn_equally_often():
    drawn = drawn_from(torch.full((64,), BACKGROUND), torch.arange(4000))

    shares = drawn.indices.flatten().bincount() / 4000
    assert (shares - 0.25).abs().max() < 0.03


def test_coco_weights_load_under_their_old_names_with_a_new_class_head(tmp_path):
    stock = detection.fasterrcnn_resnet50_fpn(weights_backbone=None)
    old = {}
    for name, value in stock.state_dict().items():
        name = name.replace("conv.0.0.", "conv.")
        old[
            name.replace(".0.weight", ".weight").replace(".0.bias", ".bias")
            if "fpn" in name
            else name
        ] = value
    assert {"rpn.head.conv.bias", "backbone.fpn.inner_blocks.0.bias"} < old.keys()
    torch.save(old, tmp_path / "coco.pth")
    hparams = FasterRCNNHyperparameters(global_batch_size=1, pretrained=str(tmp_path / "coco.pth"))

    network, _ = initialised_network(FASTER_RCNN, hparams, "ab")

    assert {name.rsplit(".", 2)[0] for name in differing(network, stock)} == {
        "roi_heads.box_predictor"
    }


def test_any_image_id_trains_the_same_model_on_two_slots(faster_rcnn, tmp_path):
    source = shutil.copytree(faster_rcnn.source, tmp_path / "data")
    odd = [0, "a/b", 2**70, -3, "007", 1.5, "é", 99, "x y", 12]
    for file in (source / "annotations").iterdir():
        document = json.loads(file.read_text())
        for key, rows in (("id", document["images"]), ("image_id", document["annotations"])):
            for row in rows:
                row[key] = odd[row[key] - 1]
        file.write_text(json.dumps(document))
    keys = {"slots": 2, "max_batches": 1, "version": "v2"}

    renamed = faster_rcnn.train(tmp_path / "odd", {"data.source": str(source)}, **keys)
    plain = faster_rcnn.train(tmp_path / "plain", **keys)

    assert last_weights(renamed).equal(last_weights(plain))
    assert renamed.best == plain.best
