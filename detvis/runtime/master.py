"""What a trial needs from a master that Determined's harness does not ask for."""

import math
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import determined as det
from determined import pytorch
from determined.common import api

from detvis.config.yaml_files import parse_yaml
from detvis.config.yaml_words import may_have_lost_words, with_words
from detvis.errors import UserError
from detvis.runtime import harness
from detvis.runtime.allocation import create_task_session

# The pauses between looks at the trial's state grow from the first to the longest.
_FIRST_PAUSE_SECONDS = 0.02
_LONGEST_PAUSE_SECONDS = 10
_PAUSE_GROWTH = 1.3
_TIMEOUT_SECONDS = 10
# Earlier ones break on the protobuf and NumPy that the profile plugin asks for.
_CURRENT_TENSORBOARD = (2, 18)


def is_present() -> bool:
    info = det.get_cluster_info()
    return info is not None and info.task_type == "TRIAL"


def cluster_info() -> det.ClusterInfo:
    info = det.get_cluster_info()
    assert info is not None
    return info


def _session() -> api.Session:
    return create_task_session(cluster_info())


class SearcherStop(harness.Callback):
    """Ends a trial that ASHA has stopped. A master only changes its state, and sends no signal.

    A thread of the chief watches that state, most closely just after a validation.
    """

    def __init__(self, context: pytorch.PyTorchTrialContext, metric: str) -> None:
        self.context = context
        self.metric = metric
        self.validated = threading.Event()
        self.ended = False

    def on_training_start(self) -> None:
        if self.context.distributed.rank == 0:
            threading.Thread(target=self._watch, name="detvis-searcher", daemon=True).start()

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        if not math.isfinite(metrics[self.metric]):  # A master could not rank it.
            raise UserError(
                f"The validation's {self.metric} is not finite. Lower hyperparameters.lr."
            )
        self.validated.set()

    def on_trial_shutdown(self) -> None:
        self.ended = True

    def _watch(self) -> None:
        session, path = _session().with_retry(0), f"api/v1/trials/{cluster_info().trial.trial_id}"
        pause: float = _LONGEST_PAUSE_SECONDS
        while not self.ended:
            if self.validated.wait(pause):
                self.validated.clear()
                pause = _FIRST_PAUSE_SECONDS
            else:
                pause = min(pause * _PAUSE_GROWTH, _LONGEST_PAUSE_SECONDS)
            with suppress(Exception):  # Whatever a master that is away or starting up may cause.
                state = session.get(path, timeout=_TIMEOUT_SECONDS).json()["trial"]["state"]
                if state == "STATE_STOPPING_COMPLETED":
                    self.context.set_stop_requested(True)
                    return


@dataclass(frozen=True)
class WarmStart:
    """The model of `searcher.source_trial_id` or `.source_checkpoint_uuid`, for `init_from`."""

    checkpoint: str
    folder: Path
    config_key: str

    @staticmethod
    def of(context: pytorch.PyTorchTrialContext) -> "WarmStart | None":
        """For a new trial. A master gives it its source as the latest checkpoint."""
        if not (checkpoint := is_present() and cluster_info().latest_checkpoint):
            return None
        has_trial_id = context.get_experiment_config()["searcher"].get("source_trial_id")
        key = "searcher.source_trial_id" if has_trial_id else "searcher.source_checkpoint_uuid"
        start = WarmStart(checkpoint, Path(tempfile.mkdtemp(prefix="detvis-")), key)
        with suppress(det.errors.CheckpointNotFound):
            harness.download_model(context, checkpoint, Path(start.path))
        if not Path(start.path, "model").is_dir():
            raise UserError(
                f"This experiment's checkpoint storage has no model of detvis in {start}. "
                f"Change {key}."
            )
        return start

    @property
    def path(self) -> str:
        return str(self.folder / self.checkpoint)

    @contextmanager
    def naming_source(self) -> Iterator[None]:
        """Replace the temporary path in an error by the checkpoint and the key that selected it."""
        try:
            yield
        except UserError as error:
            source = f"{self} of {self.config_key}"
            raise type(error)(str(error).replace(self.path, source)) from None

    def describe(self) -> str:
        """Name the checkpoint's step and metric: a trial's last checkpoint may not be its best."""
        with suppress(api.errors.APIException, api.errors.ForbiddenException, LookupError):
            record = _session().get(f"api/v1/checkpoints/{self.checkpoint}").json()["checkpoint"]
            training = record["training"]
            name = training["experimentConfig"]["searcher"]["metric"]
            value = ((training.get("validationMetrics") or {}).get("avgMetrics") or {}).get(name)
            score = "not validated" if value is None else f"{name} {float(value):.4g}"
            return f"{self} (step {record['metadata']['steps_completed']}, {score})"
        return str(self)

    def discard(self) -> None:
        shutil.rmtree(self.folder)

    def __str__(self) -> str:
        return f"the checkpoint {self.checkpoint}"


def restore_words(context: pytorch.PyTorchTrialContext) -> None:
    """Undoes a master's reading of words such as `no` in our keys. It keeps the config's text."""
    if not is_present():
        return
    read = {"data": context.get_data_config() or {}, "hyperparameters": context.get_hparams()}
    if may_have_lost_words(read):
        is_chief = context.distributed.rank == 0
        read = context.distributed.broadcast(is_chief and with_words(read, _config_as_written()))
        harness.replace_settings(context, read["data"], read["hyperparameters"])


def _config_as_written() -> Any:
    """None if the master does not show it. A word that is then lost is refused as no text."""
    with suppress(api.errors.APIException, api.errors.ForbiddenException, UserError):
        reply = _session().get(f"api/v1/experiments/{cluster_info().trial.experiment_id}").json()
        return parse_yaml(reply["experiment"]["originalConfig"], "The config")
    return None


def tensorboard_command() -> str:
    """A TensorBoard's container has this image, and runs `pip install` of the profile plugin."""
    command = f"det tensorboard start {cluster_info().trial.experiment_id}"
    version = tuple(map(int, metadata.version("tensorboard").split(".")[:2]))
    if version < _CURRENT_TENSORBOARD:
        return f'{command} --config "environment.environment_variables=[PIP_NO_DEPS=1]"'
    return command
