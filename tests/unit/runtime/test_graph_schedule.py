"""All ranks capture and check CUDA graphs at the same steps: either one stalls every other rank."""

import itertools
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from determined.pytorch import adapt_batch_sampler

import data
from detvis.config.files import read_config
from detvis.runtime import graphs
from detvis.settings import DetectionData, RetinaNetHyperparameters
from detvis.sources.detection import load_detection
from detvis.sources.records import BoxedImages
from detvis.training.sampling import TrainingSampler
from tests.support import ROOT

RANK_COUNT, BATCH_SIZE, STEP_COUNT = 64, 256, 24
# A tenth of the recipes' sizes keeps the simulation fast. There are still several canvases.
SMALL_IMAGES = {"min_size": 80, "max_size": 133}


class BlankImages(BoxedImages):
    def read(self, item, channels=3):
        return torch.zeros(*self.size(item), channels, dtype=torch.uint8)


@pytest.fixture(scope="module")
def coco_boxes(shared):
    """COCO's annotations, on images of an eighth of their size that need no decoding."""
    source = shared / "data" / "coco2017_subset"
    records = load_detection(DetectionData(source=str(source))).train
    return replace(BlankImages(**vars(records)), sizes=records.sizes // 8, boxes=records.boxes / 8)


class SimulatedRank:
    """The real `Graphs`, with a recorder and a pass that only note when they run."""

    def __init__(self):
        self.on_stream = self.in_order = nullcontext
        self.graphs = graphs.Graphs(self, gradient=torch.zeros(1))
        self.capture_steps, self.eager_steps = [], []

    def record(self, _work):
        self.capture_steps.append(self.graphs.pass_count)
        return lambda: None, {"loss": torch.ones(())}

    def run_eagerly(self, _batch):
        self.eager_steps.append(self.graphs.pass_count)
        return {"loss": torch.ones(())}


def simulate_ranks(records, hparams, slots):
    """Return each rank's capture steps and check steps. The data set is told of `slots`."""
    dataset = data.DetectionTraining(records, hparams, slots=slots)
    sampler = TrainingSampler(dataset.buckets, BATCH_SIZE, RANK_COUNT, seed=0)
    schedules = []
    for index in range(RANK_COUNT):
        rank = SimulatedRank()
        batches = adapt_batch_sampler(sampler, True, 0, RANK_COUNT, index)
        for draws in itertools.islice(batches, STEP_COUNT):
            batch = dataset.collate([dataset[draw] for draw in draws])
            rank.graphs.run("pass", rank.run_eagerly, batch, list)
        check_steps = sorted({*rank.eager_steps} - {*rank.capture_steps})
        schedules.append((tuple(rank.capture_steps), tuple(check_steps)))
    return schedules


def read_recipe(name):
    keys = read_config(ROOT / "configs/retinanet" / name)["hyperparameters"]
    return RetinaNetHyperparameters(**keys | SMALL_IMAGES | {"global_batch_size": BATCH_SIZE})


@pytest.mark.parametrize(
    "recipe", ["64-gpus.yaml", pytest.param("fast.yaml", marks=pytest.mark.slow)]
)
def test_64_ranks_capture_and_check_at_the_same_steps(recipe, coco_boxes, monkeypatch):
    monkeypatch.setattr(graphs, "PASSES_BETWEEN_CHECKS", STEP_COUNT - 1)

    schedules = simulate_ranks(coco_boxes, read_recipe(recipe), slots=RANK_COUNT)

    print(set(schedules))
    ((capture_steps, check_steps),) = set(schedules)
    assert len(capture_steps) >= 2
    assert STEP_COUNT - 1 in check_steps


@pytest.mark.slow
def test_ranks_diverge_if_each_pads_boxes_to_its_own_batch(coco_boxes):
    schedules = simulate_ranks(coco_boxes, read_recipe("64-gpus.yaml"), slots=1)

    assert len(set(schedules)) > RANK_COUNT / 2
