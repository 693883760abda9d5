"""What `auto` chooses, and the plan of every shipped config on 1, 8 and 64 GPUs."""

import json
import math
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

import detvis
from detvis import UserError
from detvis.config.files import read_config
from detvis.config.plan import make_plan
from detvis.nn.precision import fastest_precision
from detvis.settings import Hyperparameters
from detvis.sources import shapes
from detvis.system import hardware
from detvis.tasks.detection.canvas import Canvases, resizing_of
from detvis.training.tuning import Cost, Topology, Tuning, Workload, measure, tune
from tests.experiments import experiment_of
from tests.support import ROOT, SHIPPED, Tiny, started_trial

CPU, GPU = torch.device("cpu"), torch.device("cuda")
# Training and validation images.
SIZES = {
    "coco2017": (118_287, 5000),
    "monet2photo": (6287, 872),
    "flowers": (3303, 367),
    "shapes": (500, 50),
}


@pytest.fixture
def h100(monkeypatch):
    def memory(index):
        assert type(index) is int  # As torch 2.3 wants it.
        return 80e9, 80e9

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", memory)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))


def tuned(steps=1, earlier=None, device=CPU, topology=None, exact=True, can_replay=True, **keys):
    topology = topology or Topology()
    cost = Cost(state_bytes=0, activation_bytes=1e6, step_flops=1e11)
    hparams = Hyperparameters(global_batch_size=12 * topology.slots, **keys)
    workload = Workload(print, [(64, 64)], exact, can_replay=can_replay)
    return tune(hparams, workload, cost, device, topology, steps, earlier)


def test_auto_compiles_only_a_long_run_on_a_gpu_with_a_compiler(h100, monkeypatch):
    can_compile = hardware.can_compile
    monkeypatch.setattr(hardware, "can_compile", lambda _: True)
    long_run = {"steps": 500_000, "device": GPU}
    assert tuned(**long_run).compile
    assert not tuned(**long_run | {"steps": 5}).compile
    assert not tuned(steps=100_000, precision="bf16").compile
    assert not tuned(**long_run, earlier=Tuning("cuda", 12, "bf16", False, 12)).compile

    monkeypatch.setattr(hardware, "can_compile", can_compile)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not tuned(**long_run).compile
    with pytest.raises(UserError, match="needs a C\\+\\+ compiler"):
        tuned(compile=True)


@pytest.mark.parametrize(("asked", "used"), [(1, 1), (5, 4), (12, 12), (100, 12)])
def test_a_micro_batch_divides_the_slots_batch(asked, used):
    assert tuned(micro_batch_size=asked).micro_batch_size == used


