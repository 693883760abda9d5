"""MLflow, where `MLFLOW_TRACKING_URI` is set. Only a thread ever waits for the server."""

import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from determined import pytorch

from detvis.config.experiment import Experiment
from detvis.errors import UserError, import_extra, warn
from detvis.runtime.harness import Callback
from detvis.runtime.local.run_folder import RunFolder
from detvis.runtime.outbox import Outbox
from detvis.urls import with_public_urls

_KEY_TAG = "detvis.run"
# The searcher's metric for the model that the run has.
_MODEL_TAG = "detvis.model"
# When training has ended: for the server to take the last metrics, and then the model.
_SECONDS_FOR_METRICS = 10
_SECONDS_FOR_MODEL = 300
# MLflow's own defaults would retry for minutes, and report usage to its makers.
_ENVIRONMENT = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}


def has_tracking() -> bool:
    if not os.environ.get("MLFLOW_TRACKING_URI"):
        return False
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        return bool(import_extra("mlflow", "MLFLOW_TRACKING_URI"))
    except UserError as error:
        warn(str(error))
        return False


@dataclass
class Tracker(Callback):
    context: pytorch.PyTorchTrialContext
    experiment: Experiment[Any, Any]
    trial_name: str
    # Names the run through all of its restarts.
    identity: str
    write_model: Callable[[Path], None]
    run_folder: RunFolder | None

    def __post_init__(self) -> None:
        self.run = _Run(sys.modules["mlflow"], self.identity)
        # The artifact store is a separate service, and must not block the metrics if it fails.
        self.outbox, self.uploads = Outbox(), Outbox()
        self.steps: int = self.context.get_initial_batch()
        self.keys = self.experiment.determined
        self.best: float | None = None
        self.models = tempfile.TemporaryDirectory(prefix="detvis-", ignore_cleanup_errors=True)
        self.unsent: Path | None = None
        self.is_finished = False

    def on_training_start(self) -> None:
        data = {f"data.{key}": value for key, value in self.experiment.data.model_dump().items()}
        parameters = self.experiment.hparams.model_dump() | data
        parameters |= {"seed": self.keys.seed, "trial": self.trial_name}
        name = self.context.get_experiment_config().get("name") or "detvis"
        self.outbox.add(partial(self.run.open, str(name), parameters))

    def on_step_end(self, steps: int) -> None:
        self.steps = steps

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        self._log("", avg_metrics)

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self._log("val_", metrics)
        value = float(metrics[self.keys.metric])
        # Under a master, a restart cannot reach the best model, so it is sent when it is found.
        if not self.run_folder and self._is_no_worse(value, self.best):
            earlier, self.best = self.unsent, value
            self.write_model(folder := Path(self.models.name, str(self.steps)))
            self.unsent = folder
            self.uploads.add(partial(self._upload_the_newest, folder, value))
            # With the server down, they would fill the disk.
            if earlier and (self.outbox.failures or self.uploads.failures):
                shutil.rmtree(earlier, ignore_errors=True)

    def _is_no_worse(self, value: float, other: float | None) -> bool:
        if other is None:
            return math.isfinite(value)
        return value <= other if self.keys.smaller_is_better else value >= other

    def _upload_the_newest(self, folder: Path, value: float) -> None:
        self.run.opened.wait()
        if folder == self.unsent:
            self._upload(folder, value)
        shutil.rmtree(folder, ignore_errors=True)

    def _upload(self, folder: Path, value: float) -> None:
        if self._is_no_worse(value, self.run.model_metric):
            self.run.upload(folder, value)

    def _log(self, prefix: str, metrics: dict[str, Any]) -> None:
        values = {re.sub(r"[^\w -]", "_", prefix + k)[:250]: float(v) for k, v in metrics.items()}
        self.outbox.add(partial(self.run.log, values, self.steps, int(1000 * time.time())))

    def on_finished(self) -> None:
        self.is_finished = True

    def on_trial_shutdown(self) -> None:
        failed = sys.exc_info()[0] is not None
        finished = not failed and self.is_finished
        answers = self.outbox.drain(_SECONDS_FOR_METRICS) and self.run.opened.is_set()
        if answers and finished and (folder := self.run_folder):
            folder.tidy()
            if best := folder.published():
                self.uploads.add(partial(self._upload, folder.model, best[self.keys.metric]))
        is_uploaded = answers and self.uploads.drain(_SECONDS_FOR_MODEL)
        status = "FINISHED" if finished else "FAILED" if failed else "KILLED"
        self.outbox.add(partial(self.run.close, status))
        is_closed = answers and self.outbox.drain(_SECONDS_FOR_METRICS)
        if not (is_uploaded and is_closed) or self.outbox.has_dropped or self.uploads.has_dropped:
            warn("MLflow did not take all of this run. The run itself is not affected.")
        self.outbox.close()
        self.uploads.close()
        self.models.cleanup()


class _Run:
    def __init__(self, mlflow: Any, key: str) -> None:
        self.mlflow = mlflow
        self.key = key
        self.logged_until: dict[str, int] = {}
        self.model_metric: float | None = None
        self.opened = threading.Event()

    def open(self, name: str, parameters: dict[str, Any]) -> None:
        self.client = client = self.mlflow.MlflowClient()
        experiment = os.environ.get("MLFLOW_EXPERIMENT_ID")
        if not experiment:
            experiment = self._get_experiment_id(os.environ.get("MLFLOW_EXPERIMENT_NAME") or name)
        earlier = client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{self.key}'")
        run = earlier[0] if earlier else client.create_run(experiment, tags={_KEY_TAG: self.key})
        self.id = run.info.run_id
        client.update_run(self.id, "RUNNING")
        if _MODEL_TAG in run.data.tags:
            self.model_metric = float(run.data.tags[_MODEL_TAG])
        self.opened.set()
        # MLflow never lets a parameter change, and a resumed run may have a new length.
        new = {
            k: str(with_public_urls(v)) for k, v in parameters.items() if k not in run.data.params
        }
        client.log_batch(
            self.id, params=[self.mlflow.entities.Param(*pair) for pair in new.items()]
        )

    def _get_experiment_id(self, name: str) -> Any:
        """A deleted experiment keeps its name and accepts no runs, so a number is appended."""
        candidate, number = name, 1
        while experiment := self.client.get_experiment_by_name(candidate):
            if experiment.lifecycle_stage == "active":
                return experiment.experiment_id
            number += 1
            candidate = f"{name}-{number}"
        if candidate != name:
            warn(f"The MLflow experiment {name} was deleted. Logging to {candidate}.")
        return self.client.create_experiment(candidate)

    def log(self, values: dict[str, float], step: int, milliseconds: int) -> None:
        # After a kill, the steps since the last checkpoint come again.
        first = next(iter(values))
        if first not in self.logged_until:
            history = self.client.get_metric_history(self.id, first)
            self.logged_until[first] = max((point.step for point in history), default=-1)
        if step > self.logged_until[first]:
            metric = self.mlflow.entities.Metric
            self.client.log_batch(
                self.id, [metric(*pair, milliseconds, step) for pair in values.items()]
            )

    def upload(self, folder: Path, value: float) -> None:
        self.client.log_artifacts(self.id, str(folder), "model")
        self.client.set_tag(self.id, _MODEL_TAG, repr(value))
        self.model_metric = value

    def close(self, status: str) -> None:
        self.client.set_terminated(self.id, status)
