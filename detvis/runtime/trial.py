"""What all trials share: data, network, exact resume, guards, TensorBoard and the model folder."""

import tempfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from determined import pytorch
from torch import nn

from detvis.config.batch_rule import with_moments
from detvis.config.files import Config, section
from detvis.config.plan import Plan, make_plan, plan_lines
from detvis.config.search_space import count_trials
from detvis.nn.model_folder import write_model
from detvis.nn.transfers import snapshot
from detvis.runtime import controller, harness, master, run_data
from detvis.runtime.allocation import require_usable_gpus
from detvis.runtime.average import Average
from detvis.runtime.background import Background
from detvis.runtime.board import Board, Picture
from detvis.runtime.callbacks import FiniteGuard, ModelWriter, SharedStatistics
from detvis.runtime.early_stop import EarlyStop
from detvis.runtime.local.run_folder import RunFolder
from detvis.runtime.reducers import TrainingLosses
from detvis.runtime.replay_safety import are_unedited
from detvis.runtime.resume import Resume
from detvis.runtime.stepper import Stepper
from detvis.runtime.tracking import Tracker, has_tracking
from detvis.settings import Data, Hyperparameters
from detvis.sources.image_index import INDEX_DTYPE, ImageIndex
from detvis.sources.unused_keys import read_with_all_keys
from detvis.system.code_identity import describe_object
from detvis.system.hardware import require_supported_device
from detvis.system.model_files import INDEX_FILE
from detvis.system.text import brief
from detvis.tasks.task import Task
from detvis.training.schedule import Schedule, warmup_then_decay
from detvis.training.storage import Storage, checkpoint_bytes
from detvis.training.tuning import Tuning, Workload

D = TypeVar("D", bound=Data)
H = TypeVar("H", bound=Hyperparameters)

# With more classes, a master gets no metric of a single class. It would store and log each one.
_MOST_CLASSES_REPORTED = 20


