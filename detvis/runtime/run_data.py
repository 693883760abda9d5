"""What a saved model knows of its run's data: the `data` section, and the index of its images."""

import os
from contextlib import suppress
from typing import Any

import numpy as np

from detvis.config.experiment import validate_section
from detvis.config.files import Config, read_config, section
from detvis.errors import UserError, first_line
from detvis.nn.model_folder import find_model, reading_keys
from detvis.settings import as_list
from detvis.sources.image_index import INDEX_DTYPE, ImageIndex, Role, build_index
from detvis.sources.records import Images
from detvis.system.files import json_object
from detvis.system.model_files import INDEX_FILE
from detvis.tasks.task import Task


def read_data_section(location: str) -> Config:
    """Return the `data` section that a run or a checkpoint stores beside its model directory."""
    model = find_model(location).resolve()
    config = json_object(model.parent / "load_data.json").get("experiment_config") or {}
    is_run = any((model.parent / name).exists() for name in ("metrics.jsonl", "best.json"))
    if not config and is_run and (model.parent / "config.yaml").is_file():
        config = read_config(model.parent / "config.yaml")
    keys = {"source" if k == "dataset_name" else k: v for k, v in section(config, "data").items()}
    return keys | reading_keys(model) if keys.get("source") else {}


def list_records(split: Any) -> list[Images]:
    """A CycleGAN's split has one for each domain."""
    return list(split) if isinstance(split, tuple) else [split]


def index_splits(splits: Any) -> ImageIndex:
    roles = ((splits.train, Role.TRAINING), (splits.validation, Role.VALIDATION))
    return np.concatenate([build_index(list_records(split), role) for split, role in roles])


def read_index(location: str) -> ImageIndex | None:
    if not (file := find_model(location) / INDEX_FILE).exists():
        return None
    try:
        return np.asarray(np.load(file).astype(INDEX_DTYPE, casting="no"))
    except (OSError, EOFError, ValueError, TypeError) as error:
        raise UserError(f"Cannot read {file}: {first_line(error)}. Restore or delete it.") from None


def load_index(location: str, task: Task[Any, Any]) -> ImageIndex | None:
    """Return the model's index, or rebuild it if the run's data is on this machine."""
    if (index := read_index(location)) is not None:
        return index
    keys = read_data_section(location)
    sources = as_list(keys.get("source")) + as_list(keys.get("validation_source"))
    if sources and all(map(os.path.exists, sources)):
        with suppress(UserError):
            return index_splits(task.read(validate_section(task.schema.data, "data", keys)))
    return None


def select_trained_images(index: ImageIndex) -> ImageIndex:
    return index.compress(index["role"] != Role.VALIDATION)


def select_inherited_images(index: ImageIndex | None) -> ImageIndex:
    """Return what the run of `index` inherited from the model that it started from."""
    return build_index([]) if index is None else index[index["role"] == Role.INHERITED]


def load_parent_index(location: str, task: Task[Any, Any]) -> ImageIndex | None:
    """Return what a run that starts from the model at `location` inherits."""
    if (index := load_index(location, task)) is None:
        return None
    trained = select_trained_images(index)
    trained["role"] = Role.INHERITED
    # A chain of runs on one data set would otherwise repeat each image.
    return trained.take(np.unique(trained["fingerprint"], return_index=True)[1])
