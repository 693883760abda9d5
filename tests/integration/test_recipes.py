"""What the `finetune.yaml` recipes add: the quality loss, sizes by the data, and light networks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.ops import box_iou, generalized_box_iou_loss

import detvis
from detvis import UserError
from detvis.config.files import read_config
from detvis.settings import FasterRCNNHyperparameters, RetinaNetHyperparameters
from detvis.sources.records import BoxedImages, categories, pack_paths
from detvis.tasks.detection.anchors import anchor_grid, apply_deltas, assign
from detvis.tasks.detection.fit import fitted
from detvis.tasks.detection.retinanet import LAYOUT, HeadOutputs
from detvis.tasks.detection.retinanet_loss import MATCHINGS, retinanet_losses
from detvis.tasks.detection.task import FASTER_RCNN, RETINANET
from tests.support import FP64, ROOT, checkpoint_state, first_step, last_weights, relative_error

AUTO = {"min_size": "auto", "anchor_size": "auto"}


def test_the_quality_loss_is_its_plain_formula():
    torch.manual_seed(0)
    anchors = anchor_grid(64, 96, LAYOUT, 32, torch.device("cpu")).boxes.double()
    boxes = torch.tensor(
        [[[3.3, 4.1, 40.2, 33.7], [60.4, 20.3, 93.1, 61.9], [0, 0, 0, 0]]]
    ).double()
    logits, deltas = (torch.randn(1, len(anchors), n).double().requires_grad_() for n in (3, 4))
    targets = assign(anchors, boxes, torch.tensor([[2, 0, 1]]), MATCHINGS["top_k"])

    loss = retinanet_losses(HeadOutputs(logits, deltas), anchors, targets, "quality", 2)["loss"]

    overlaps = box_iou(boxes[0, :2], anchors)
    box, chosen = torch.where(overlaps >= overlaps.topk(12).values[:, -1:] - 1e-12)
    moved, wanted = apply_deltas(anchors, deltas[0])[chosen], torch.zeros_like(logits[0])
    wanted[chosen, torch.tensor([2, 0])[box]] = box_iou(moved, boxes[0, box]).diag().detach()
    entropy = F.binary_cross_entropy_with_logits(logits[0], wanted, reduction="none")
    expected = (entropy * (wanted - logits[0].sigmoid()) ** 2).sum()
    expected = (expected + 2 * generalized_box_iou_loss(moved, boxes[0, box]).sum()) / len(chosen)
    assert loss.item() == pytest.approx(expected.item(), rel=1e-6)
    gradients = (torch.autograd.grad(value, (logits, deltas)) for value in (loss, expected))
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*gradients, strict=True))


def one_image(side, sides_of_each_class):
    sides = np.concatenate(sides_of_each_class).astype(float)
    return BoxedImages(
        pack_paths(["a"]),
        sizes=np.array([[side, side]]),
        upright=np.ones(1, bool),
        offsets=np.array([0, len(sides)]),
        boxes=np.column_stack([0 * sides, 0 * sides, sides, sides]),
        labels=np.repeat(*zip(*enumerate(map(len, sides_of_each_class)), strict=True)),
        crowd=np.zeros(len(sides), bool),
        areas=sides**2,
        classes=categories("ab"),
    )


@pytest.mark.parametrize(
    ("side", "objects", "min_size", "anchor_size"),
    [
        (1000, [[500]], 256, 32),
        (1000, [[500] * 99, [48]], 416, 16),  # A rare class counts as much as a common one.
        (4000, [[10]], 640, 12),
        (128, [[20]], 128, 16),  # Small images are not enlarged.
    ],
)
def test_auto_sizes_follow_the_small_objects(side, objects, min_size, anchor_size):
    asked = FasterRCNNHyperparameters(global_batch_size=1, **AUTO)
    chosen = fitted(asked, one_image(side, objects))

    assert (chosen.min_size, chosen.anchor_size) == (min_size, anchor_size)


@pytest.mark.parametrize(
    ("side", "objects", "min_size", "crop_size"),
    [
        (1000, [[500]], 256, None),
        (1000, [[500] * 99, [48]], 512, None),  # A crop would cut the large ones.
        (4000, [[10]], 800, 256),
        (2000, [[50] * 9 + [300]], 800, 384),
        (320, [[8]], 640, 256),  # Tiny objects gain by being enlarged.
    ],
)
def test_auto_trains_on_crops_where_all_objects_are_small(side, objects, min_size, crop_size):
    asked = FasterRCNNHyperparameters(global_batch_size=1, crop_size="auto", **AUTO)
    chosen = fitted(asked, one_image(side, objects))

    assert (chosen.min_size, chosen.crop_size) == (min_size, crop_size)


def test_an_epoch_has_as_many_crops_as_cover_the_images(retinanet, tmp_path):
    keys = retinanet.overrides(min_size=128, max_size=512, global_batch_size=1)
    sizes = RETINANET.read(RETINANET.schema.data(source=str(retinanet.source))).train.sizes
    crops = sum(128 * int(128 * max(size) / min(size)) for size in sizes) / 64**2
    whole, cut = (
        detvis.check(
            retinanet.config,
            keys | {"hyperparameters.crop_size": size},
            sheet=tmp_path / "sheet.jpg",
        ).plan
        for size in (None, 64)
    )

    assert (whole["steps_per_epoch"], cut["steps_per_epoch"]) == (10, round(crops))


@pytest.mark.parametrize("task", [RETINANET, FASTER_RCNN], ids=lambda task: task.network_name)
@pytest.mark.parametrize("name", ["bccd", "construction_safety", "aerial_cars", "coco2017_subset"])
def test_the_recipes_anchors_fit_real_data(task, name, shared):
    recipe = read_config(ROOT / "configs" / task.network_name / "finetune.yaml")["hyperparameters"]
    train = task.read(task.schema.data(source=str(shared / "data" / name))).train

    assert task.check_anchors(train, task.schema.hparams(**recipe), None)["share_unmatched"] <= 0.2


def test_given_sizes_stay():
    asked = RetinaNetHyperparameters(global_batch_size=1, min_size=700, anchor_size=50)

    assert fitted(asked, one_image(100, [[5]])) == asked


@pytest.mark.parametrize(
    ("model", "keys"),
    [("retinanet", {"loss": "quality", **AUTO}), ("cyclegan", {"networks": "light"})],
)
def test_they_resume_on_other_slots_and_export(model, keys, request, tmp_path):
    tiny, keys = request.getfixturevalue(model), keys | {"epochs": 2}
    tiny.train(tmp_path / "run", FP64, slots=2, max_batches=1, micro_batch_size=1, **keys)
    halfway = last_weights(tiny.train(tmp_path / "whole", FP64, max_batches=1, **keys))
    whole, resumed = (tiny.train(tmp_path / name, FP64, **keys) for name in ("whole", "run"))

    assert relative_error(last_weights(resumed) - halfway, last_weights(whole) - halfway) < 1e-6
    assert detvis.export(tmp_path / "run", "onnx", tmp_path / "m.onnx").files[0].exists()


def test_the_preset_loss_is_the_five_keys_of_the_recipe(retinanet, tmp_path):
    recipe = read_config(ROOT / "configs/retinanet/finetune.yaml")["hyperparameters"]
    five = {key: recipe[key] for key in RetinaNetHyperparameters.expanded({"loss": "focal"})}
    latest = retinanet.train(tmp_path / "run", loss="Quality", max_batches=1).folder.latest()
    # As a release with the one key stored it.
    state = checkpoint_state(latest.path)
    fixed = state["callbacks"]["start"]["fixed"]
    assert {key: fixed.pop(f"hyperparameters.{key}") for key in five} == five
    fixed["hyperparameters.loss"] = "quality"
    torch.save(state, latest.path / "state_dict.pth")

    with pytest.raises(UserError, match=r'hyperparameters\.matching "top_k", and the config now'):
        retinanet.train(tmp_path / "run", **five | {"matching": "iou"})
    with pytest.raises(UserError, match="Set either it or those keys"):
        retinanet.train(tmp_path / "run", loss="quality", matching="iou")
    assert retinanet.train(tmp_path / "run", max_batches=2, **five).steps == (1, 2, 2)


@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_a_detectors_backbone_trains_in_bf16_as_in_fp32(model, request, tmp_path):
    recipe = read_config(ROOT / "configs" / model / "finetune.yaml")["hyperparameters"]
    backbone = RETINANET.schema.hparams(
        global_batch_size=1, pretrained=recipe["pretrained"]
    ).backbone
    tiny, keys = request.getfixturevalue(model), {"backbone": backbone, "norm": "frozen"}

    losses, gradient = first_step(tiny, tmp_path, precision="bf16", **keys)
    expected_losses, expected = first_step(tiny, tmp_path, **keys)

    torch.testing.assert_close(losses, expected_losses, rtol=0.02, atol=0)
    assert torch.cosine_similarity(gradient, expected, dim=0) > 0.9
