"""Several slots on one machine: a process each, and none listens to a network."""

import os
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path
from typing import Any

import torch
from determined import core

from detvis.config.experiment import Experiment
from detvis.errors import UserError
from detvis.runtime import harness
from detvis.runtime.local.job import Job, Steps
from detvis.runtime.local.run import run_slot
from detvis.runtime.processes import SlotProcesses, redirect_output
from detvis.runtime.trial import Trial
from detvis.training.tuning import require_host_memory, state_bytes

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def processes_for(slots_per_trial: int | None) -> tuple[int, bool]:
    """How many processes to run, and whether on GPUs. As on a cluster, 0 means one on the CPU."""
    slots, use_gpu = slots_per_trial or 1, slots_per_trial != 0 and torch.cuda.is_available()
    if use_gpu and slots > (gpus := torch.cuda.device_count()):
        raise UserError(
            f"{slots} slots need as many GPUs, and this machine has {gpus}. "
            "Add --slots 1, or more up to that, which trains the same model."
        )
    return slots, use_gpu


def require_room_for(
    trial_class: type[Trial[Any, Any]], experiment: Experiment[Any, Any], slots: int
) -> None:
    """Before any data is fetched, and before the CPU slots have each built their network."""
    with torch.device("meta"):
        require_host_memory(
            slots,
            state_bytes(trial_class.task.build(experiment.data, experiment.hparams, num_classes=2)),
        )


def run_slots(job: Job) -> tuple[Steps, bool]:
    """How far the run got, and whether a signal asked it to stop."""
    threads = max(1, torch.get_num_threads() // job.slots)
    with tempfile.TemporaryDirectory(prefix="detvis-") as folder:
        work = partial(_slot, job, Path(folder), threads)
        with SlotProcesses(work, range(job.slots), job.use_gpu) as processes:
            return processes.run()[0], processes.signalled


def _slot(job: Job, folder: Path, threads: int, rank: int) -> Steps:
    torch.set_num_threads(threads)
    if job.log:
        with job.log.open("a") as log:
            redirect_output(log.fileno())
    try:
        return run_slot(job, _join(job, rank, folder) if job.slots > 1 else None)
    except Exception as error:
        if job.log and not isinstance(error, UserError):
            traceback.print_exc()
        raise


def _join(job: Job, rank: int, folder: Path) -> core.DistributedContext:
    os.environ.update(
        USE_TORCH_DISTRIBUTED="1", GLOO_SOCKET_IFNAME=_LOOPBACK, NCCL_SOCKET_IFNAME=_LOOPBACK
    )
    backend, store = "nccl" if job.use_gpu else "gloo", f"file://{folder}/store"
    torch.distributed.init_process_group(backend, store, world_size=job.slots, rank=rank)
    return harness.private_distributed_context(rank, job.slots, folder)
