"""Limits on detections: they follow the data, and drop no box at or above the threshold."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import detvis
from benchmarks.records import boxed
from detvis.nn.model_folder import write_model
from detvis.settings import RetinaNetHyperparameters
from detvis.tasks.detection.analysis import get_scoring_limit
from detvis.tasks.detection.postprocess import class_nms, collect_cutoffs
from detvis.tasks.detection.retinanet import HeadOutputs
from detvis.tasks.detection.scales import fit_max_detections, trained_scale
from detvis.tasks.detection.search import SearchResult, expand_limit
from detvis.tasks.detection.task import FASTER_RCNN, RETINANET
from detvis.tasks.detection.validation import Validator
from tests.support import new_network

TINY_NETWORK = {"global_batch_size": 1, "backbone": "test_efficientnet", "pretrained": None}
TINY_NETWORK |= {"head_channels": 64, "min_size": 96, "max_size": 96, "anchor_size": 8}


def create_grid(count, class_count=1):
    corners = 10 * np.transpose(np.divmod(np.arange(count), 45))
    return np.c_[corners, corners + 8, np.arange(count) % class_count]


@pytest.mark.parametrize(
    ("train_count", "validation_count", "expected"), [(100, 90, 100), (5, 130, 300), (240, 5, 500)]
)
def test_fit_max_detections_exceeds_100_only_for_crowded_data(
    train_count, validation_count, expected
):
    splits = (boxed([create_grid(count, 3)], "abc") for count in (train_count, validation_count))

    assert fit_max_detections(RetinaNetHyperparameters(global_batch_size=1), *splits) == expected


@pytest.mark.parametrize(("class_count", "expected"), [(1, 700), (2, 100)])
def test_get_scoring_limit_is_100_only_if_every_class_fits_it(class_count, expected):
    truth = boxed([create_grid(200, class_count)], "ab")

    assert get_scoring_limit(truth, [np.zeros((700, 6))], 100) == expected


@pytest.mark.parametrize("tile_size", [None, 96])
@pytest.mark.parametrize("task", [RETINANET, FASTER_RCNN])
def test_predictor_drops_no_box_above_the_threshold_by_default(task, tile_size, tmp_path):
    torch.manual_seed(0)
    keys = {"proposals": 200} if task is FASTER_RCNN else {"head_convs": 1}
    network, description = new_network(task, task.schema.hparams(**TINY_NETWORK, **keys), "a")
    if task is RETINANET:  # Like a new Faster R-CNN, it now gives every anchor a score near 0.5.
        network.head.classification_head.cls_logits.bias.data.zero_()
    write_model(tmp_path / "model", description, network.state_dict())
    image = np.random.default_rng(0).integers(256, size=(96, 130, 3), dtype=np.uint8)

    default, unlimited = (
        detvis.load(tmp_path, threshold=0.3, tile_size=tile_size, max_detections=limit)(image)
        for limit in (None, 20_000)
    )

    assert len(default.rows) == len(unlimited.rows) > 300 * default.tiles
    assert not default.remarks


def test_retinanet_records_a_cutoff_when_only_its_candidates_are_truncated():
    network, _ = new_network(RETINANET, RETINANET.schema.hparams(**TINY_NETWORK), "a")
    anchors = network.anchors(torch.zeros(1, 96, 96, 3))
    logits = torch.full((1, len(anchors.boxes), 1), -9.0)
    logits[0, :1100] = 2
    outputs = HeadOutputs(logits, torch.tensor([0.0, 0, 4, 4]).expand(1, len(anchors.boxes), 4))

    with collect_cutoffs() as cutoffs:
        rows = network.detections(outputs, anchors, torch.tensor([[24, 24]]))

    assert rows[0, -1, 4] == 0  # The boxes fill the image, so NMS keeps few.
    assert max(cutoffs).item() == pytest.approx(torch.tensor(2.0).sigmoid().item())


def test_expand_limit_keeps_the_first_rows_when_a_higher_limit_adds_only_weak_boxes():
    rows = np.array([[0, 0, 9, 9, 0.9, 0], [20, 20, 29, 29, 0.1, 0]])

    result = expand_limit(SearchResult(rows[:1], 0.9), lambda _: SearchResult(rows, 0.1), 100, 0.5)

    assert np.array_equal(result.rows, rows[:1]) and result.cutoff == 0.1


def run_validation(objects, candidates, scores, tmp_path):
    """With a limit of 100, and a detector that returns the best of `candidates`."""
    Image.new("RGB", (480, 480)).save(tmp_path / "a.png")
    truth, limits = boxed([objects], "a", (480, 480), tmp_path / "a.png"), []
    hparams = RetinaNetHyperparameters(global_batch_size=1, min_size=480, max_detections=100)
    description = SimpleNamespace(preprocessing={"tiles": trained_scale(truth, hparams)._asdict()})

    def detect(images, sizes, limit):
        limits.append(limit)
        rows = torch.tensor(candidates[None])
        return class_nms(rows[..., :4].float(), scores[None], rows[..., 4], sizes, limit)

    validator = Validator(detect, torch.device("cpu"), truth, hparams, description)
    batch = SimpleNamespace(items=[0], images=torch.zeros(1), sizes=torch.tensor([[480, 480]]))
    return validator.analyze_results(list(validator.detect_batch(batch))), limits


def test_validator_scores_every_object_when_an_image_exceeds_the_limit(tmp_path):
    scores = torch.cat([torch.linspace(0.9, 0.6, 350), torch.full([200], 0.2)])

    analysis, limits = run_validation(create_grid(350), create_grid(550), scores, tmp_path)

    assert analysis.metrics()["map"] == analysis.metrics()["f1"] == pytest.approx(1)
    assert limits == [100, 800]


def test_validator_raises_the_threshold_when_false_positives_fill_the_limit(tmp_path):
    candidates, scores = create_grid(550), torch.linspace(0.9, 0.6, 550)

    analysis, limits = run_validation(candidates[99:100], candidates, scores, tmp_path)

    assert scores[99] < analysis.threshold < scores[95]
    assert limits == [100]
