"""What a master would refuse in a config, or read differently, though it trains on one machine.

This covers the keys that people write by hand. A master's templates and pools are not known here.
"""

import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
)

from detvis.config.files import Config, section
from detvis.config.yaml_words import as_boolean
from detvis.errors import NO_RETRY_POLICY, WILL_RECUR

_ALL_SEARCHERS = "name metric smaller_is_better max_length source_trial_id source_checkpoint_uuid"
_HALVING = "max_concurrent_trials divisor stop_once"
# The keys that each searcher needs, and its other keys.
_SEARCHERS = {
    "single": ("", ""),
    "grid": ("", "max_concurrent_trials"),
    "random": ("max_trials", "max_concurrent_trials"),
    "async_halving": ("max_trials time_metric max_time num_rungs", _HALVING),
    "adaptive_asha": (
        "max_trials time_metric max_time",
        f"{_HALVING} max_rungs mode bracket_rungs",
    ),
}
# The key that says where, for each type of checkpoint storage.
_STORAGE_PLACES = {
    "shared_fs": "host_path",
    "directory": "container_path",
    "s3": "bucket",
    "gcs": "bucket",
    "azure": "container",
}
_ADVICE = {
    "shm_size": "Write a number of bytes, such as 16000000000.",
    "host_path": "Write an absolute path.",
    "environment_variables": "Write a list of NAME=value texts.",
}


class _Some(BaseModel):
    """Has only some of its section's keys."""

    model_config = ConfigDict(strict=True)


