"""What the chief writes to TensorBoard, beside the metrics that Determined puts there."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from determined import pytorch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter, summary

from detvis.config.experiment import Experiment
from detvis.runtime.background import in_new_thread
from detvis.runtime.harness import Callback
from detvis.runtime.reducers import TrainingLosses
from detvis.tasks.thresholds import Outcomes
from detvis.urls import without_password

# uint8 [3, H, W], or a function that draws it from tensors on the host. A thread calls that.
Picture = Tensor | Callable[[], Tensor]

# The chief runs the network for the pictures, and all other GPUs wait for it.
_LEAST_STEPS_ON_GPUS = 500
# TensorBoard has a card for each.
_MOST_CURVES = 2000


class Board(Callback):
    def __init__(
        self,
        context: pytorch.PyTorchTrialContext,
        experiment: Experiment[Any, Any],
        last_step: int,
        losses: TrainingLosses,
        draw_samples: Callable[[], Mapping[str, Picture]],
    ) -> None:
        self.context, self.experiment, self.last_step = context, experiment, last_step
        self.losses, self.draw_samples = losses, draw_samples
        self.steps: int = context.get_initial_batch()
        self.is_chief = context.distributed.rank == 0
        self.interval = experiment.data.sample_interval
        if self.interval and context.device.type == "cuda" and context.distributed.size > 1:
            least = _LEAST_STEPS_ON_GPUS * experiment.hparams.global_batch_size
            self.interval = max(self.interval, least)
        self.painting: deque[tuple[int, Future[list[Any]]]] = deque()

    @property
    def writer(self) -> SummaryWriter:
        writer: SummaryWriter = self.context.get_tensorboard_writer()
        return writer

    def scalar(self, tag: str, value: float) -> None:
        self.writer.add_scalar(tag, value, self.steps)

    def pictures(self, draw: Callable[[], Mapping[str, Picture | float]]) -> None:
        """A thread calls `draw`, unless pictures are turned off. It may give numbers too."""
        if self.interval:
            self.painting.append((self.steps, in_new_thread(lambda: _encoded(draw))))

    def _write_pictures(self, wait: bool) -> None:
        # Not from the thread: Determined closes the writer whenever it uploads.
        while self.painting and (wait or self.painting[0][1].done()):
            steps, pictures = self.painting.popleft()
            for picture in pictures.result():
                self.writer._get_file_writer().add_summary(picture, steps)

    def precision_recall(self, outcomes: Outcomes, names: Sequence[str]) -> None:
        """A curve for each class, and one for all. Their thresholds are 0, 0.01 ... 1."""
        classes = outcomes.of_each_class() if len(names) <= _MOST_CURVES else {}
        each = {f"/{names[label]}": own for label, own in classes.items()}
        for name, own in {" of all classes": outcomes, **each}.items():
            counts = own.sweep()
            below = counts.wrong[0] - counts.wrong
            self.writer.add_pr_curve_raw(
                f"precision and recall{name}", counts.right, counts.wrong, below, counts.missed,
                counts.precision, counts.recall, self.steps, num_thresholds=len(below),
            )  # fmt: skip

    def on_training_start(self) -> None:
        if self.is_chief and self.steps < self.last_step:
            self._write_hyperparameters()

    def on_step_end(self, steps: int) -> None:
        """Draws the samples each time the run passes `interval` images, and at its end."""
        self.steps, batch = steps, self.experiment.hparams.global_batch_size
        due = self.interval and steps * batch % self.interval < batch
        draws = bool(self.is_chief and self.interval and (due or steps == self.last_step))
        self._write_pictures(wait=draws)
        if draws:
            samples = self.draw_samples()
            self.pictures(lambda: samples)

    def on_validation_start(self) -> None:
        self._write_pictures(wait=True)  # A loader that forks must not inherit the thread's locks.

    def before_exit(self) -> None:
        self._write_pictures(wait=True)

    def on_waited(self, seconds: float) -> None:
        self.losses.waited += seconds

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        if self.is_chief:
            self.scalar("Determined/share_waiting_for_data", self.losses.share_waiting)

    def _write_hyperparameters(self) -> None:
        """`add_hparams` would start a run of its own, with one value of each metric."""
        values = {
            key: value if isinstance(value, int | float) else without_password(str(value))
            for key, value in self.experiment.hparams
        }
        metrics = {f"Determined/val_{self.experiment.determined.metric}": 0.0}
        events = self.writer.file_writer
        assert events
        _, start, _ = summary.hparams(values, metrics)
        events.add_summary(start)


def _encoded(draw: Callable[[], Mapping[str, Picture | float]]) -> list[Any]:
    drawn = {tag: item() if callable(item) else item for tag, item in draw().items()}
    return [
        summary.image(tag, x, dataformats="CHW")
        if isinstance(x, Tensor)
        else summary.scalar(tag, x)
        for tag, x in drawn.items()
    ]
