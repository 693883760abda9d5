"""`detvis evaluate`: a saved model's metrics, on its run's validation data or on other data."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from detvis.commands.in_project import in_project
from detvis.commands.load import DetectorKeywords
from detvis.config.files import Config, with_paths_as_text
from detvis.errors import UserError
from detvis.runtime.saved_model import Location, open_model
from detvis.system.model_files import INDEX_FILE
from detvis.system.project_files import project_of_model
from detvis.urls import with_public_urls

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from detvis.nn.model_folder import Saved
    from detvis.report.page import Section
    from detvis.settings import Data
    from detvis.sources.image_index import ImageIndex
    from detvis.tasks.predictor import Evaluation

_FOR_ANY_SOURCE = {"downloaded_path", "classes", "near_duplicates"}
_METRICS_IN_A_COLUMN = 6


@in_project(project_of_model)
def evaluate(
    model: Location,
    source: Location | None = None,
    *,
    split: str | None = None,
    overrides: Mapping[str, object] | None = None,
    extractor: str | None = None,
    report: Location | None = None,
    master: str | None = None,
    device: str | None = None,
    **options: "Unpack[DetectorKeywords]",
) -> "Evaluation":
    """`source` gives its validation split, else its test split, else all of its images.

    `split` names another, of `source` or of the run's own data. `overrides` sets keys that start
    with `data.`. `extractor` is for a CycleGAN. `report` is a folder for an HTML page.
    Images that trained the model are scored only with the `split` train.
    """
    opened = open_model(model, master)
    from detvis.config.experiment import validate_section
    from detvis.report.page import place_for_page, write_page
    from detvis.runtime import run_data
    from detvis.sources.splits import TRAIN, VALIDATION, split_name
    from detvis.system.hardware import keep_freed_memory

    task, of_run, changes = (
        opened.task,
        run_data.read_data_section(opened.location),
        _data(overrides),
    )
    if source is None and not (of_run or "source" in changes):
        raise UserError(f"{model} does not say what it was trained on. Give --source.")
    if split and task.has_datasets:
        raise UserError("--split is not for a task with its own Datasets. Give --source or --set.")
    asked = {"extractor": extractor, **options}
    keys = of_run | changes
    if source is not None:
        kept = (
            of_run if task.has_datasets else {k: of_run[k] for k in _FOR_ANY_SOURCE & of_run.keys()}
        )
        keys = kept | changes | dict.fromkeys(["source", "validation_source"], os.fspath(source))
    data = validate_section(task.schema.data, "data", keys)
    predictor = opened.predictor(
        device, "intensity_window" in changes and data.intensity_window, **asked
    )
    page = None if report is None else place_for_page(Path(report))
    notes: Sequence[str] = ()
    role = split_name(split) if split else VALIDATION
    # The run's training and validation splits may have no names: a hold-out makes them.
    is_run_split = source is None and (
        role == TRAIN or not split or (role == VALIDATION and not data.validation_split)
    )
    if source is None or task.has_datasets:
        inherited = run_data.select_inherited_images(run_data.read_index(opened.location))
        try:
            splits = task.read(data.inherit_index(inherited))
        except UserError as error:
            if source is not None or "source" in changes:
                raise
            # A run's stored `data.source` may be a path in a container or on another machine.
            raise type(error)(
                f"{error} That is the data that the model was trained on. If it is elsewhere on "
                "this machine, add --set data.source=DATA. To score other data, add --source DATA."
            ) from None
        images = splits.train if role == TRAIN else task.validation_of(splits, predictor)
        if source is None:
            notes = _check_digest(opened.saved, splits.content_digests()[1], keys["source"])
    if not (is_run_split or task.has_datasets):
        other = {"validation_source": data.validation_source or data.source}
        other |= {"validation_split": split} if split else {}
        images, notes = task.read_validation(
            validate_section(task.schema.data, "data", keys | other)
        )
        if role != TRAIN:
            index = run_data.load_index(opened.location, task)
            images, exclusions = _exclude_seen_images(images, index, data, role != VALIDATION)
            notes = [*notes, *exclusions]
    keep_freed_memory()
    result = task.evaluate(predictor, images, data)
    result = result._replace(notes=[*notes, *result.notes], report=page)
    if page:
        where = f"{split or 'validation'} data of {with_public_urls(keys['source'])}"
        summary = _summary(result, where if source is None or split else keys["source"], asked)
        write_page(page, f"Evaluation of {model}", [summary, *(result.sections or list)()])
    return result._replace(sections=None)


def _summary(result: "Evaluation", data: str, options: Mapping[str, object]) -> "Section":
    from detvis.report.page import Section, side_by_side, table, text

    blocks = [text(f"{result.images:,} images: {with_public_urls(data)}")]
    if given := [f"{name} {value}" for name, value in options.items() if value is not None]:
        blocks.append(text(f"Options: {', '.join(given)}"))
    rows = list(result.metrics.items())
    groups = (
        rows[start : start + _METRICS_IN_A_COLUMN]
        for start in range(0, len(rows), _METRICS_IN_A_COLUMN)
    )
    blocks.append(side_by_side(table(["Metric", "Value"], group) for group in groups))
    return Section("Summary", [*blocks, *(text(f"Note: {note}.") for note in result.notes)])


def _data(overrides: Mapping[str, object] | None) -> Config:
    for key in overrides or {}:
        if not key.startswith("data."):
            raise UserError(f"evaluate cannot set {key}. It takes keys that start with `data.`.")
    return {k.removeprefix("data."): with_paths_as_text(v) for k, v in (overrides or {}).items()}


def _check_digest(saved: "Saved", digest: str, source: Any) -> list[str]:
    """Returns notes."""
    if not (expected := saved.description.data.get("validation")):
        return ["this model is from an earlier release, so a change to its data cannot be noticed"]
    if digest != expected:
        raise UserError(
            f"The validation data in {with_public_urls(source)} is not what {saved.origin} "
            "was validated on. A URL is stored without its secrets. To say where the run's data "
            "is, add --set data.source=DATA. To score other data, give --source."
        )
    return []


def _exclude_seen_images(
    images: Any, index: "ImageIndex | None", data: "Data", is_test: bool
) -> tuple[Any, list[str]]:
    """Return the images that the model was not trained on, and notes.

    With `is_test`, the images that selected the model and its threshold are excluded too.
    """
    from detvis.runtime.run_data import list_records, select_trained_images
    from detvis.sources.image_index import Role, build_index, match_images
    from detvis.sources.leakage import find_seen_images, select_leaked

    if index is None:
        return images, [
            f"the model has no {INDEX_FILE}, and its run's data is not here, so images that it "
            "was trained on cannot be excluded"
        ]
    trained, validated = select_trained_images(index), index[index["role"] == Role.VALIDATION]
    parts, trained_count, validated_count = [], 0, 0
    for records in list_records(images):
        queries = build_index([records])
        is_trained = select_leaked(match_images(queries, trained), records, data)
        is_validated = find_seen_images(queries, validated, data) & ~is_trained
        trained_count += is_trained.sum()
        validated_count += is_validated.sum()
        parts.append(records.select(~(is_trained | (is_validated & is_test))))
        if not len(parts[-1]):
            raise UserError(
                f"No image is left to score: of {len(records)}, such as {records.path(0)}, "
                f"{is_trained.sum()} trained the model, and {is_validated.sum()} selected it as "
                "validation data. Give --source other images. For the validation metrics, omit "
                "--source and --split. For the training images, give --split train."
            )
    outcome = "they are not scored" if is_test else "this is not an independent test"
    notes = {
        "trained the model, so they are not scored": trained_count,
        f"selected the model as its validation data, so {outcome}": validated_count,
    }
    return (
        tuple(parts) if isinstance(images, tuple) else parts[0],
        [f"{count} images {text}" for text, count in notes.items() if count],
    )
