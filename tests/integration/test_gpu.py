"""What only a GPU can show. Run with `pytest -m gpu`."""

import itertools
import re
import shutil
from multiprocessing import get_context
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import detvis
from detvis.runtime import gradients, graphs
from detvis.training.batches import LabelledBatch
from tests.options import all_options
from tests.support import FP64, first_step, flat, last_weights, metric_lines, relative_error

pytestmark = pytest.mark.gpu

FELL_BACK = re.compile("Warning: (training goes on without|the fast)")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


@pytest.fixture
def replay_spy():
    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        yield spy


@pytest.fixture
def exact_fp32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("compile_", [False, True])
def test_a_step_matches_the_cpus(tiny, compile_, exact_fp32, tmp_path):
    losses, gradient = first_step(tiny, tmp_path, device="cuda", compile=compile_)
    expected_losses, expected = first_step(tiny, tmp_path)

    torch.testing.assert_close(losses, expected_losses, rtol=1e-4, atol=0)
    assert relative_error(gradient, expected) < 1e-3


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_half_precision_stays_close(tiny, precision, tmp_path):
    losses, gradient = first_step(tiny, tmp_path, device="cuda", precision=precision)
    expected_losses, expected = first_step(tiny, tmp_path)

    torch.testing.assert_close(losses, expected_losses, rtol=0.02, atol=0)
    assert F.cosine_similarity(gradient, expected, dim=0) > 0.9


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_batches_are_pinned_and_a_step_never_waits(tiny, precision, tmp_path):
    with tiny.trial(tmp_path, device="cuda", precision=precision) as trial:
        batch = next(iter(trial.build_training_data_loader()))
        assert all(field.is_pinned() for field in vars(batch).values() if torch.is_tensor(field))
        trial.train_batch(trial.context.to_device(batch), 0, 0)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in (1, 100):
                trial.train_batch(trial.context.to_device(batch), 0, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "keys",
    [{"precision": "auto"}, {"precision": "fp16"}, {"precision": "auto", "compile": True}],
    ids=str,
)
def test_every_shape_is_captured_and_passes_its_check(tiny, keys, tmp_path, capsys):
    with tiny.trial(tmp_path, device="cuda", cuda_graphs=True, **keys) as trial:
        for step, batch in enumerate(itertools.islice(trial.build_training_data_loader(), 40)):
            trial.train_batch(trial.context.to_device(batch), 0, step)

        assert not FELL_BACK.search(capsys.readouterr().err)
        assert trial.stepper.graphs.replays >= 10
        assert trial.stepper.update.replays == 38
        assert flat(trial.network.parameters()).isfinite().all()


def test_graphs_train_the_same_model_through_validations_and_a_resume(tiny, tmp_path, capsys):
    keys = FP64 | {"hyperparameters.epochs": 8, "hyperparameters.validate_every": 2}
    early = last_weights(tiny.train(tmp_path / "plain", keys, slots=1, max_batches=2))
    expected = last_weights(tiny.train(tmp_path / "plain", keys, slots=1))

    tiny.train(tmp_path / "run", keys, slots=1, cuda_graphs=True, max_batches=2)
    found = last_weights(tiny.train(tmp_path / "run", keys, slots=1, cuda_graphs=True))

    assert not FELL_BACK.search(capsys.readouterr().err)
    assert relative_error(found - early, expected - early) < 1e-4


def test_every_option_is_replayed(tiny, tmp_path, capsys, replay_spy):
    keys = all_options(tiny) | {"precision": "auto", "cuda_graphs": True}

    result = tiny.train(tmp_path, slots=1, **keys)

    assert last_weights(result).isfinite().all()
    # Each step replays the optimizer's graph and its shape's graph, except in the capture step.
    assert replay_spy.call_count >= 2 * result.steps.after - 6 > 0
    assert not FELL_BACK.search(capsys.readouterr().err)


def test_a_pass_that_waits_falls_back_and_leaves_cuda_usable(classifier, tmp_path, capsys):
    with classifier.trial(tmp_path, device="cuda", cuda_graphs=True) as trial:
        plain = trial.compute_losses
        trial.compute_losses = lambda batch: plain(batch) if batch.labels.any().item() < 2 else None
        for step, batch in enumerate(itertools.islice(trial.build_training_data_loader(), 4)):
            trial.train_batch(trial.context.to_device(batch), 0, step)

        assert capsys.readouterr().err.count("without CUDA graphs") == 1
        assert flat(trial.network.parameters()).isfinite().all()


