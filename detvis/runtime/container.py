"""A trial's container: a process for each of its slots, and a last line that says why it failed.

Determined's own launcher is not used. It fails on 0 slots, ends the log with a traceback of its
own, and kills the ranks 30 s after a SIGTERM, whether or not they have saved.
"""

import multiprocessing
import os
import signal
import sys
import threading
import time
from functools import partial
from pathlib import Path

import determined as det

from detvis.config.files import PREDICT
from detvis.runtime import failures
from detvis.runtime.allocation import get_slot_counts, require_usable_gpus
from detvis.runtime.processes import TERMINATED, SlotProcesses

_DEFAULT_C10D_PORT = "29400"
_SECONDS_FOR_OTHER_NODES = 10


def run_container(spec: str, info: det.ClusterInfo) -> int:
    """The exit status."""
    counts, node = get_slot_counts(info), info.container_rank
    first, is_shared = sum(counts[:node]), sum(counts) > 1
    if is_shared:
        _describe_group(info, counts)
    _pass_on_signals()
    work, ranks = partial(_slot, spec, first), range(first, first + max(1, counts[node]))
    try:
        with SlotProcesses(work, ranks, bool(info.gpu_uuids), label_output=is_shared) as processes:
            try:
                return max(processes.run())
            except Exception as error:
                # The other nodes notice a rank that has died, and would not wait.
                if len(counts) > 1 and len(multiprocessing.active_children()) == len(ranks):
                    _let_another_node_report(error, is_first=node == 0)
                raise
    except KeyboardInterrupt:
        return TERMINATED


def _let_another_node_report(error: Exception, is_first: bool) -> None:
    """A master kills all containers when one has failed, so the log has one report.

    Most errors are the same on all nodes. A plain crash may be the effect of another node's error.
    """
    may_be_an_effect = type(error) is failures.Crash
    time.sleep(_SECONDS_FOR_OTHER_NODES * (may_be_an_effect + (not is_first)))


def _describe_group(info: det.ClusterInfo, counts: list[int]) -> None:
    """The variables that torchrun would set, and those that Determined adds."""
    node, chief = info.container_rank, info.container_addrs[0]
    os.environ.update(
        USE_TORCH_DISTRIBUTED="True",
        DET_CHIEF_IP=chief,
        MASTER_ADDR=chief if len(counts) > 1 else "localhost",
        MASTER_PORT=os.environ.get("C10D_PORT", _DEFAULT_C10D_PORT),
        WORLD_SIZE=str(sum(counts)),
        LOCAL_WORLD_SIZE=str(counts[node]),
        GROUP_RANK=str(node),
        GROUP_WORLD_SIZE=str(len(counts)),
    )
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    # The master's `task_container_defaults.dtrain_network_interface`.
    if interface := os.environ.get("DET_INTER_NODE_NETWORK_INTERFACE"):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if counts[node] > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def _pass_on_signals() -> None:
    def ask_for_stack_traces(number: int, _frame: object) -> None:
        for process in multiprocessing.active_children():
            assert process.pid
            os.kill(process.pid, number)

    def stop_after(parent: int) -> None:
        # With no `exec` in the entrypoint, a SIGTERM ends the shell that started us.
        while os.getppid() == parent:
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGUSR1, ask_for_stack_traces)
    threading.Thread(target=stop_after, args=[os.getppid()], daemon=True).start()


def _slot(spec: str, first_rank: int, rank: int) -> int:
    if "WORLD_SIZE" in os.environ:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank - first_rank))
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    return run_rank(spec)


def run_rank(spec: str) -> int:
    """The exit status, unless it raises."""
    from detvis.runtime import master

    require_usable_gpus(master.cluster_info())
    if spec == PREDICT:
        from detvis.runtime.batch_inference import run_batch_inference

        run_batch_inference()
        return 0
    from determined import pytorch

    from detvis.runtime.project import load_trial_class

    trial_class = load_trial_class(spec, Path.cwd())
    try:
        with pytorch.init(hparams=master.cluster_info().trial.hparams) as context:
            det.common.set_logger(bool(context.get_experiment_config().get("debug")))
            trial_class(context).fit()
    except SystemExit as leaving:
        if leaving.code not in (0, TERMINATED):  # Determined leaves with 0 after `InvalidHP`.
            raise
        return int(leaving.code or 0)
    return 0
