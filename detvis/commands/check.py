"""`detvis check`: whether a config and its data can be trained, before a GPU is booked."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detvis.commands.check_prediction import check_prediction
from detvis.commands.in_project import in_project
from detvis.commands.train import default_folder, make_job
from detvis.config.determined_keys import read_determined_keys, refuse_unknown_keys, whole_number
from detvis.config.files import (
    PREDICT,
    Config,
    is_prediction,
    read_as_a_master,
    read_config,
    section,
)
from detvis.config.plan import plan_lines
from detvis.errors import UserError
from detvis.system.files import in_the_way, write_atomically
from detvis.system.project_files import project_of_config

if TYPE_CHECKING:
    from detvis.runtime.local.job import Job
    from detvis.sources.problems import Problems
    from detvis.sources.survey import Survey

REFUSED_BY_A_MASTER = "a master would refuse this config"


@dataclass
class CheckResult:
    # Whether training can start.
    ok: bool = False
    plan: dict[str, Any] = field(default_factory=dict)
    splits: dict[str, dict[str, int]] = field(default_factory=dict)
    # Each with its id, its name, and its images or boxes in each split.
    classes: list[dict[str, Any]] = field(default_factory=list)
    anchors: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[dict[str, Any]] = field(default_factory=list)
    contact_sheet: str | None = None
    dump: str | None = None


@in_project(project_of_config)
def check(
    config: str | os.PathLike[str],
    overrides: Mapping[str, object] | None = None,
    *,
    slots: int | None = None,
    sheet: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
    augmented: bool = False,
) -> CheckResult:
    """`slots` need not exist on this machine. `sheet` defaults to `runs/<name>-check.jpg`.

    With `augmented`, the sheet shows training's first samples. `dump` gets the labels as they were
    read, as COCO JSON.
    """
    from detvis.sources.problems import Problems

    result, problems, path = CheckResult(), Problems(), Path(config)
    for_cluster: list[tuple[str, str]] = []
    try:
        settings = read_config(path, overrides)
        refuse_unknown_keys(settings)
        asked = whole_number(settings, "resources.slots_per_trial") if slots is None else slots
        if is_prediction(settings):
            result.plan = {"trial": PREDICT, "slots": asked, "text": {}}
            _check_prediction(result, problems, path, settings, read_as_a_master(path, overrides))
            return _record_problems(result, problems)
        job = make_job(one_trial(settings), path, 0, None)
        from detvis.commands.contact_sheet import tiles_of_splits, tiles_of_training
        from detvis.runtime.project import load_trial_class
        from detvis.runtime.run_data import load_parent_index

        for_cluster = _cluster_warnings(read_as_a_master(path, overrides), settings, job.config)
        trial_class = load_trial_class(job.spec, job.project)
        experiment = trial_class.task.schema.read(job.config, job.config["hyperparameters"], 1)
        file = Path(sheet or f"{default_folder(settings, path)}-check.jpg")
        if (task := trial_class.task).has_datasets and dump:
            raise UserError("--dump is not available for a task with custom Datasets. Remove it.")
        if not task.has_datasets:
            parent = experiment.hparams.init_from
            inherited = load_parent_index(parent, task) if parent else None
            survey = task.survey(experiment.data.inherit_index(inherited))
            problems = survey.problems
            splits = _all_splits(survey)
            _count(result, splits)
            if "train" in splits:
                result.anchors = task.check_anchors(splits["train"], experiment.hparams, problems)
            if any(map(len, splits.values())):
                result.contact_sheet = _draw(tiles_of_splits(splits), file, not sheet, problems)
                result.dump = _dump(splits, Path(dump)) if dump else None
        trial_class.task.schema.read(job.config, job.config["hyperparameters"], asked or 1)
        if not problems.of("error"):
            trial = _rehearse(result, job, settings, trial_class, 1 if asked is None else asked)
            if augmented:
                result.contact_sheet = _draw(tiles_of_training(trial), file, not sheet, problems)
    except UserError as error:
        problems.error("config", path, error)
    for kind, message in for_cluster:
        problems.warning(kind, path, message)
    return _record_problems(result, problems)


def _check_prediction(
    result: CheckResult, problems: "Problems", path: Path, config: Config, master_config: Config
) -> None:
    from detvis.config.master_rules import find_restart_weaknesses, refusals

    result.plan["text"] = check_prediction(config, path, problems)
    for message in refusals(master_config):
        problems.error(REFUSED_BY_A_MASTER, path, message)
    for message in find_restart_weaknesses(config):
        problems.warning("on a cluster", path, message)


def _record_problems(result: CheckResult, problems: "Problems") -> CheckResult:
    result.ok = not problems.of("error")
    result.problems = [
        {
            "severity": group.severity,
            "kind": group.kind,
            "count": group.count,
            "examples": [example._asdict() for example in group.examples],
        }
        for group in problems.listed()
    ]
    return result


def one_trial(config: Config) -> Config:
    """A search, with each range at a value from its middle."""
    from detvis.config.search_space import filled, ranges

    hparams, searcher = section(config, "hyperparameters"), section(config, "searcher")
    read_determined_keys(config)
    chosen = {key: values.middle() for key, values in ranges(hparams)}
    single = {key: value for key, value in searcher.items() if not key.startswith("source_")}
    return config | {
        "hyperparameters": filled(hparams, chosen),
        "searcher": single | {"name": "single"},
    }


def _cluster_warnings(read: Config, ours: Config, typed: Config) -> list[tuple[str, str]]:
    """Each with its kind. None is an error, as the config does train on one machine."""
    from detvis.config.master_rules import misreadings, refusals, weaknesses

    return [
        *((REFUSED_BY_A_MASTER, text) for text in refusals(read)),
        *(("a master reads this differently", text) for text in misreadings(read, ours, typed)),
        *(("on a cluster", text) for text in weaknesses(ours)),
    ]


def _all_splits(survey: "Survey[Any]") -> dict[str, Any]:
    """What is wrong with one that training does not use is a warning."""
    splits, aside = dict(survey.used), survey.problems.as_warnings()
    first = vars(next(iter(splits.values()))) if splits else {}
    windows = {key: first[key] for key in ("window", "class_windows") if first.get(key)}
    for name, read in survey.unused.items():
        if name.startswith("trainval") and {"train", "validation"} <= splits.keys():
            continue
        try:
            splits[f"unused {name}" if name in splits else name] = replace(read(aside), **windows)
        except UserError as error:
            aside.warning("unused split", name, error)
    survey.problems.count_left_over(splits.values())
    return splits


def _count(result: CheckResult, splits: dict[str, Any]) -> None:
    from detvis.sources.records import class_counts

    result.splits = {name: split.counts() for name, split in splits.items()}
    classes: dict[str, dict[str, Any]] = {}
    for name, split in splits.items():
        for category, count in class_counts(split):
            row = classes.setdefault(category.name, category._asdict() | {"counts": {}})
            row["counts"][name] = row["counts"].get(name, 0) + count
    result.classes = sorted(classes.values(), key=lambda row: row["id"])


def _draw(tiles: Iterable[Any], file: Path, is_ours: bool, problems: "Problems") -> str | None:
    from detvis.commands.contact_sheet import contact_sheet, is_contact_sheet

    try:
        if file.exists() and not (is_ours or is_contact_sheet(file)):
            raise in_the_way(file, "--sheet")
        _write(file, contact_sheet(list(tiles), as_png=file.suffix.lower() == ".png"), "--sheet")
    except UserError as error:
        problems.warning("contact sheet", file, error)
        return None
    return str(file)


def _dump(splits: dict[str, Any], file: Path) -> str:
    from detvis.sources.dump import coco_document, is_dump

    if file.exists() and not is_dump(file):
        raise in_the_way(file, "--dump")
    _write(file, coco_document(splits, file.absolute().parent), "--dump")
    return str(file)


def _write(file: Path, content: bytes, option: str) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, content)
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Change {option}.") from None


def _rehearse(result: CheckResult, job: "Job", config: Config, trial_class: Any, slots: int) -> Any:
    """Build the trial as training would, with its first weights."""
    from torch import cuda

    from detvis.runtime.local.run import scratch_context

    with scratch_context(job) as context:
        trial = trial_class(context)
    result.notes = trial.notes()
    trial.experiment = replace(trial.experiment, determined=read_determined_keys(config))
    storage = trial.storage(config)
    # Several slots are GPUs, wherever the config is checked.
    gpus = slots if slots > 1 or cuda.is_available() else 0
    plan = storage.fitted(trial.plan_for(gpus), on_cluster=False)
    slots = slots or 1
    result.plan = asdict(plan) | {
        "trial": trial_class.__name__,
        "slots": slots,
        "global_batch_size": trial.hparams.global_batch_size,
        "per_slot_batch_size": trial.hparams.global_batch_size // slots,
        "epochs": plan.epochs,
        "lr": trial.schedule.peak,
        "checkpoint_bytes": storage.checkpoint_bytes,
        "storage_bytes": storage.total_bytes(plan),
        "text": {"slots": str(slots)}
        | plan_lines(trial.hparams, plan, trial.schedule.peak, slots)
        | {"storage": storage.summary(plan)},
    }
    return trial