class Trial(pytorch.PyTorchTrial, Generic[D, H]):
    """A subclass sets `task` and writes Determined's usual methods.

    After `super().__init__`, it can use `hparams`, `splits`, `network`, `stepper`, `schedule`,
    `losses` and `board`. It may override the five methods that follow `__init__`.
    """

    task: Task[D, H]

    def __init__(self, context: pytorch.PyTorchTrialContext) -> None:
        self.context, task = context, self.task
        harness.replace_legacy_trainer(context, self.fit)
        if master.is_present():  # `entrypoint: model_def:Trial` bypasses the launcher's check.
            require_usable_gpus(master.cluster_info())
        require_supported_device(context.device)
        master.restore_words(context)
        self.experiment = experiment = task.schema.read(
            context.get_experiment_config(), context.get_hparams(), context.distributed.size
        )
        # A resumed run does not need its first weights, which may be gone.
        is_new, asked, data = context.get_initial_batch() == 0, experiment.hparams, experiment.data
        self._warm_start = master.WarmStart.of(context) if is_new else None
        if self._warm_start:
            asked = asked.model_copy(update={"init_from": self._warm_start.path})
        # A local run sets both. `identity` names the run through all of its restarts.
        self.identity: Callable[[], str] = harness.trial_identity
        self.run_folder: RunFolder | None = None

        naming_source = self._warm_start.naming_source if self._warm_start else nullcontext
        with naming_source():
            self._inherited = self._load_inherited_index(asked.init_from, is_new)
            splits = (
                read_with_all_keys(task.read, data)
                if task.has_datasets
                else task.read(data.inherit_index(self._inherited))
            )
            self.hparams, self.splits = task.resolve(replace(experiment, hparams=asked), splits)
        self.plan = self.plan_for()
        self.hparams = with_moments(self.hparams, self.plan.stretch)
        self.stepper = Stepper(context, experiment)
        torch.manual_seed(experiment.determined.seed)  # Only the first weights depend on this.
        # All weights, with no DDP around them: one rank may run it alone.
        self.network: Any = task.build(data, self.hparams, len(self.splits.classes))
        self.stepper.place(self.network, task.channels_last)
        self.description = task.describe(self.network, data, self.hparams, self.splits)
        # What the last validation has chosen, such as a threshold. The model folder keeps it.
        self.calibration: dict[str, float] = {}
        with naming_source():
            self._taken = is_new and task.initialise(self.network, self.description, data, asked)

        self.losses = context.wrap_reducer(TrainingLosses(context), for_validation=False)
        self.background = Background()
        self._resolved = replace(experiment, hparams=self.hparams)
        self.board = Board(context, self._resolved, self.plan.steps, self.losses, self._samples)

    def build_schedule(self) -> Schedule:
        """The learning rate of each step."""
        hparams: Any = self.hparams
        return warmup_then_decay(hparams, self.plan)

    def workload(self) -> Workload:
        """What `auto` goes by when it splits a batch, compiles, or captures CUDA graphs."""
        norms = (
            layer
            for layer in self.network.modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
        )
        return Workload(splits_exactly=not any(layer.training for layer in norms))

    def draw_samples(self) -> Mapping[str, Picture]:
        """Pictures of fixed validation images, by TensorBoard tag."""
        return {}

    def notes(self) -> list[str]:
        """What the plan should point out."""
        layers = (layer for layer in self.network.modules() if layer.training)
        if any(isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p for layer in layers):
            return [*self.splits.notes, "dropout makes this run's result depend on its slots"]
        return list(self.splits.notes)

    def callback_bytes(self) -> int:
        """What this trial's own callbacks add to a checkpoint."""
        return 0

    @cached_property
    def schedule(self) -> Schedule:
        return self.build_schedule()

    @property
    def can_replay(self) -> bool:
        """Whether this is a shipped trial, with no edit and no subclass."""
        return are_unedited(cls for cls in type(self).__mro__ if cls not in Trial.__mro__)

    def plan_for(self, gpus: int | None = None) -> Plan:
        """For this run's GPUs, unless given another number."""
        if gpus is None:
            gpus = self.context.distributed.size if self.context.device.type == "cuda" else 0
        return make_plan(
            self.experiment, self.samples_per_pass(), self.splits.validation_images, gpus
        )

    def samples_per_pass(self) -> int:
        """Over the training data."""
        return len(self.splits)

    def storage(self, config: Config | None = None) -> Storage:
        """What the experiment stores on a cluster. The optimizers must be wrapped."""
        size = checkpoint_bytes(self.network, self.context.optimizers) + self.callback_bytes()
        size += INDEX_DTYPE.itemsize * (len(self.splits) + self.splits.validation_images)
        if self.hparams.ema_epochs:
            size += sum(w.nbytes for w in self.network.parameters() if w.requires_grad)
        config = config or self.context.get_experiment_config()
        policy = config.get("checkpoint_policy") or "best"
        return Storage(self.experiment, size, count_trials(config), policy)

    def fit(self, local: controller.LocalRun | None = None) -> int:
        """Train, and return the number of steps that the run has behind it."""
        self.plan = self.storage().fitted(self.plan, on_cluster=not local)
        classes, overall = self.description.class_names, self.task.schema.metrics.keys()
        many = classes if len(classes) > _MOST_CLASSES_REPORTED else ()
        unreported = {f"{metric}_{name}" for metric in overall for name in many} - overall
        saving = controller.Saving(self.background, self.identity, unreported)
        keys = self.experiment.determined
        steps = controller.fit(self, self.context, self.plan, keys, saving, local)
        if self.early_stop.has_ended and self.context.distributed.rank == 0:
            print(
                f"Ended early: {keys.metric} has not improved since step "
                f"{self.early_stop.state['best_step']}. To go on, raise hyperparameters.patience."
            )
        return steps

    def build_callbacks(self) -> dict[str, pytorch.PyTorchCallback]:
        name = type(self).__name__
        epochs = self.hparams.ema_epochs
        self._average = (
            Average(self.network, epochs * self.plan.steps_per_epoch) if epochs else None
        )
        keys, steps = self.experiment.determined, self.context.get_initial_batch()
        self.early_stop = EarlyStop(keys, self.plan, self.hparams.patience, steps)
        self._resume = Resume(
            name, self.stepper, self.splits, self._describe_transforms(), self._start
        )
        callbacks: dict[str, pytorch.PyTorchCallback] = {
            "start": self._resume,
            # It must come before all that read the weights.
            **({"average": self._average} if self._average else {}),
            "guard": FiniteGuard(self.losses, self.network),
            "statistics": SharedStatistics(self.context, self.network),
            "model": ModelWriter(self._write_model, self.calibration),
            "samples": self.board,
            EarlyStop.name: self.early_stop,
        }
        if self.context.distributed.rank == 0 and has_tracking():
            run = name, self.identity(), self._write_model, self.run_folder
            callbacks["mlflow"] = Tracker(self.context, self._resolved, *run)
        return callbacks

    def get_batch_length(self, batch: Any) -> int:
        return len(batch)

    def _load_inherited_index(self, init_from: str | None, is_new: bool) -> ImageIndex | None:
        """Return the images that trained the first weights, or None if they are unknown."""
        searcher = section(self.context.get_experiment_config(), "searcher")
        has_source = searcher.get("source_trial_id") or searcher.get("source_checkpoint_uuid")
        if self.task.has_datasets or not (init_from or has_source):
            return None
        if is_new:
            return run_data.load_parent_index(init_from, self.task) if init_from else None
        checkpoint = harness.get_latest_checkpoint(self.context)
        assert checkpoint
        with tempfile.TemporaryDirectory(prefix="detvis-") as directory:
            harness.download_model(self.context, checkpoint, Path(directory))
            return run_data.select_inherited_images(run_data.read_index(directory))

    @cached_property
    def _image_index(self) -> ImageIndex:
        inherited = [] if self._inherited is None else [self._inherited]
        return np.concatenate([run_data.index_splits(self.splits), *inherited])

    def _describe_transforms(self) -> dict[str, Any]:
        """Return the user's training transforms as dotted keys, which a resume compares."""
        samples = getattr(self, "training_set", None)
        description = describe_object("training_transform", getattr(samples, "transform", None))
        for index, records in enumerate(run_data.list_records(self.splits.train)):
            dataset = getattr(records, "dataset", records)
            transform = getattr(dataset, "transform", None)
            description |= describe_object(f"datasets[{index}].transform", transform)
        return description

    def _start(self, earlier: Tuning | None) -> None:
        self.stepper.configure(self.network, self.workload(), self.plan.steps, earlier)
        if self._warm_start:
            self._warm_start.discard()
        if self.context.distributed.rank == 0:
            rows = [f"  {name:<10} {brief(text)}" for name, text in self._plan_rows()]
            print("\n".join([f"Plan for {type(self).__name__}", *rows]), flush=True)

    def _plan_rows(self) -> list[tuple[str, str]]:
        tuning, slots = self.stepper.tuning, self.context.distributed.size
        parts = tuning.per_slot_batch_size // tuning.micro_batch_size
        lines = {"data": self.splits.summary(), "slots": f"{slots} on {tuning.device_type}"}
        lines |= plan_lines(self.hparams, self.plan, self.schedule.peak, slots)
        lines["batch"] += f", in {parts} micro-batches of {tuning.micro_batch_size}" * (parts > 1)
        lines["precision"] = tuning.precision
        lines["precision"] += ", with gradients exchanged in 16 bits" * tuning.compress_gradients
        lines["kernels"] = "to be compiled at the first step" if tuning.compile else "not compiled"
        lines["kernels"] += ", and replayed as CUDA graphs" * tuning.cuda_graphs
        if self._taken:
            source = self._warm_start.describe() if self._warm_start else self.hparams.init_from
            lines["starts"] = f"from {source}, with {self._taken}"
        if master.is_present():
            lines["storage"] = self.storage().summary(self.plan)
            lines["to watch"] = master.tensorboard_command()
        if steps := self.context.get_initial_batch():
            lines["resumes"] = f"after step {steps}"
        notes = self.notes()
        if (
            getattr(self.experiment.hparams, "flip", None) == "auto"
            and not dict(self.hparams)["flip"]
        ):
            notes.append("flip is off, because one class is the mirror image of another")
        if self._taken and self._inherited is None and not self.task.has_datasets:
            notes.append(
                f"the first weights have no {INDEX_FILE}, and their run's data is not here, so "
                "validation images that they were trained on cannot be excluded"
            )
        if self.experiment.determined.records_per_epoch:
            notes.append("records_per_epoch is not used: an epoch's length comes from the data")
        if self.hparams.cuda_graphs is True and not tuning.cuda_graphs:
            notes.append("cuda_graphs is off: it needs a GPU, and on several no `norm: batch`")
        is_auto_on_gpu = self.hparams.cuda_graphs == "auto" and tuning.device_type == "cuda"
        if is_auto_on_gpu and not self.workload().can_replay:
            notes.append(
                "cuda_graphs is off for a custom or edited trial. Set it to true if compute_losses "
                "takes all that varies from the batch"
            )
        unsynchronised = parts > 1 or (slots > 1 and tuning.device_type != "cuda")
        if unsynchronised and not self.workload().splits_exactly:
            notes.append(
                f"batch norm sees {tuning.micro_batch_size} images of a slot at a time, "
                "so this run's result depends on its slots and micro-batch"
            )
        return [*lines.items(), *(("note", note) for note in notes)]

    def _averaged(self) -> AbstractContextManager[None]:
        return self._average.in_use() if self._average else nullcontext()

    @torch.no_grad()
    def _samples(self) -> Mapping[str, Picture]:
        self.network.eval()
        with self._averaged():
            samples = self.draw_samples()
        self.network.train()
        return samples

    def _write_model(self, folder: Path) -> None:
        inference = self.description.inference | {"precision": self.stepper.tuning.precision}
        inference |= self.calibration
        data: dict[str, Any] = {"reader_version": self.experiment.data.reader_version}
        data["validation"] = self._resume.digests["content"][1]
        if not type(self.task).__module__.startswith("detvis."):
            data["task_class"] = type(self.task).__name__
        description = replace(self.description, inference=inference, data=data)
        with self._averaged():
            weights = snapshot(self.network.state_dict())
        self.background.run(partial(write_model, folder, description, weights))
        if not self.task.has_datasets:
            self.background.run(lambda: np.save(folder / INDEX_FILE, self._image_index))
