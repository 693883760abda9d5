"""Determined's controller, which is the training loop everywhere. Its private calls are of 0.38.1.

It is built directly, because the public Trainer restarts the data on a local resume and cannot be
told where to store anything.
"""

import math
import pickle
import shutil
import sys
import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import determined as det
import numpy as np
import torch
from determined import pytorch

from detvis.config.determined_keys import DeterminedKeys
from detvis.config.files import section, without_secrets
from detvis.config.plan import Plan
from detvis.config.yaml_words import as_boolean
from detvis.errors import UserError, first_line
from detvis.nn.transfers import snapshot
from detvis.runtime.background import Background
from detvis.runtime.harness import Callback
from detvis.runtime.local.run_folder import cannot_write
from detvis.runtime.master import SearcherStop, cluster_info
from detvis.runtime.processes import TERMINATED, stop_signals
from detvis.training.storage import SECONDS_BETWEEN_CHECKPOINTS

# Agreeing to stop takes a round of messages, which is nothing beside a CPU's step.
_GPU_STEPS_BETWEEN_VOTES = 4
# Determined promises these a checkpoint that is on disk.
_READS_CHECKPOINTS = ("on_checkpoint_end", "on_checkpoint_write_end", "on_checkpoint_upload_end")


@dataclass(frozen=True)
class LocalRun:
    """What a master would know, for a run that has none."""

    checkpoint: str | None
    last_validation: int | None
    code: list[Path]
    callbacks: Mapping[str, Callback] = field(default_factory=dict)


class Saving(NamedTuple):
    background: Background
    run_identity: Callable[[], str]
    # Validation metrics that a master does not get.
    unreported: Container[str]


def fit(
    trial: pytorch.PyTorchTrial,
    context: pytorch.PyTorchTrialContext,
    plan: Plan,
    keys: DeterminedKeys,
    saving: Saving,
    local: LocalRun | None,
) -> int:
    """Train, and return the number of steps that the run has behind it."""
    config = context.get_experiment_config()
    context._exp_conf = without_secrets(config)  # Determined writes it into every checkpoint.
    controller = _Controller(
        trial_inst=trial,
        context=context,
        max_length=pytorch.Batch(plan.steps),
        checkpoint_period=pytorch.Batch(plan.checkpoint_period),
        validation_period=pytorch.Batch(_Steps(plan.validates_after)),
        reporting_period=pytorch.Batch(plan.report_period),
        steps_completed=context.get_initial_batch(),
        latest_checkpoint=local.checkpoint if local else _checkpoint_to_resume(context),
        local_training=local is not None,
        test_mode=False,
        searcher_metric_name=keys.metric,
        smaller_is_better=keys.smaller_is_better,
        # A run folder keeps the best by pruning the rest.
        checkpoint_policy="all" if local else config["checkpoint_policy"],
        step_zero_validation=bool(as_boolean(config.get("perform_initial_validation"))),
        global_batch_size=context.get_global_batch_size(),
        profiling_enabled=not local and bool(section(config, "profiling").get("enabled")),
    )
    controller.prepare(local, keys, saving)
    controller.run()
    assert controller.state
    if controller.signalled and not local and controller.has_steps_left:
        # A master takes status 0 for a finished trial, and restarts it after any other.
        sys.exit(TERMINATED)
    return controller.state.batches_trained


def _checkpoint_to_resume(context: pytorch.PyTorchTrialContext) -> str | None:
    """Not that of a warm start, whose weights the trial has taken already."""
    return cluster_info().latest_checkpoint if context.get_initial_batch() else None


