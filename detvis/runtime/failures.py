"""Why a trial failed, and whether another try would fail too.

A master restarts a failed trial five times, unless a line of its log matches a `log_policies`
entry. So the last line says which it is, and the configs have an entry for it.
"""

import re
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from detvis.errors import MAY_PASS, SIZE_KEYS, WILL_RECUR, TransientError, UserError, first_line

_BUGS = (
    *(ArithmeticError, AssertionError, AttributeError, ImportError, LookupError, NameError),
    *(NotImplementedError, SyntaxError, TypeError),
)
# How the allocators of torch, NumPy, C++ and the system say it.
_OUT_OF_MEMORY = re.compile(
    "(CUDA|HIP)( error:)? out of memory|DefaultCPUAllocator|Unable to allocate|bad_alloc"
    "|Cannot allocate memory"
)
# NCCL quotes the failed system call on a later line. Its ENOMEM does not depend on the batch size.
_NCCL_ERROR = re.compile("NCCL error|nccl[A-Za-z]+Error")
_LOCKED_MEMORY_ERROR = re.compile(r"ibv_\w+ failed.*Cannot allocate memory")
_USE_LESS = (
    "Set a smaller hyperparameters.micro_batch_size or .global_batch_size, or a smaller input size "
    f"({SIZE_KEYS})."
)
_ADVICE_BY_EXIT_CODE: dict[int | None, str] = {
    -signal.SIGKILL: (
        "If memory ran out, use fewer slots or a smaller hyperparameters.micro_batch_size. "
    ),
    -signal.SIGABRT: "A library aborted it, as NCCL does after a timeout: see its output above. ",
}
# The count of the kernel's kills in this container, in each version of cgroups.
_OOM_COUNTS = ("/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control")


class Crash(RuntimeError):
    """Another process's exception, with its traceback as the message."""


class Bug(Crash):
    """One that the same code will raise again."""


def portable(error: BaseException, where: str) -> UserError | Crash:
    """In a form that another process can unpickle."""
    if isinstance(error, UserError | Crash):
        return error
    if explained := _out_of_memory(error, where):
        return explained
    text = f"{where} failed.\n{''.join(traceback.format_exception(error))}"
    return Bug(text) if isinstance(error, _BUGS) else Crash(text)


@contextmanager
def explaining_memory(where: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if explained := _out_of_memory(error, where):
            raise explained from None
        raise


def _out_of_memory(error: BaseException, where: str) -> UserError | None:
    if _LOCKED_MEMORY_ERROR.search(str(error)):
        return TransientError(
            f"{where} could not lock memory for RDMA. Add IPC_LOCK to environment.add_capabilities,"
            f" or raise the container's memlock limit. {error}"
        )
    if _NCCL_ERROR.search(str(error)):
        return None
    if not (isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))):
        return None
    return UserError(f"{where} ran out of memory ({first_line(error)[:200]}). {_USE_LESS}")


def death(name: str, exit_code: int | None, for_memory: bool) -> UserError:
    if for_memory:
        return UserError(f"{name} died, as the system ran out of memory. {_USE_LESS}")
    advice = _ADVICE_BY_EXIT_CODE.get(exit_code, "")
    return TransientError(
        f"{name} died (exit code {exit_code}). {advice}The run can resume from its last checkpoint."
    )


def oom_kills() -> int:
    for file in _OOM_COUNTS:
        with suppress(OSError):
            return sum(map(int, re.findall(r"^oom_kill (\d+)", Path(file).read_text(), re.M)))
    return 0


def likeliest_cause(errors: list[Exception]) -> Exception:
    """The other slots' errors are lost connections."""
    return min(errors, key=lambda error: (not isinstance(error, UserError), type(error) is not Bug))


def announce(error: BaseException) -> None:
    """Ends the log. A master takes `ERROR:` for the line's level."""
    error = portable(error, "The trial")
    recurs = isinstance(error, UserError | Bug) and not isinstance(error, TransientError)
    message = str(error).strip()
    if isinstance(error, Crash):
        print(message, file=sys.stderr)
        message = f"{message.splitlines()[-1]} (The traceback is above.)"
    print(f"ERROR: {WILL_RECUR if recurs else MAY_PASS}: {message}", file=sys.stderr, flush=True)