@pytest.mark.parametrize(
    ("major", "expected"), [(6, "fp32"), (7, "fp16"), (8, "bf16"), (9, "bf16")]
)
def test_precision_follows_the_gpu(major, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    assert fastest_precision(GPU) == expected


def test_gradients_are_compressed_between_nodes_in_16_bit_training(h100):
    assert tuned(device=GPU, topology=Topology(16, 8)).compress_gradients
    assert not tuned(device=GPU, topology=Topology(16, 8), precision="fp32").compress_gradients
    assert not tuned(
        device=GPU, topology=Topology(16, 8), compress_gradients=False
    ).compress_gradients
    assert not tuned(device=CPU, topology=Topology(4, 2), precision="bf16").compress_gradients


def test_auto_replays_only_a_trial_that_allows_it_and_fits_twice(h100, monkeypatch):
    on_a_gpu = {"device": GPU, "topology": Topology(1, 1, True)}
    assert tuned(**on_a_gpu).cuda_graphs
    assert not tuned(**on_a_gpu, can_replay=False).cuda_graphs
    assert tuned(**on_a_gpu, can_replay=False, cuda_graphs=True).cuda_graphs

    monkeypatch.setattr(hardware, "free_gpu_memory", lambda _: 25e6)
    plans = [tuned(**on_a_gpu, cuda_graphs=setting) for setting in ("auto", True)]
    assert [(plan.cuda_graphs, plan.micro_batch_size) for plan in plans] == [(False, 12), (True, 6)]


def test_batch_norm_across_slots_is_never_captured(h100):
    assert tuned(device=GPU, topology=Topology(1, 1, True), exact=False).cuda_graphs
    assert not tuned(device=GPU, topology=Topology(2, 2, True), exact=False).cuda_graphs


@cache
def workload_of(path, out):
    """The trial's own, on generated images. A detector gets the canvases of mixed photos."""
    experiment = experiment_of(path)
    keys = {f"hyperparameters.{key}": value for key, value in experiment.hparams}
    keys |= {"data.source": "shapes", "data.downloaded_path": str(out), "searcher.name": "single"}
    if hasattr(experiment.hparams, "extractor"):
        keys |= {"hyperparameters.extractor": None, "searcher.metric": "loss_cycle"}
        keys |= {"searcher.smaller_is_better": True}
    keys |= {"hyperparameters.pretrained": None}
    with started_trial(path, keys, out, "meta") as trial:
        workload = trial.workload()
        if hasattr(trial.hparams, "min_scale"):
            sizes = np.array(
                [(480, 640), (427, 640), (640, 480), (360, 640), (612, 612), (640, 427)]
            )
            scales = (
                resizing_of(trial.hparams),
                trial.hparams.min_scale,
                trial.hparams.scale_steps,
            )
            workload = replace(workload, shapes=Canvases(sizes, 1, *scales).shapes())
        return workload, measure(workload, trial.network)


@pytest.mark.parametrize("gpus", [1, 8, 64])
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: str(path.relative_to(ROOT)))
def test_the_plan_of_a_shipped_config(path, gpus, h100, monkeypatch, tmp_path_factory):
    monkeypatch.setattr(hardware, "can_compile", lambda _: True)
    workload, cost = workload_of(path, tmp_path_factory.getbasetemp())
    batch = max(experiment_of(path).hparams.global_batch_size, gpus)
    experiment = experiment_of(path, f"hyperparameters.global_batch_size={batch}")
    images, validated = SIZES[experiment.data.source]

    plan = make_plan(experiment, images, validated, gpus)
    topology = Topology(gpus, min(gpus, 8), can_capture=True)
    chosen = tune(experiment.hparams, workload, cost, GPU, topology, plan.steps, None)

    assert chosen.precision == "bf16"
    assert chosen.compile == (experiment.data.source == "coco2017")
    assert chosen.compress_gradients == (gpus == 64)
    # A batch that is too large for graphs keeps a GPU busy without them.
    if batch // gpus <= 8 or gpus == read_config(path)["resources"]["slots_per_trial"]:
        assert chosen.cuda_graphs == (workload.splits_exactly or gpus == 1)
    assert min(batch // gpus, 8) <= chosen.micro_batch_size <= batch // gpus
    assert plan.validation_period == make_plan(experiment, images, validated, 1).validation_period
    if path.stem in ("const", "distributed", "64-gpus"):
        # A step takes 10 ms or more, and a pause 2 s beside a third of a step for each batch.
        pause = 2 + 0.01 * validated / batch / 3
        assert pause / (pause + 0.01 * plan.validation_period) <= 0.1
        assert plan.validation_period % plan.steps_per_epoch == 0
        assert plan.checkpoint_period >= min(1800, 20_000 * gpus / batch)


def test_check_shows_the_periods_of_the_gpus_that_a_config_asks_for(cyclegan, tmp_path):
    keys = cyclegan.overrides(validate_every=None, checkpoint_every=None, epochs=1000)
    periods = [
        detvis.check(cyclegan.config, keys, slots=slots, sheet=tmp_path / f"{slots}.jpg").plan[
            "validation_period"
        ]
        for slots in (0, 4)
    ]

    assert periods == [3, 3 * math.ceil(9 * (200 + 2 / 3 / 4) / 3)]


def test_many_classes_make_for_smaller_batches(retinanet, tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "host_memory", lambda: 8_000_000_000)
    shapes.write_detection(tmp_path / "data", train=10, validation=16)
    for file in (tmp_path / "data" / "annotations").iterdir():
        document = json.loads(file.read_text())
        document["categories"] = [{"id": n, "name": str(n)} for n in range(1200)]
        box = document["annotations"][0]
        document["annotations"] = [box | {"id": n, "category_id": n} for n in range(1200)]
        file.write_text(json.dumps(document))
    keys = {"global_batch_size": 16, "min_size": 480, "max_size": 480}

    with retinanet.trial(tmp_path, **keys) as few:
        assert few.stepper.tuning.micro_batch_size >= 8
    with Tiny("retinanet", tmp_path / "data").trial(tmp_path, **keys) as many:
        # The scores of one such image alone are 0.2 GB, and the loss makes several copies.
        assert many.stepper.tuning.micro_batch_size <= 2
        assert max(map(len, many.build_validation_data_loader())) <= 3


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (["250000 100000"], 3),
        (["max 100000"], 64),
        (["-1", "100000"], 64),
        (["50000", "100000"], 1),
    ],
)
def test_cores_follow_a_containers_quota(contents, expected, tmp_path, monkeypatch):
    files = [tmp_path / str(number) for number in range(len(contents))]
    for file, content in zip(files, contents, strict=True):
        file.write_text(content + "\n")
    monkeypatch.setattr(hardware, "_CGROUP_CPU_QUOTAS", ([tmp_path / "absent"], files))
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))

    assert hardware.cores() == expected


def test_memory_follows_a_limit_on_the_process(monkeypatch):
    unlimited = hardware.host_memory()
    monkeypatch.setattr("resource.getrlimit", lambda _: (10**9, -1))

    assert hardware.host_memory() == 10**9 < unlimited
