"""Training with no master: what each slot's process runs."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from determined import core, pytorch

from detvis.runtime import controller, harness
from detvis.runtime.failures import explaining_memory
from detvis.runtime.local.callbacks import Progress, Recorder
from detvis.runtime.local.job import Job, Steps
from detvis.runtime.local.run_folder import cannot_write
from detvis.runtime.project import load_trial_class, project_code


def run_slot(job: Job, distributed: core.DistributedContext | None = None) -> Steps:
    try:
        with explaining_memory("Training"):
            return _run(job, distributed)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise cannot_write(job.folder.path, error) from None
        raise


@contextmanager
def scratch_context(job: Job) -> Iterator[pytorch.PyTorchTrialContext]:
    """One slot, for a trial that is built and looked at, and leaves nothing behind."""
    with (
        tempfile.TemporaryDirectory() as folder,
        harness.local_context(
            job.config,
            checkpoints=Path(folder),
            tensorboard=Path(folder),
            steps_completed=0,
            use_gpu=job.use_gpu,
        ) as context,
    ):
        yield context


def _run(job: Job, distributed: core.DistributedContext | None) -> Steps:
    folder, latest = job.folder, job.folder.latest()
    before = latest.steps if latest else 0
    checkpoint = latest.path.name if latest else None
    validated = before if latest and before in folder.validations() else None
    with harness.local_context(
        job.config,
        checkpoints=folder.checkpoints,
        tensorboard=folder.tensorboard,
        steps_completed=before,
        use_gpu=job.use_gpu,
        distributed=distributed,
        latest_checkpoint=checkpoint,
    ) as context:
        trial = load_trial_class(job.spec, job.project)(context)
        trial.identity, trial.run_folder = folder.identity, folder
        callbacks: dict[str, harness.Callback] = {}
        if context.distributed.rank == 0:
            callbacks = {"recorder": Recorder(trial, folder, job.config), "bar": Progress(trial)}
        local = controller.LocalRun(checkpoint, validated, project_code(), callbacks)
        after = trial.fit(local)
        if context.distributed.rank == 0:
            folder.tidy()  # A last validation may have made an existing checkpoint the best.
        return Steps(before, after, after if trial.early_stop.has_ended else trial.plan.steps)
