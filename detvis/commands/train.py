"""`detvis train`: one trial on this machine, from the config that a cluster would get.

What needs torch is imported late, so that `--help` and a misspelt key do not wait for it.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detvis.commands.in_project import in_project
from detvis.config.determined_keys import refuse_unknown_keys, whole_number
from detvis.config.files import Config, read_config, section
from detvis.errors import UserError
from detvis.runtime.local.job import Job, Steps
from detvis.runtime.local.run_folder import RunFolder
from detvis.system.files import json_object
from detvis.system.garbage_collection import pausing_gc
from detvis.system.project_files import project_of_config, remember_project

# Hyperparameters whose default has changed. Where the config omits one, a run keeps its value.
_CHANGED_DEFAULTS = ("flip", "max_detections")


@dataclass(frozen=True)
class TrainResult:
    folder: RunFolder
    steps: Steps
    # The line of `metrics.jsonl` for the model in `folder.model`. None before any validation.
    best: dict[str, Any] | None
    # Whether a signal asked the run's processes to stop, even if it came too late.
    signalled: bool = False

    @property
    def finished(self) -> bool:
        """False if a signal stopped the run early. The same call resumes it."""
        return self.steps.after >= self.steps.planned


@in_project(project_of_config)
def train(
    config: str | os.PathLike[str],
    overrides: Mapping[str, object] | None = None,
    *,
    slots: int | None = None,
    out: str | os.PathLike[str] | None = None,
) -> TrainResult:
    """Train, or resume, the run in `out` (default: `runs/<the config's name>`).

    `overrides` maps dotted keys to values. `slots` replaces `resources.slots_per_trial`, and 0
    means one process on the CPU. Raises `UserError` for what the caller can fix.
    """
    return run_job(prepare(Path(config), overrides or {}, slots, out))


def run_job(job: Job) -> TrainResult:
    from detvis.runtime.local.run import run_slot
    from detvis.runtime.local.slots import run_slots

    folder = job.folder
    with folder.claim():
        remember_project(folder.identity(), job.project, job.spec.partition(":")[0])
        steps, signalled = run_slots(job) if job.slots > 1 or job.log else (run_slot(job), False)
        return TrainResult(folder, steps, folder.published(), signalled)


def prepare(
    path: Path,
    overrides: Mapping[str, object],
    slots: int | None,
    out: str | os.PathLike[str] | None,
) -> Job:
    return make_job(read_config(path, overrides), path, slots, out, resumes=True)


def make_job(
    config: Config,
    path: Path,
    slots: int | None,
    out: str | os.PathLike[str] | None,
    resumes: bool = False,
) -> Job:
    """Check all that can be checked without the data, and fill in the defaults."""
    config = dict(config)
    refuse_unknown_keys(config)
    _refuse_what_needs_a_master(config)
    if slots is not None:
        config["resources"] = section(config, "resources") | {"slots_per_trial": slots}
    slots = whole_number(config, "resources.slots_per_trial")
    with pausing_gc():
        from detvis.config.search_space import filled
        from detvis.runtime.local.slots import processes_for, require_room_for
        from detvis.runtime.project import load_trial_class, project_folder, trial_spec

    slots, use_gpu = processes_for(slots)

    spec = trial_spec(config)
    project = project_folder(spec, path)
    trial_class = load_trial_class(spec, project)
    where = Path(out or default_folder(config, path))
    if resumes:
        config = as_begun(config, [where])
    experiment = trial_class.task.schema.read(
        config, filled(section(config, "hyperparameters"), {}), slots
    )
    if slots > 1 and not use_gpu:
        require_room_for(trial_class, experiment, slots)
    keys = experiment.determined
    config["data"] = experiment.data.model_dump(mode="json")
    for key in ("source", "validation_source"):
        config["data"][key] = _absolute(config["data"][key])
    config["hyperparameters"] = experiment.hparams.model_dump()
    config["reproducibility"] = {"experiment_seed": keys.seed}

    folder = RunFolder(where, keys.metric, keys.smaller_is_better)
    return Job(config, spec, project, folder, slots, use_gpu)


def as_begun(config: Config, runs: Iterable[Path]) -> Config:
    """With the keys that runs of an earlier release need, to keep their hold-out and length."""
    from detvis.nn.model_folder import reading_keys

    for run in runs:
        if checkpoint := RunFolder(run, "", True).latest():
            hparams = section(config, "hyperparameters")
            began = json_object(checkpoint.path / "load_data.json").get("hparams", {})
            if not began.get("batch_rule"):
                hparams = {"batch_rule": False} | hparams
            hparams = {key: began[key] for key in _CHANGED_DEFAULTS if key in began} | hparams
            data = section(config, "data") | reading_keys(checkpoint.path / "model")
            return config | {"data": data, "hyperparameters": hparams}
    return config


def _absolute(source: Any) -> Any:
    if isinstance(source, list):
        return list(map(_absolute, source))
    return os.path.abspath(source) if source and os.path.exists(source) else source


def default_folder(config: Config, path: Path) -> Path:
    return Path("runs", re.sub(r"\W+", "-", str(config.get("name") or "")).strip("-") or path.stem)


def _refuse_what_needs_a_master(config: Config) -> None:
    searcher = section(config, "searcher")
    if searcher.get("name", "single") != "single":
        raise UserError(
            f"searcher.name is {searcher['name']}, and `detvis train` runs one trial. "
            "Run `detvis search`, or `det experiment create` on a cluster."
        )
    for key in ("source_checkpoint_uuid", "source_trial_id"):
        if searcher.get(key):
            raise UserError(f"searcher.{key} needs a master. Use hyperparameters.init_from.")
