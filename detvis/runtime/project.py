"""Finding the trial class that a config names."""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

from detvis.config.files import Config, is_prediction
from detvis.errors import UserError
from detvis.runtime.trial import Trial
from detvis.system.garbage_collection import pausing_gc
from detvis.system.project_files import OWN_PROJECT

_TRIAL_SPEC = re.compile(r"([A-Za-z_][\w.]*):([A-Za-z_]\w*)\s*$")
_project_modules: list[str] = []


def trial_spec(config: Config) -> str:
    """`module:Class`, from the end of the entrypoint."""
    entrypoint = config.get("entrypoint")
    found = _TRIAL_SPEC.search(str(entrypoint[-1] if type(entrypoint) is list else entrypoint))
    if is_prediction(config):
        raise UserError(
            "This config predicts on a cluster, with `det experiment create`. On one machine, run: "
            "detvis predict MODEL INPUT --out DIR --slots N"
        )
    if not found:
        raise UserError(
            f"entrypoint is {entrypoint!r}. Write it as: "
            "exec python3 -m detvis.launch model_def:RetinaNetTrial"
        )
    return found[0].strip()


def project_folder(spec: str, config_path: Path) -> Path:
    """The nearest folder at or above the config that holds the trial's module, else our own."""
    file = spec.partition(":")[0].replace(".", "/") + ".py"
    for folder in (*config_path.resolve().parents, OWN_PROJECT):
        if (folder / file).is_file():
            return folder
    raise UserError(
        f"entrypoint names {spec}, but there is no {file} in or above the folder of {config_path}."
        " The trials that come with detvis are in model_def."
    )


def load_trials(module_name: str, project: Path) -> dict[str, type[Trial[Any, Any]]]:
    """Import it afresh, so that an edit or another project takes effect in the same process."""
    for name in (module_name, "model_def", "data", *_project_modules):
        sys.modules.pop(name, None)
    before = set(sys.modules)
    sys.path.insert(0, str(project))
    try:
        with pausing_gc():
            module = importlib.import_module(module_name)
    finally:
        sys.path.remove(str(project))
        new = sys.modules.keys() - before
        beside = (name for name in new if (project / f"{name}.py").is_file())
        _project_modules[:] = {module_name, *beside}
    return {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, Trial) and hasattr(value, "task")
    }


def load_trial_class(spec: str, project: Path) -> type[Trial[Any, Any]]:
    module_name, _, class_name = spec.partition(":")
    trials, module = load_trials(module_name, project), sys.modules[module_name]
    if class_name not in trials and isinstance(getattr(module, class_name, None), type):
        raise UserError(
            f"{spec} is not a trial of detvis. Derive it from a trial in model_def.py, such as "
            "DatasetTrial, and set its `task`. Run a plain PyTorchTrial with `det`."
        )
    if class_name not in trials:
        has = f"only: {', '.join(trials)}" if trials else "no trial of detvis"
        raise UserError(f"entrypoint names {spec}, but {module.__file__} has {has}.")
    for method in sorted(trials[class_name].__abstractmethods__):
        raise UserError(f"{spec} lacks the method {method}. Add it.")
    return trials[class_name]


def project_code() -> list[Path]:
    """The files of the last loaded trial that a user may have edited."""
    return [Path(str(sys.modules[name].__file__)) for name in _project_modules]
