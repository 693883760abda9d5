"""Opening a saved model with its task. One on this machine needs no network and no Determined."""

import hashlib
import importlib
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from detvis.errors import UserError, first_line, reject_urls
from detvis.system.garbage_collection import pausing_gc
from detvis.system.project_files import project_of_model, trial_module_of
from detvis.tasks.predict_result import ModelIdentity

if TYPE_CHECKING:
    from detvis.nn.model_folder import Saved
    from detvis.runtime.registry import Registry
    from detvis.tasks.predictor import Predictor
    from detvis.tasks.task import Task

Location = str | os.PathLike[str]

# By the name of the network. Each is imported only for its own models: timm is slow to import.
_BUILT_IN = {
    "retinanet": ("detection", "RETINANET"),
    "faster_rcnn": ("detection", "FASTER_RCNN"),
    "classifier": ("classification", "CLASSIFIER"),
    "cyclegan": ("translation", "CYCLEGAN"),
}


class Model(NamedTuple):
    saved: "Saved"
    task: "Task[Any, Any]"
    location: str  # on this machine

    def identify(self) -> ModelIdentity:
        """A registered name and version do not identify it: a master reuses version numbers."""
        import safetensors.torch

        from detvis.nn.model_folder import find_model
        from detvis.runtime.local.checkpoints import UUID

        # The registry's cache, a storage and a run all name a checkpoint's directory by its UUID.
        directory_name = find_model(self.location).absolute().parent.name
        return ModelIdentity(
            checkpoint_uuid=directory_name if UUID.fullmatch(directory_name) else None,
            weights_sha256=hashlib.sha256(safetensors.torch.save(self.saved.weights)).hexdigest(),
        )

    def predictor(self, device: str | None, window: Any = None, **options: Any) -> "Predictor[Any]":
        import torch

        from detvis.system.hardware import choose_device

        saved, options, where = (
            self.saved,
            self.task.checked_options(options),
            choose_device(device),
        )
        is_single = window and not isinstance(window, dict)  # A CycleGAN may have one per domain.
        if is_single and not -(2**31) <= window[0] < window[-1] < 2**32:
            raise UserError(
                "--intensity-window is the value for black, then a higher one for white."
            )
        if window:
            # `window` is for the inputs. A translation keeps the range of its training domain.
            stored = saved.description.preprocessing
            preprocessing = stored | {"training_window": stored.get("intensity_window")}
            description = replace(saved.description, preprocessing=preprocessing)
            saved = saved._replace(description=description.with_window(window))
        try:
            # Building a network draws random weights, which must not move the caller's generator.
            with torch.random.fork_rng(devices=[]):
                predictor: Predictor[Any] = self.task.load(saved, where, **options)
        except (LookupError, TypeError, ValueError) as error:
            reason = f"its description does not fit, at {first_line(error)}."
            raise _cannot_build(saved, reason) from None
        return predictor


def pinned(model: str) -> str:
    """A path as it is, or the UUID that a registered name stands for now."""
    registry = _registry_for(model, None, None)
    return registry.checkpoint_of(model) if registry else model


def _registry_for(model: str, master: str | None, downloaded_path: str | None) -> "Registry | None":
    """None for a path. A master that is given goes before a folder of the same name."""
    reject_urls(model)
    address = master or os.environ.get("DET_MASTER")
    may_be_a_name = bool(model.strip(". ")) and "/" not in model
    if os.path.exists(os.path.expanduser(model)) and not (master and may_be_a_name):
        return None
    if not (address and may_be_a_name):
        advice = ", or --master for a checkpoint's UUID or a registered name" * may_be_a_name
        raise UserError(
            f"{model} does not exist. Give a run folder, checkpoint or model folder{advice}."
        )
    from detvis.runtime.registry import Registry

    return Registry(address, downloaded_path)


def open_model(
    model: Location, master: str | None = None, downloaded_path: str | None = None
) -> Model:
    location = origin = os.fspath(model)
    if registry := _registry_for(origin, master, downloaded_path):
        location = str(registry.fetch(registry.checkpoint_of(origin)))
    with pausing_gc():
        from detvis.nn.model_folder import read_model
        from detvis.tasks.translation.released import is_generator_file

    if is_generator_file(location):
        from detvis.tasks.translation.task import CYCLEGAN

        return Model(CYCLEGAN.import_generators(location), CYCLEGAN, location)
    saved = read_model(location)._replace(origin=origin)
    name, own_class = (
        str(saved.description.architecture.get("name")),
        saved.description.data.get("task_class"),
    )
    task = (
        _own_task(Path(location), name, own_class) if own_class or name not in _BUILT_IN else None
    )
    if not task and name in _BUILT_IN:
        folder, constant = _BUILT_IN[name]
        task = getattr(importlib.import_module(f"detvis.tasks.{folder}.task"), constant)
    if not task or task.name != saved.description.task:
        raise _cannot_build(
            saved,
            f"no trial has the task {saved.description.task} with the network {name}. Run this "
            "command in the project that trained it, with its trial class in model_def.py.",
        )
    return Model(saved, task, location)


def _own_task(model: Path, network: str, task_class: str | None) -> "Task[Any, Any] | None":
    if not (project := project_of_model(model)):
        return None
    from detvis.runtime.project import load_trials

    for trial in load_trials(trial_module_of(model), project).values():
        if trial.task.network_name == network and task_class in (None, type(trial.task).__name__):
            return trial.task
    return None


def _cannot_build(saved: "Saved", reason: str) -> UserError:
    return UserError(f"{saved.origin} is not a network that detvis can build: {reason}")
