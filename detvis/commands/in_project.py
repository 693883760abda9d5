"""Running a command with its project's own copy of detvis, as a cluster would.

The project's `model_def.py` was written for that copy, and the user may have edited the copy too.
"""

import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from detvis.runtime.processes import stop_signals
from detvis.system.project_files import PACKAGE, has_other_copy

P = ParamSpec("P")
T = TypeVar("T")

_USE_THE_COPY = "import sys; sys.path[0] = sys.argv.pop(1); import detvis\n"
# It stops when its input is closed, which also happens if the caller dies.
_CALL = """
import os, pathlib, pickle, signal, threading
file = pathlib.Path(sys.argv[1])
name, arguments = pickle.loads(file.read_bytes())
def stop_with_input():
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
threading.Thread(target=stop_with_input, daemon=True).start()
try:
    outcome = getattr(detvis, name)(**arguments)
except detvis.UserError as error:
    outcome = error
file.write_bytes(pickle.dumps(outcome))
"""


def in_project(find: Callable[[Path], Path | None]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """For a command's function. `find` gives the project from the command's first argument."""

    def decorate(command: Callable[P, T]) -> Callable[P, T]:
        @wraps(command)
        def call(*args: P.args, **kwargs: P.kwargs) -> Any:
            arguments = inspect.signature(command).bind(*args, **kwargs).arguments
            arguments |= arguments.pop("options", {})
            if has_other_copy(project := find(Path(next(iter(arguments.values()))))):
                return _call_in_new_process(str(project), command.__name__, arguments)
            return command(*args, **kwargs)

        return call

    return decorate


def hand_over_command_line(project: Path | None) -> None:
    """If the project has another copy, that copy's command line replaces this process."""
    if has_other_copy(project):
        code = _USE_THE_COPY + "from detvis.cli import main; main(prog_name='detvis')"
        os.execv(sys.executable, [sys.executable, "-c", code, str(project), *sys.argv[1:]])


def _call_in_new_process(project: str, name: str, arguments: dict[str, Any]) -> Any:
    say = arguments.pop("say", print)
    arguments |= {k: list(v) for k, v in arguments.items() if hasattr(v, "__next__")}
    with tempfile.NamedTemporaryFile(prefix="detvis-") as file:
        Path(file.name).write_bytes(pickle.dumps((name, arguments)))
        command = [sys.executable, "-u", "-c", _USE_THE_COPY + _CALL, project, file.name]
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        child: Any = subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        with child, stop_signals(child.stdin.close):
            for line in child.stdout:
                say(line.removesuffix("\n"))
            was_stopped = child.stdin.closed
            child.wait()
        if child.returncode:
            raise KeyboardInterrupt if was_stopped else RuntimeError(f"detvis in {project} failed.")
        outcome = _Results(file).load()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class _Results(pickle.Unpickler):
    """Another release may keep a result's module in another folder."""

    def find_class(self, module: str, name: str) -> Any:
        files = PACKAGE.rglob(f"{module.split('.')[-1]}.py") if module.startswith("detvis.") else ()
        for file in (file for file in files if f"class {name}" in file.read_text()):
            module = ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts)
        return super().find_class(module, name)