class _All(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _Mount(_All):
    host_path: Annotated[str, Field(pattern="^/")]
    container_path: str
    read_only: bool | None = None
    propagation: str | None = None


class _LogPolicy(_All):
    name: str | None = None
    pattern: str | None = None
    action: Literal["cancel_retries", "exclude_node"] | dict[str, str] | None = None


class _Environment(_All):
    image: str | dict[str, str | None] | None = None
    environment_variables: list[str] | dict[str, list[str] | None] | None = None
    force_pull_image: bool | None = None
    add_capabilities: list[str] | None = None
    drop_capabilities: list[str] | None = None
    registry_auth: dict[str, Any] | None = None
    pod_spec: dict[str, Any] | None = None
    ports: dict[str, int] | None = None
    proxy_ports: list[Any] | None = None


class _Resources(_Some):
    shm_size: int | None = None
    priority: Annotated[int, Field(ge=1, le=99)] | None = None
    max_slots: int | None = None
    weight: float | None = None
    resource_pool: str | None = None
    is_single_node: bool | None = None


class _Searcher(_Some):
    name: Literal["single", "grid", "random", "async_halving", "adaptive_asha"]
    smaller_is_better: bool | None = None
    max_trials: PositiveInt | None = None
    max_concurrent_trials: NonNegativeInt | None = None
    mode: Literal["aggressive", "standard", "conservative"] | None = None
    source_trial_id: int | None = None
    source_checkpoint_uuid: str | None = None


class _Reproducibility(_Some):
    experiment_seed: Annotated[int, Field(lt=2**32)] | None = None


class _Storage(_Some):
    type: Literal["shared_fs", "directory", "s3", "gcs", "azure"] | None = None
    save_experiment_best: NonNegativeInt | None = None
    save_trial_best: NonNegativeInt | None = None
    save_trial_latest: NonNegativeInt | None = None


class _Experiment(_Some):
    searcher: _Searcher
    name: str | None = None
    description: str | None = None
    labels: list[str] | None = None
    workspace: str | None = None
    project: str | None = None
    debug: bool | None = None
    perform_initial_validation: bool | None = None
    max_restarts: NonNegativeInt | None = None
    scheduling_unit: PositiveInt | None = None
    checkpoint_policy: Literal["best", "all", "none"] | None = None
    checkpoint_storage: _Storage | None = None
    bind_mounts: list[_Mount] | None = None
    environment: _Environment | None = None
    log_policies: list[_LogPolicy] | None = None
    reproducibility: _Reproducibility | None = None
    resources: _Resources | None = None


def refusals(read: Config) -> list[str]:
    """`read` is the config as YAML 1.1. No message has a value, which may be a secret."""
    try:
        experiment = _Experiment.model_validate(read)
    except ValidationError as error:
        # A key of several types has a complaint for each.
        firsts = {_key_of(problem["loc"]): problem for problem in reversed(error.errors())}
        return [_refusal(key, problem) for key, problem in sorted(firsts.items())]
    return [*_searcher_refusals(read), *_refusals_between_keys(experiment, read)]


def _key_of(location: tuple[int | str, ...]) -> str:
    """Up to where pydantic names one of a union's types."""
    is_type = re.compile(r"str$|\w+\[").match
    return ".".join(takewhile(lambda part: not is_type(part), map(str, location)))


def _refusal(key: str, problem: Mapping[str, Any]) -> str:
    said = {"missing": "is missing", "extra_forbidden": "is not a known key"}.get(problem["type"])
    advice = next((text for name, text in _ADVICE.items() if name in key.split(".")), "")
    if isinstance(problem["input"], bool) and not said:
        advice = "A master takes y, n, yes, no, on and off for booleans. Use another word."
    return f"{key} {said or problem['msg'].partition(' ')[2]}. {advice}".strip()


def _searcher_refusals(read: Config) -> Iterator[str]:
    searcher = read["searcher"]
    name = searcher["name"]
    needed, others = (keys.split() for keys in _SEARCHERS[name])
    for key in sorted(searcher.keys() - {*_ALL_SEARCHERS.split(), *needed, *others}):
        yield f"searcher.{key} is not a key of the searcher {name}. Remove it."
    yield from (f"searcher.{key} is missing." for key in needed if searcher.get(key) is None)
    for key, spec in section(read, "hyperparameters").items():
        if isinstance(spec, dict) and "minval" in spec and spec["minval"] == spec["maxval"]:
            yield f"hyperparameters.{key} has the same minval and maxval. Write the one value."


def _refusals_between_keys(experiment: _Experiment, read: Config) -> Iterator[str]:
    if bool(experiment.workspace) != bool(experiment.project):
        yield "workspace and project go together. Give both, or neither."
    policies = experiment.log_policies or []
    names = [policy.name for policy in policies if policy.name]
    if len(set(names)) < len(names):
        yield "Two log_policies have the same name."
    if not all(policy.name or (policy.pattern and policy.action) for policy in policies):
        yield "Each of the log_policies needs a name."
    if any(mount.container_path == "." for mount in experiment.bind_mounts or []):
        yield "A container_path in bind_mounts may not be the working folder."
    storage = section(read, "checkpoint_storage")
    if (place := _STORAGE_PLACES.get(storage.get("type", ""))) and not storage.get(place):
        yield f"checkpoint_storage.{place} is missing."


def misreadings(read: Any, ours: Any, typed: Any, key: str = "") -> Iterator[str]:
    """Where `read`, a master's config, is not `ours`. `typed` is ours with each key's type."""
    if isinstance(read, list) and isinstance(ours, list):
        read, ours = dict(enumerate(read)), dict(enumerate(ours))
    if isinstance(read, dict) and isinstance(ours, dict):
        for name in (name for name in ours if name in read):
            inner = typed.get(name) if isinstance(typed, dict) else None
            yield from misreadings(read[name], ours[name], inner, f"{key}.{name}".lstrip("."))
    elif isinstance(read, bool) and read is as_boolean(ours) and read is not ours:
        if key.startswith(("data.", "hyperparameters.")) and isinstance(typed, str):
            yield (
                f"A master turns {key}, {ours}, into {str(read).lower()}, and its web page shows "
                "that. The trial uses the word that you wrote."
            )
    elif isinstance(read, int) and read != ours:
        yield f"A master reads {key} as {read}, and not as {ours}. Remove the leading zero."


def weaknesses(config: Config) -> Iterator[str]:
    """What would work less well on a cluster than it could."""
    yield from find_restart_weaknesses(config)
    if section(config, "reproducibility").get("experiment_seed") is None:
        yield "A master draws a seed, and one machine uses 0. Set reproducibility.experiment_seed."


def find_restart_weaknesses(config: Config) -> Iterator[str]:
    entrypoint = config["entrypoint"]
    if isinstance(entrypoint, str) and " " in entrypoint and not re.search(r"\bexec ", entrypoint):
        yield "A SIGTERM leaves little time to save. Put `exec` before the entrypoint's command."
    policies = config.get("log_policies")
    if not (isinstance(policies, list) and any(map(_cancels_retries, policies))):
        yield f"Every error is tried six times. Add this line: log_policies: [{NO_RETRY_POLICY}]"


def _cancels_retries(policy: Config) -> bool:
    try:
        matches = re.search(policy.get("pattern") or "^$", f"{WILL_RECUR}: ")
    except (re.error, AttributeError, TypeError):  # One that only Go takes, or no policy at all.
        return False
    return bool(matches) and "cancel_retries" in str(policy.get("action"))