def test_auto_compiles_and_passes_its_own_check(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("detvis.training.tuning._is_worth_compiling", lambda *_: True)

    tiny.train(tmp_path / "run", slots=1, precision="auto", compile="auto")

    assert "Compiled in" in capsys.readouterr().out


def test_fp16_with_sgd_keeps_its_weights(faster_rcnn, tmp_path):
    keys = {"slots": 1, "optimizer": "sgd", "lr": 1e-4, "epochs": 10, "validate_every": 10}
    found, expected = (
        last_weights(faster_rcnn.train(tmp_path / precision, precision=precision, **keys))
        for precision in ("fp16", "fp32")
    )

    assert relative_error(found, expected) < 0.01


def test_a_gpu_scores_a_model_as_a_cpu_does(tiny, trained, exact_fp32):
    run = trained(tiny.model).folder.path
    found, expected = (detvis.evaluate(run, device=device).metrics for device in ("cuda", "cpu"))

    assert found == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("model", ["retinanet", "faster_rcnn"])
def test_a_gpu_finds_in_tiles_what_a_cpu_does(model, trained, boxes, exact_fp32):
    run, options = trained(model).folder.path, {"tile_size": 48, "agnostic_nms": True}

    cpu, gpu = (
        detvis.load(run, device=device, **options)(boxes / "val/val_00002.jpg")
        for device in ("cpu", "cuda")
    )

    assert gpu.tiles == cpu.tiles > 1
    assert gpu.scores[:5] == pytest.approx(cpu.scores[:5], abs=1e-3)


def test_a_default_run_trains_validates_and_resumes(tiny, tmp_path, capsys):
    keys = {"slots": 1, "precision": "auto", "cuda_graphs": "auto"}
    tiny.train(tmp_path / "run", max_batches=4, **keys)
    result = tiny.train(tmp_path / "run", **keys)

    printed = capsys.readouterr()
    assert "1 on cuda" in printed.out
    assert "replayed as CUDA graphs" in printed.out
    assert not FELL_BACK.search(printed.err)
    assert result.steps == (4, 9, 9)
    assert last_weights(result).isfinite().all()
    assert metric_lines(tmp_path / "run")[-1]["split"] == "validation"


@pytest.mark.parametrize("slots", [1, 2])
def test_a_run_moves_from_the_cpu_to_gpus(tiny, slots, tmp_path):
    if torch.cuda.device_count() < slots:
        pytest.skip(f"needs {slots} GPUs")
    expected = last_weights(tiny.train(tmp_path / "cpu", FP64))
    early = last_weights(tiny.train(tmp_path / "run", FP64, max_batches=2))

    moved = last_weights(tiny.train(tmp_path / "run", FP64, slots=slots))

    assert relative_error(moved - early, expected - early) < 1e-4


SHARING_TRIAL = """
import torch, model_def
from detvis.runtime import gradients

class Sharing(model_def.{trial}):
    def __init__(self, context):
        context.device = torch.device("cuda", 0)
        gradients.BUCKET_WEIGHTS = {bucket}
        super().__init__(context)

    def train_batch(self, batch, epoch_idx, batch_idx):
        if batch_idx == 8:
            assert self.stepper.graphs.replays >= 2 and len(self.stepper._flat.events) > 2
        return super().train_batch(batch, epoch_idx, batch_idx)
"""


@pytest.mark.parametrize(
    ("model", "trial", "bucket"),
    [("cyclegan", "CycleGANTrial", 5000), ("retinanet", "RetinaNetTrial", 3_000_000)],
)
def test_two_slots_on_one_gpu_train_the_same_model(
    model, trial, bucket, request, tmp_path, monkeypatch
):
    """They talk through gloo: NCCL wants a GPU for each."""
    tiny = request.getfixturevalue(model)
    more = FP64 | ({"hyperparameters.min_scale": 1} if model == "retinanet" else {})
    early = last_weights(tiny.train(tmp_path / "cpu", more, max_batches=1))
    expected = last_weights(tiny.train(tmp_path / "cpu", more))
    (tmp_path / "sharing.py").write_text(SHARING_TRIAL.format(trial=trial, bucket=bucket))
    keys = tiny.overrides(more | {"entrypoint": "sharing:Sharing"}, cuda_graphs=True)
    monkeypatch.setattr("detvis.runtime.local.slots.processes_for", lambda _: (2, False))
    monkeypatch.setattr("multiprocessing.get_context", lambda _: get_context("spawn"))

    found = detvis.train(shutil.copy(tiny.config, tmp_path), keys, slots=2, out=tmp_path / "run")

    assert relative_error(last_weights(found) - early, expected - early) < 1e-4


@pytest.fixture
def nccl(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_loader_workers_fork_after_nccl_has_started(nccl, retinanet, tmp_path):
    """DDP's documentation warns of a deadlock here."""
    total = torch.ones(1, device="cuda")
    torch.distributed.all_reduce(total)

    with retinanet.trial(tmp_path, {"data.n_cpu": 2}, device="cuda") as trial:
        for step, batch in enumerate(itertools.islice(trial.build_training_data_loader(), 3)):
            trial.train_batch(trial.context.to_device(batch), 0, step)
            torch.distributed.all_reduce(total)
            assert len(list(trial.build_validation_data_loader())) > 0

    assert total.item() == 1


def test_nccl_takes_a_bucket_while_the_replay_goes_on(nccl, monkeypatch):
    monkeypatch.setattr(gradients, "BUCKET_WEIGHTS", 1)
    weights = [torch.ones(8, device="cuda", requires_grad=True) for _ in range(2)]
    flat_gradients = gradients.FlatGradients(weights, slots=2)
    replayed = graphs.Graphs(graphs.Recorder(torch.device("cuda", 0)), flat_gradients.buffer)

    def work(batch):
        hidden = batch.images * weights[0]
        hidden.register_hook(lambda _: torch.cuda._sleep(10**9))  # About half a second.
        flat_gradients.add_those_of(loss := (hidden * weights[1]).sum())
        return {"loss": loss.detach()}

    for value in (1.0, 2.0, 3.0, 4.0):
        flat_gradients.buffer.zero_()
        images = torch.full([8], value + 2**-12, device="cuda")
        replayed.run("pass", work, LabelledBatch([], [], images, images), list)
        flat_gradients.exchange(torch.bfloat16, overlap=True)
        flat_gradients.events[0].synchronize()
        overlapped = not flat_gradients.events[1].query()
        assert flat_gradients.buffer.eq(value).all()  # Rounded by the exchange.

    assert replayed.replays == 2
    assert overlapped
