"""A config, checked against what one kind of trial accepts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from detvis.config.determined_keys import DeterminedKeys, read_determined_keys
from detvis.config.files import Config, is_test_mode, section
from detvis.errors import UserError, unknown_key
from detvis.settings import Data, Hyperparameters, Section
from detvis.urls import with_public_urls

D = TypeVar("D", bound=Data, covariant=True)
H = TypeVar("H", bound=Hyperparameters, covariant=True)
S = TypeVar("S", bound=Section)


@dataclass(frozen=True)
class Experiment(Generic[D, H]):
    data: D
    hparams: H
    determined: DeterminedKeys

    def completed(self, fixed: Mapping[str, Any]) -> dict[str, Any]:
        """An earlier run's `fixed_on_resume`. Keys that did not exist then get their defaults."""
        known = dict(fixed)
        for name, keys in (("data", self.data), ("hyperparameters", self.hparams)):
            stored = {k.partition(".")[2]: v for k, v in fixed.items() if k.startswith(f"{name}.")}
            fields = type(keys).model_fields.items()
            defaults = {
                k: v.default for k, v in fields if not (v.is_required() or v.default_factory)
            } | keys.before_keys
            known |= {f"{name}.{k}": v for k, v in (defaults | keys.expanded(stored)).items()}
        return known

    def fixed_on_resume(self) -> dict[str, Any]:
        """The values, by dotted key, that a run must keep from its first step to its last."""
        fixed: dict[str, Any] = {
            "reproducibility.experiment_seed": self.determined.seed,
            "searcher.metric": self.determined.metric,
        }
        for name, keys in (("data", self.data), ("hyperparameters", self.hparams)):
            kept = keys.model_dump(exclude=keys.free_on_resume)
            fixed |= {f"{name}.{key}": value for key, value in kept.items()}
        return fixed


@dataclass(frozen=True)
class Schema(Generic[D, H]):
    """A trial's settings, and its validation metrics with whether smaller is better for each."""

    data: type[D]
    hparams: type[H]
    metrics: Mapping[str, bool]

    def read(self, config: Config, hparams: Config, slots: int) -> Experiment[D, H]:
        """`hparams` holds this trial's values, where the config may hold ranges to search."""
        experiment = Experiment(
            validate_section(self.data, "data", section(config, "data")),
            validate_section(self.hparams, "hyperparameters", hparams),
            read_determined_keys(config),
        )
        if (metric := experiment.determined.metric) not in self.metrics:
            choices = ", ".join(self.metrics)
            raise UserError(f"searcher.metric is {metric}. Set it to one of: {choices}.")
        # `det experiment create --test` drops smaller_is_better from the config that it sends.
        if not is_test_mode(config):
            self._check_direction(experiment.determined)
        _check_batch(experiment.hparams.global_batch_size, slots)
        return experiment

    def _check_direction(self, keys: DeterminedKeys) -> None:
        if keys.smaller_is_better != self.metrics[keys.metric]:
            right = str(self.metrics[keys.metric]).lower()
            raise UserError(
                f"With searcher.metric {keys.metric}, the worst model would be kept as the best. "
                f"Set searcher.smaller_is_better to {right}."
            )


def validate_section(settings: type[S], name: str, keys: Config) -> S:
    """With no `name`, the keys are a command's options."""
    if "source" in keys and "dataset_name" in keys:
        raise UserError(f"{name}.dataset_name is another name for {name}.source. Keep only one.")
    try:
        return settings.model_validate(settings.expanded(keys))
    except ValidationError as error:
        problems = error.errors()
    for problem in problems:
        if problem["type"] in ("extra_forbidden", "invalid_key"):
            raise unknown_key(f"{name}.", str(problem["loc"][0]), settings.model_fields)
    first = problems[0]
    key = f"{name}.{first['loc'][0]}" if name else f"--{first['loc'][0]}".replace("_", "-")
    if first["type"] == "missing":
        raise UserError(f"{key} is missing. Add it to the config.")
    # A key that takes `auto` or a number has one complaint for each.
    complaints = [problem["msg"] for problem in problems if problem["loc"][0] == first["loc"][0]]
    complaints = list(dict.fromkeys(complaints))
    wanted = [re.sub("^(Input|Value error,) ", "", complaint) for complaint in complaints]
    raise UserError(
        f"{key} is {with_public_urls(first['input'])!r:.200}, but {' or '.join(wanted)}."
    )


def _check_batch(batch: int, slots: int) -> None:
    if batch % slots:
        below = batch - batch % slots
        nearest = f"{below} or {below + slots}" if below else slots
        raise UserError(
            f"hyperparameters.global_batch_size {batch} does not divide among {slots} slots. "
            f"Use {nearest}."
        )
