"""A step has fixed shapes, never waits for the device, and launches no more than its budget.

The meta device has shapes and no values, so whatever would make a GPU wait fails on it.
"""

import itertools
import sys
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from benchmarks.matches import WITHOUT_KID, recipe
from detvis.system import hardware
from tests.options import OPTIONS
from tests.recording import tensors_in
from tests.support import FP64, flat, relative_error, started_trial

# Operations other than views, in an eager float32 step of `const.yaml`'s networks.
BUDGETS = {"retinanet": 1000, "faster_rcnn": 930, "cyclegan": 980, "classifier": 460}


class Trace(TorchDispatchMode):
    """Notes each operation with its arguments, and those that touch a CPU tensor."""

    def __init__(self):
        super().__init__()
        self.operations, self.on_host = [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if any(tensor.device.type != "meta" for tensor in tensors_in(args, kwargs, result)):
            self.on_host.append(str(function))
        if not function.is_view and tensors_in(args, result):
            layouts = tree_map_only(
                torch.Tensor, lambda tensor: (tensor.shape, tensor.dtype), (args, kwargs)
            )
            self.operations.append((function, layouts))
        return result


def test_the_meta_device_exposes_syncs_and_stray_tensors():
    x = torch.ones(3, device="meta")
    for sync in (lambda: x[0].item(), lambda: x[x > 0], x.cpu, lambda: bool(x.any())):
        with pytest.raises((RuntimeError, NotImplementedError)):
            sync()
    with Trace() as seen:
        x * torch.ones(())
    assert seen.on_host


@pytest.fixture(autouse=True)
def meta_as_a_gpu(monkeypatch):
    # The fused optimizers have kernels for the meta device, but do not list it.
    monkeypatch.setattr(sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", id)
    monkeypatch.setattr(hardware, "host_memory", lambda: 80_000_000_000)


def batches_of(trial, count):
    loader = trial.build_training_data_loader()
    return list(map(trial.context.to_device, itertools.islice(loader, count)))


@pytest.mark.parametrize("with_options", [False, True])
def test_a_step_has_no_host_sync_and_no_cpu_tensor(tiny, with_options, tmp_path):
    keys = OPTIONS[tiny.model] if with_options else {}
    with tiny.trial(tmp_path, device="meta", micro_batch_size=2, **keys) as trial:
        (batch,) = batches_of(trial, 1)
        trial.train_batch(batch, 0, 0)  # The first of each shape copies a few constants over.
        with Trace() as seen:
            reported = trial.train_batch(batch, 0, 1)

    assert len(seen.operations) > 300
    assert seen.on_host == []
    # Determined would fetch any tensor among these.
    assert all(type(value) is float for value in reported.values())


def test_every_batch_of_a_shape_takes_the_same_operations(tiny, tmp_path):
    traces = {}
    with tiny.trial(tmp_path, device="meta") as trial:
        for batch in batches_of(trial, 8):  # On past where CycleGAN's pool is full.
            trial.compute_losses(batch)
            trial.network.zero_grad()
            with Trace() as seen:
                trial.stepper.backpropagate(trial.compute_losses, batch)
            shapes = tuple(tensor.shape for tensor in batch.tensors().values())
            traces.setdefault(shapes, []).append(seen.operations)

    assert len(traces) <= 4
    assert all(batch == same[0] for same in traces.values() for batch in same)


@pytest.mark.slow
def test_forward_loss_and_backward_trace_as_one_graph(tiny, tmp_path):
    check_one_graph(tiny, tmp_path)


@pytest.mark.slow
def test_so_does_the_projected_cyclegan(cyclegan, tmp_path):
    check_one_graph(cyclegan, tmp_path, **OPTIONS["cyclegan"])


def check_one_graph(tiny, out, **keys):
    torch._dynamo.reset()
    with tiny.trial(out, FP64, **keys) as trial:
        (batch,), plain = batches_of(trial, 1), trial.compute_losses
        weights = [weight for weight in trial.network.parameters() if weight.requires_grad]
        traced = torch.compile(plain, backend="aot_eager", fullgraph=True)

        found, expected = (
            flat(torch.autograd.grad(result(batch)["loss"], weights)) for result in (traced, plain)
        )

    assert relative_error(found, expected) < 1e-9


def test_validation_waits_only_when_its_results_are_read(tiny, tmp_path, monkeypatch):
    detection = ("detection.postprocess", "detection.search")
    for module in (*detection, "translation.metrics", "classification.metrics"):
        monkeypatch.setattr(f"detvis.tasks.{module}.fetched", lambda _, *tensors: iter(tensors[0]))
    # CycleGAN crops translations on the host, unless the images have the training size.
    keys = {"data.img_height": 72, "data.img_width": 72} if tiny.model == "cyclegan" else {}
    with tiny.trial(tmp_path, keys, device="meta") as trial, torch.no_grad():
        batch = trial.context.to_device(next(iter(trial.build_validation_data_loader())))
        trial.evaluate_batch(batch, 0)
        trial.context.reset_reducers()
        with Trace() as seen:
            trial.evaluate_batch(batch, 0)

    assert len(seen.operations) > 30
    assert seen.on_host == []


@contextmanager
def full_size(tiny, out):
    keys = {"data.source": str(tiny.source), "data.downloaded_path": None}
    keys |= {"hyperparameters.precision": "fp32"}  # The meta device has no autocast.
    if tiny.model == "cyclegan":
        keys |= WITHOUT_KID
    else:
        keys |= {"hyperparameters.pretrained": None, "hyperparameters.norm": "frozen"}
        keys |= {"hyperparameters.optimizer": "adamw", "hyperparameters.global_batch_size": 2}
    if tiny.model in ("retinanet", "faster_rcnn"):
        keys |= {"hyperparameters.trainable_stages": 3}
    with started_trial(recipe(tiny.model, "const"), keys, out, "meta") as trial:
        yield trial


def test_a_step_keeps_to_its_budget(tiny, tmp_path):
    with full_size(tiny, tmp_path) as trial:
        (batch,) = batches_of(trial, 1)
        trial.train_batch(batch, 0, 0)
        with Trace() as seen:
            trial.train_batch(batch, 0, 1)

    assert len(seen.operations) <= BUDGETS[tiny.model]
