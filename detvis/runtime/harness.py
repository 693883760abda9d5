"""The private Determined calls that are outside the training loop, checked against 0.38.1."""

import logging
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import determined as det
import torch
from determined import core, ipc, pytorch
from determined.common import constants, storage
from torch.utils.tensorboard import SummaryWriter

from detvis.config.files import Config, section
from detvis.runtime import failures

_LOCAL_CHECKPOINT = "_detvis_latest_checkpoint"


class Callback(pytorch.PyTorchCallback):
    """Adds hooks to Determined's. They run on every rank."""

    def on_waited(self, seconds: float) -> None:
        """For the batch that is about to be trained on."""

    def on_step_end(self, steps: int) -> None:
        pass

    def before_checkpoint(self) -> None:
        """The place to gather state: `state_dict` is called only on the chief."""

    @property
    def has_ended(self) -> bool:
        """Whether the run is finished, although its plan has more steps."""
        return False

    def on_finished(self) -> None:
        """Not when a run is stopped, or fails."""

    def before_exit(self) -> None:
        """The last chance to write to TensorBoard."""

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        """A rank awaits the metrics only if it overrides this, so all of them must."""


def train_one_batch(trial: pytorch.PyTorchTrial, batch: Any, step: int) -> None:
    """With no controller around it."""
    trial.context._current_batch_idx = step  # type: ignore[attr-defined]
    trial.train_batch(batch, 0, step)


def trial_identity() -> str:
    info = det.get_cluster_info()
    return f"{info.cluster_id}-{info.trial.trial_id}" if info else uuid.uuid4().hex


def experiment_config() -> Config:
    info = det.get_cluster_info()
    assert info
    return info.trial._config


def checkpoint_storage() -> storage.StorageManager:
    """That of this trial, before there is a context."""
    return storage.build(
        experiment_config()["checkpoint_storage"], constants.SHARED_FS_CONTAINER_PATH
    )


def report_checkpoint(
    context: core.Context, name: str, sizes: dict[str, int], metadata: dict[str, Any]
) -> None:
    """A folder that is in the storage already."""
    context.checkpoint._report_checkpoint(name, sizes, metadata)


def replace_settings(context: pytorch.PyTorchTrialContext, data: Config, hparams: Config) -> None:
    context._exp_conf = context.get_experiment_config() | {"data": data}
    context._hparams = hparams


def get_latest_checkpoint(context: pytorch.PyTorchTrialContext) -> str | None:
    """Return the checkpoint that a resumed trial will load, with or without a master."""
    info = det.get_cluster_info()
    checkpoint: str | None = vars(context).get(_LOCAL_CHECKPOINT, info and info.latest_checkpoint)
    return checkpoint


def download_model(context: pytorch.PyTorchTrialContext, checkpoint: str, folder: Path) -> None:
    """A checkpoint's model folder, which is a quarter of it. No rank waits for another."""
    alone = core.DownloadMode.NoSharedDownload
    context._core.checkpoint.download(
        checkpoint, folder, alone, selector=lambda name: name.split("/")[0] == "model"
    )


@contextmanager
def local_context(
    config: Config,
    *,
    checkpoints: Path,
    tensorboard: Path,
    steps_completed: int,
    use_gpu: bool,
    distributed: core.DistributedContext | None = None,
    latest_checkpoint: str | None = None,
) -> Iterator[pytorch.PyTorchTrialContext]:
    # It warns at every resume of a partial download that nobody asked for.
    logging.getLogger("determined.common.storage.directory").setLevel(logging.ERROR)
    storage = {"type": "directory", "container_path": str(checkpoints.absolute())}
    with core._dummy_init(
        distributed=distributed, checkpoint_storage=storage, tensorboard_path=tensorboard
    ) as core_context:
        context = pytorch.PyTorchTrialContext(
            core_context=core_context,
            trial_seed=section(config, "reproducibility").get("experiment_seed") or 0,
            hparams=section(config, "hyperparameters"),
            slots_per_trial=core_context.distributed.size,
            num_gpus=int(use_gpu),
            exp_conf=config,
            aggregation_frequency=1,
            steps_completed=steps_completed,
            managed_training=True,
            debug_enabled=False,
        )
        vars(context)[_LOCAL_CHECKPOINT] = latest_checkpoint
        try:
            yield context
        finally:
            if context._tbd_writer:
                context._tbd_writer.close()


def open_tensorboard_after(context: pytorch.PyTorchTrialContext, steps: int) -> None:
    """TensorBoard then hides what a killed run wrote after its last checkpoint."""
    context._tbd_writer = SummaryWriter(context.get_tensorboard_path(), purge_step=steps + 1)


def private_distributed_context(rank: int, slots: int, folder: Path) -> core.DistributedContext:
    """Determined's messages between the ranks of one machine, over sockets in a private folder.

    By default, its chief listens on fixed ports of every interface and unpickles what arrives.
    """

    def over_files(connect: Callable[..., object]) -> Callable[..., object]:
        def redirected(*arguments: Any, **options: Any) -> object:
            for key, url in options.items():
                if str(url).startswith("tcp://"):
                    options[key] = f"ipc://{folder}/{url.rpartition(':')[2]}"
            return connect(*arguments, **options)

        return redirected

    with mock.patch.multiple(
        ipc,
        ZMQBroadcastServer=over_files(ipc.ZMQBroadcastServer),
        ZMQBroadcastClient=over_files(ipc.ZMQBroadcastClient),
    ):
        return core.DistributedContext(
            rank=rank, size=slots, local_rank=rank, local_size=slots, cross_rank=0, cross_size=1
        )


def wrap_model(
    context: pytorch.PyTorchTrialContext, model: torch.nn.Module, **ddp_options: Any
) -> torch.nn.Module:
    """`context.wrap_model`, which takes no options for DDP."""
    ddp = partial(context._PyTorchDistributedDataParallel, **ddp_options)
    with mock.patch.object(context, "_PyTorchDistributedDataParallel", ddp):
        return context.wrap_model(model)


def replace_legacy_trainer(context: pytorch.PyTorchTrialContext, run: Callable[[], object]) -> None:
    """Under `entrypoint: model_def:Trial`, have Determined call `run` in place of its Trainer.

    That form would read its lengths from deprecated keys alone, and fail at the first resume.
    """
    if context._is_pre_trainer:
        trainer = SimpleNamespace(fit=lambda **_: run())
        mock.patch.object(pytorch, "Trainer", lambda *_: trainer).start()
        sys.excepthook = lambda _type, error, _traceback: failures.announce(error)
