"""Tiny runs of each trial, and ways to compare what they leave."""

import importlib
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
import torchvision
from click.testing import CliRunner

import detvis
from benchmarks.records import boxed
from detvis import cli
from detvis.commands.train import prepare
from detvis.runtime import controller, harness
from detvis.runtime.project import load_trial_class
from detvis.sources.records import Category

ROOT = Path(__file__).parent.parent
SHIPPED = sorted([*ROOT.glob("*.yaml"), *ROOT.glob("configs/*/*.yaml")])
DETVIS = str(Path(sys.executable).with_name("detvis"))

# Ten training images at batch 4 make three steps an epoch, the last filled with repeats.
TINY = {
    "retinanet": {
        "hyperparameters.backbone": "test_efficientnet",
        "hyperparameters.head_convs": 1,
        "hyperparameters.min_size": 64,
        "hyperparameters.min_scale": 0.5,
    },
    "faster_rcnn": {
        "hyperparameters.backbone": "test_efficientnet",
        "hyperparameters.min_size": 64,
        "hyperparameters.min_scale": 0.5,
        "hyperparameters.proposals": 64,
        "hyperparameters.regions_per_image": 16,
    },
    "classifier": {"hyperparameters.backbone": "test_efficientnet"},
    "cyclegan": {
        "data.img_height": 32,
        "data.img_width": 32,
        "hyperparameters.filters": 4,
        "hyperparameters.n_residual_blocks": 1,
        "hyperparameters.pool_size": 8,
    },
}
TINY_RUN = {
    "hyperparameters.global_batch_size": 4,
    "hyperparameters.epochs": 3,
    "hyperparameters.batch_rule": False,
    "hyperparameters.validate_every": 3,
    "hyperparameters.checkpoint_every": 3,
    "hyperparameters.precision": "fp32",
    "hyperparameters.compile": False,
    "hyperparameters.cuda_graphs": False,
}
FP64 = {"hyperparameters.precision": "fp64"}


def run_cli(*arguments):
    """Run `detvis` in this process. Tests of signals and imports need a subprocess instead."""
    return CliRunner().invoke(cli.main, list(map(str, arguments)), catch_exceptions=False)


def get_cli_output(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def unavailable(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def optional(module):
    """A GPU host has few packages, and `pytest -m gpu` must still collect every file."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError:
        unavailable(f"needs {module}")


@dataclass(frozen=True)
class Tiny:
    """A model's demo config, cut down to seconds."""

    model: str
    source: Path

    @property
    def config(self):
        return ROOT / "configs" / self.model / "demo.yaml"

    def overrides(self, more=None, **hparams):
        named = {f"hyperparameters.{key}": value for key, value in hparams.items()}
        return (
            {"data.source": str(self.source)} | TINY_RUN | TINY[self.model] | (more or {}) | named
        )

    def train(self, out, more=None, *, slots=0, **hparams):
        """On the CPU, unless `slots` is 1 on a machine with a GPU."""
        return detvis.train(self.config, self.overrides(more, **hparams), slots=slots, out=out)

    def command(self, out, more=None, *, slots=0, **hparams):
        pairs = self.overrides(more, **hparams).items()
        settings = [f"--set={key}={json.dumps(value)}" for key, value in pairs]
        return [DETVIS, "train", str(self.config), *settings, f"--slots={slots}", f"--out={out}"]

    def trial(self, out, more=None, *, device=None, **hparams):
        return started_trial(self.config, self.overrides(more, **hparams), out, device)


@contextmanager
def started_trial(config, overrides, out, device=None):
    """The trial, started as the controller would start it, with no loop around it."""
    job = prepare(config, overrides, 0, out)
    with harness.local_context(
        job.config, checkpoints=out, tensorboard=out, steps_completed=0, use_gpu=False
    ) as context:
        context.device = torch.device(device or "cpu")
        context._current_batch_idx = 0
        trial = load_trial_class(job.spec, job.project)(context)
        trial.build_callbacks()["start"].on_training_start()
        yield trial


def shallow_resnets(block_counts):
    """Return a context in which torchvision's ResNets have these numbers of blocks per stage."""

    def build_resnet(block, _block_counts, _weights, _progress, **options):
        return torchvision.models.ResNet(block, block_counts, **options)

    return mock.patch("torchvision.models.resnet._resnet", build_resnet)


def new_network(task, hparams, class_names):
    """A network with random weights, and its description, as a new run builds them."""
    data = task.schema.data(source="shapes")
    classes = [Category(*pair) for pair in enumerate(class_names)]
    network = task.build(data, hparams, len(classes))
    splits = SimpleNamespace(classes=classes, window=None, train=boxed([[]], class_names))
    return network, task.describe(network, data, hparams, splits)


def initialised_network(task, hparams, class_names):
    network, description = new_network(task, hparams, class_names)
    task.initialise(network, description, task.schema.data(source="shapes"), hparams)
    return network, description


def checkpoint_state(checkpoint):
    controller._allow_numpy_random_state()
    return torch.load(checkpoint / "state_dict.pth", map_location="cpu", weights_only=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def weights(checkpoint):
    saved = safetensors.torch.load_file(checkpoint / "model" / "model.safetensors")
    return flat(saved[name] for name in sorted(saved))


def last_weights(result):
    return weights(result.folder.latest().path)


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def metric_lines(out):
    """All but the speed, which no two runs share."""
    lines = [json.loads(text) for text in (out / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in line.items() if k != "images_per_second"} for line in lines]


def wait_until(condition, process, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


@contextmanager
def started(command):
    """The command in a process group of its own, which does not outlive the test."""
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        # As in a terminal. A shell's background job would pass on that Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def first_step(tiny, out, more=None, **keys):
    """The losses of a trial's first step, and its gradient as Adam's first moment has it."""
    with tiny.trial(out, more, **keys) as trial:
        batch = trial.context.to_device(next(iter(trial.build_training_data_loader())))
        scaler, first = trial.stepper.scaler, deepcopy(trial.network.state_dict())
        # fp16 skips the step, and halves its scale, until no gradient overflows.
        while scale := scaler.get_scale():
            trial.losses.reset()
            trial.train_batch(batch, 0, 0)
            if scaler.get_scale() == scale:
                break
            for optimizer in trial.context.optimizers:  # CycleGAN's two skip apart.
                optimizer.state.clear()
            trial.network.load_state_dict(first)
        moments = [
            state for optimizer in trial.context.optimizers for state in optimizer.state.values()
        ]
        losses = torch.stack(trial.losses.values).mean(0)
        return losses.cpu(), flat(state["exp_avg"] for state in moments).cpu()
