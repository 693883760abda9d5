"""What a local run has in place of a master's database and web page."""

import sys
from typing import Any

from tqdm import tqdm

from detvis.config.files import Config, config_text, without_secrets
from detvis.runtime import harness
from detvis.runtime.harness import Callback
from detvis.runtime.local.run_folder import RunFolder, headline
from detvis.runtime.trial import Trial
from detvis.system.files import write_atomically

_SECONDS_BETWEEN_LOGGED_BARS = 10


class Recorder(Callback):
    """Keeps the run folder. It writes nothing until the checkpoint is known to fit the config."""

    def __init__(self, trial: Trial[Any, Any], folder: RunFolder, resolved: Config) -> None:
        self.trial = trial
        self.folder = folder
        self.resolved = without_secrets(resolved)
        self.steps: int = trial.context.get_initial_batch()

    def on_training_start(self) -> None:
        if self.steps <= self.trial.plan.steps:
            write_atomically(self.folder.path / "config.yaml", config_text(self.resolved).encode())
        self.folder.rewind()
        self.folder.tidy()
        if self.steps < self.trial.plan.steps:
            harness.open_tensorboard_after(self.trial.context, self.steps)

    def on_step_end(self, steps: int) -> None:
        self.steps = steps

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        self._append("train", avg_metrics)

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        self._append("validation", metrics)

    def on_checkpoint_upload_end(self, uuid: str) -> None:
        self.trial.background.run(self.folder.tidy)

    def _append(self, split: str, metrics: dict[str, Any]) -> None:
        values = {k: float(v) for k, v in metrics.items() if k not in ("batches", "epochs")}
        epoch = self.steps / self.trial.plan.steps_per_epoch
        self.folder.append_metrics({"split": split, "batches": self.steps, "epoch": epoch} | values)


class Progress(Callback):
    def __init__(self, trial: Trial[Any, Any]) -> None:
        self.trial = trial
        self.bar: tqdm[Any] | None = None
        self.steps: int = trial.context.get_initial_batch()

    def on_training_start(self) -> None:
        done, total = self.trial.context.get_initial_batch(), self.trial.plan.steps
        interval = 0.2 if sys.stderr.isatty() else _SECONDS_BETWEEN_LOGGED_BARS
        if done < total:
            self.bar = tqdm(
                total=total, initial=done, unit="step", mininterval=interval, dynamic_ncols=True
            )

    def on_step_end(self, steps: int) -> None:
        self.steps = steps
        if self.bar is not None:
            self.bar.update()

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        loss = self.trial.losses.names[0]
        shown = f"{avg_metrics['images_per_second']:.1f} images/s, {loss} {avg_metrics[loss]:.3f}"
        if self.bar is not None:
            self.bar.set_postfix_str(shown, refresh=False)

    def on_validation_end(self, metrics: dict[str, Any]) -> None:
        scores = headline(metrics, self.trial.experiment.determined.metric)
        tqdm.write(f"Step {self.steps}: {scores}")

    def on_trial_shutdown(self) -> None:
        if self.bar is not None:
            self.bar.close()
