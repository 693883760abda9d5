"""Experiment config files: reading them, and changing keys by their dotted path."""

import io
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from detvis.config.yaml_files import parse_yaml, read_yaml
from detvis.errors import UserError
from detvis.urls import with_public_urls

Config = dict[str, Any]

# In an entrypoint, in place of a trial's class.
PREDICT = "predict"
_SECRET_SECTIONS = {"checkpoint_storage", "environment", "integrations", "tensorboard_storage"}


def read_config(path: Path, overrides: Mapping[str, object] | None = None) -> Config:
    try:
        config = parse_yaml(read_yaml(path), str(path))
    except OSError as error:
        raise UserError(f"Cannot read the config {path}: {error.strerror}.") from None
    if not isinstance(config, dict):
        raise UserError(f"{path} is not an experiment config: it holds no `key: value` lines.")
    for key, value in (overrides or {}).items():
        _set(config, key, with_paths_as_text(value))
    return config


def with_paths_as_text(value: object) -> object:
    if isinstance(value, list):
        return list(map(with_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def parse_overrides(assignments: Iterable[str]) -> dict[str, object]:
    """`KEY=VALUE` texts, each value read as YAML, as `det experiment create --config` does."""
    overrides = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            shown = with_public_urls(assignment)
            raise UserError(f"--set {shown} has no value. Write it as --set KEY=VALUE.")
        # YAML would take the end of `batch #2` for a comment, and may split a URL's password.
        is_text = re.match(r"(?!\s*['\"\[{])((.*\s)?#|\s*\S*://)", value)
        overrides[key.strip()] = value.strip() if is_text else parse_yaml(value, f"--set {key}")
    return overrides


def read_as_a_master(path: Path, overrides: Mapping[str, object] | None = None) -> Config:
    """As YAML 1.1. With overrides, `det` writes the config again, with as few quotes as it can."""
    text = config_text(read_config(path, overrides)) if overrides else path.read_bytes()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of 1e-4, which a master takes for a number too.
        config: Config = parse_yaml(text, str(path), version=(1, 1))
    return config


def config_text(config: Config) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    text = io.StringIO()
    yaml.dump(config, text)
    return text.getvalue()


def without_secrets(config: Config) -> Config:
    """For storing: without the sections that can hold credentials, and those in URLs."""
    return {k: with_public_urls(v) for k, v in config.items() if k not in _SECRET_SECTIONS}


def is_prediction(config: Config) -> bool:
    """Whether the entrypoint runs batch inference, as that of configs/predict.yaml does."""
    return str(config.get("entrypoint")).endswith(f"detvis.launch {PREDICT}")


def is_test_mode(config: Config) -> bool:
    """Whether `det experiment create --test` has sent it."""
    return str(config.get("description")).startswith("[test-mode]")


def section(config: Config, name: str) -> Config:
    """A top-level section, empty if it is left out."""
    keys = config.get(name) or {}
    if not isinstance(keys, dict):
        raise UserError(f"{name} must hold indented `key: value` lines, not {keys!r}.")
    return keys


def _set(config: Config, dotted_key: str, value: object) -> None:
    *parents, last = dotted_key.split(".")
    for parent in parents:
        if config.get(parent) is None:
            config[parent] = {}
        config = config[parent]
        if not isinstance(config, dict):
            raise UserError(f"Cannot set {dotted_key}: {parent} is a value, with no keys under it.")
    config[last] = value