class _Controller(pytorch._PyTorchTrialController):
    """Stops within a few steps, where Determined's waits for the next report.

    It saves when too long has passed since it last did, and from a copy, while training goes on.
    """

    def prepare(self, local: LocalRun | None, keys: DeterminedKeys, saving: Saving) -> None:
        self.local = local
        self.background, self._identity, self._unreported = saving
        self._last_path: Path | None = None
        self._best_metric: float | None = None
        self.signalled = self.stopping = self._signal_arrived = self._save_is_due = False
        reports, saves = self.reporting_period.should_stop, self.checkpoint_period.should_stop
        self.reporting_period = pytorch.Batch(_Steps(lambda step: self.stopping or reports(step)))
        self.checkpoint_period = pytorch.Batch(
            _Steps(lambda step: self._save_is_due or saves(step))
        )
        if local:
            self.callbacks.update(local.callbacks)
            self.val_from_previous_run = local.last_validation
        elif keys.rungs:
            self.callbacks["searcher"] = SearcherStop(self.context, keys.metric)
        self.hooks = [
            callback for callback in self.callbacks.values() if isinstance(callback, Callback)
        ]

    def _run(self) -> None:
        self._saved_at = time.monotonic()
        with stop_signals(self._note_signal):
            try:
                super()._run()
            finally:
                self._finish_writing()
            for callback in self.hooks:
                if not self.has_steps_left:
                    callback.on_finished()
                callback.before_exit()
            if uploader := self.core_context._tensorboard_manager:
                # Determined skips an upload within a second of the last, even the final one.
                uploader.last_sync -= 2
                self._upload_tb_files()
            # A rank that left with a failing status would get the chief killed as it writes.
            self.context.distributed.allgather(None)

    @property
    def has_steps_left(self) -> bool:
        return self._steps_until_complete(self.max_length) > 0

    def _steps_until_complete(self, train_unit: Any) -> int:
        has_ended = any(callback.has_ended for callback in self.hooks)
        return 0 if has_ended else super()._steps_until_complete(train_unit)

    def _note_signal(self) -> None:
        self._signal_arrived = True

    def _train_with_boundaries(
        self, training_enumerator: Iterator[Any], train_boundaries: list[Any]
    ) -> tuple[list[Any], list[Any]]:
        def timed() -> Any:
            began, batch = time.perf_counter(), next(training_enumerator)
            for callback in self.hooks:
                callback.on_waited(time.perf_counter() - began)
            return batch

        return super()._train_with_boundaries(iter(timed, None), train_boundaries)

    def _aggregate_training_metrics(self, training_metrics: list[Any]) -> dict[Any, Any]:
        def log(*arguments: Any, plain: Any = pytorch._log_tb_metrics) -> None:
            # `lr` gets one point per report, like the losses. A GPU idles while they are written.
            steps = [{k: v for k, v in step.items() if k != "lr"} for step in arguments[-1]]
            plain(*arguments[:-1], steps)

        with mock.patch.object(pytorch, "_log_tb_metrics", log):
            return super()._aggregate_training_metrics(training_metrics)

    def _validate(self) -> dict[str, Any]:
        train = self.core_context.train

        def report(
            steps_completed: int,
            metrics: dict[str, Any],
            plain: Any = train.report_validation_metrics,
        ) -> None:
            plain(steps_completed, {k: v for k, v in metrics.items() if k not in self._unreported})

        with mock.patch.object(train, "report_validation_metrics", report):
            return super()._validate()

    def _is_best_validation(self, now: float, before: float | None) -> bool:
        """Compare with this trial's best. `before` is the best of all trials in the experiment.

        After a restart the first validation counts as the best, which costs one checkpoint.
        """
        is_best = math.isfinite(now) and super()._is_best_validation(now, self._best_metric)
        if is_best:
            self._best_metric = now
        return is_best

    def _step_batch(self) -> None:
        super()._step_batch()
        assert self.state
        steps = self.state.batches_trained
        if not self.background.is_busy:
            self._finish_writing()
        for callback in self.hooks:
            callback.on_step_end(steps)
        on_several_gpus = self.context.distributed.size > 1 and self.context.device.type == "cuda"
        if not on_several_gpus or steps % _GPU_STEPS_BETWEEN_VOTES == 0:
            self._vote()

    def _vote(self) -> None:
        """All ranks must stop, or save, after the same step."""
        asked = self.core_context.preempt.should_preempt() or self.context.get_stop_requested()
        is_due = time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        votes = self.context.distributed.allgather((asked, self._signal_arrived, is_due))
        asked, signalled, self._save_is_due = map(any, zip(*votes, strict=True))
        self.stopping, self.signalled = asked or signalled, signalled and not asked

    def _stop_requested(self) -> None:
        # The last step ends with a validation, which a run that stops before it would never get.
        assert self.state
        self._vote()
        if self.stopping and self.has_steps_left:
            raise pytorch._ShouldExit

    def _checkpoint(self, already_exiting: bool) -> None:
        self._saved_at, self._save_is_due = time.monotonic(), False
        for callback in self.hooks:
            callback.before_checkpoint()
        self._finish_writing()
        is_awaited = any(
            det.util.is_overridden(getattr(callback, hook), pytorch.PyTorchCallback)
            for callback in self.callbacks.values()
            if not type(callback).__module__.startswith("detvis.")
            for hook in _READS_CHECKPOINTS
        )
        storage = self.core_context.checkpoint
        with (
            self._explaining_a_full_disk(),
            self.background.deferring(not is_awaited),
            mock.patch.object(storage, "store_path", partial(self._store, storage.store_path)),
        ):
            super()._checkpoint(already_exiting)

    @contextmanager
    def _store(self, store_path: Callable[..., Any], metadata: dict[str, Any]) -> Iterator[Any]:
        """Leaving `store_path` marks the checkpoint as whole, uploads it and tells the master."""
        with ExitStack() as stack:
            path, name = stack.enter_context(store_path(metadata))
            yield path, name
            metadata["run"] = self._identity()
            if self.local:  # A run folder deletes these, and no file of a user's.
                metadata["files"] = sorted(file.name for file in path.iterdir())
            self.background.run(stack.pop_all().close)

    def _save(self, path: Path) -> None:
        self._last_path, save = path, torch.save
        # Locally, Determined would copy the whole working folder, with whatever data and secrets.
        write_code = partial(_copy, self.local.code) if self.local else det.util.write_user_code

        def write_code_later(*arguments: Any) -> None:
            self.background.run(partial(write_code, *arguments))

        def save_later(state: object, file: Any, *arguments: Any, **options: Any) -> None:
            if file == str(path / "state_dict.pth"):
                self.background.run(partial(save, snapshot(state), file))
            else:  # A callback's own.
                save(state, file, *arguments, **options)

        with (
            mock.patch.object(det.util, "write_user_code", write_code_later),
            mock.patch.object(torch, "save", save_later),
        ):
            super()._save(path)

    def _finish_writing(self) -> None:
        with self._explaining_a_full_disk():
            self.background.wait()

    @contextmanager
    def _explaining_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, RuntimeError) as error:  # torch.save reports one as the latter.
            path = self._last_path
            if not self.local or not path or (path / "metadata.json").exists():
                raise
            shutil.rmtree(path, ignore_errors=True)
            raise cannot_write(path.parent, error) from None

    def _load(self, load_path: Path) -> None:
        _allow_numpy_random_state()

        def load(*arguments: Any, plain: Any = torch.load, **options: Any) -> Any:
            try:
                return plain(*arguments, **options)
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise UserError(
                    f"Cannot read the checkpoint {load_path}: {first_line(error)[:200]}. "
                    "In a run folder, move it away to resume from the one before."
                ) from None

        with mock.patch.object(torch, "load", load):
            super()._load(load_path)

    def _upload_tb_files(self) -> None:
        if not self.local:
            super()._upload_tb_files()
        elif self.is_chief:  # Uploading starts a new event file each time.
            self.context.get_tensorboard_writer().flush()


@dataclass(frozen=True)
class _Steps(Container[int]):
    """Determined takes a container of steps in place of a period."""

    includes: Callable[[int], bool]

    def __contains__(self, step: Any) -> bool:
        return self.includes(step)


def _copy(files: list[Path], checkpoint: Path, _on_cluster: bool) -> None:
    (checkpoint / "code").mkdir()
    for file in files:
        shutil.copyfile(file, checkpoint / "code" / file.name)


def _allow_numpy_random_state() -> None:
    """Checkpoints hold NumPy's random state, which torch 2.6 and later refuse to load unasked."""
    if hasattr(torch.serialization, "add_safe_globals"):
        rebuild_array = np.empty(0).__reduce__()[0]
        allowed: list[Any] = [rebuild_array, np.ndarray, np.dtype, type(np.dtype(np.uint32))]
        torch.serialization.add_safe_globals(allowed)
