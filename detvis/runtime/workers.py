"""Loader processes: how many, and when they end."""

import os
import signal
import threading
from typing import Any

import torch
from determined import pytorch

from detvis.system import hardware

MOST_WORKERS = 8
# A small classifier trains on an image faster than eight cores decode one.
MOST_CLASSIFIER_WORKERS = 14
# On a CPU, decoding is a small share of a step, and a worker takes a core from the network.
_CPU_CORES_PER_WORKER = 8


def default_workers(device: torch.device, slots_on_node: int, most: int = MOST_WORKERS) -> int:
    cores = hardware.cores() // slots_on_node
    wanted = max(1, cores - 1) if device.type == "cuda" else cores // _CPU_CORES_PER_WORKER
    return min(most, wanted)


def worker_options(
    context: pytorch.PyTorchTrialContext, n_cpu: int | None, most: int = MOST_WORKERS
) -> dict[str, Any]:
    """Arguments for a `DataLoader`."""
    if n_cpu is None:
        n_cpu = default_workers(context.device, context.distributed.local_size, most)
    options: dict[str, Any] = {"num_workers": n_cpu, "pin_memory": context.device.type == "cuda"}
    if n_cpu:
        # Forked workers share the annotations.
        options |= {"multiprocessing_context": "fork", "worker_init_fn": _follow_parent}
    return options


def _follow_parent(_worker: int) -> None:
    """A signal to the whole process group must leave workers alive until the run has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigtimedwait"):
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        threading.Thread(target=_exit_with, args=[os.getppid()], daemon=True).start()


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait([signal.SIGTERM], 0.5)
        if received and received.si_pid == parent:
            break
    os._exit(0)
