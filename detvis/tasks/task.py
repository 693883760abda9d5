"""What a trial and the commands need to know about one kind of work."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import nn

from detvis.config.experiment import Experiment, Schema
from detvis.errors import UserError
from detvis.nn.model_folder import Description, Saved
from detvis.settings import Data, Hyperparameters
from detvis.sources.problems import Problems
from detvis.sources.survey import Survey
from detvis.tasks.export import Export
from detvis.tasks.inputs import Input
from detvis.tasks.predictions import Output
from detvis.tasks.predictor import Evaluation

D = TypeVar("D", bound=Data)
H = TypeVar("H", bound=Hyperparameters)


class Splits(Protocol):
    """The training and validation data of a run."""

    train: Any
    validation: Any
    validation_images: int
    classes: Sequence[Any]
    notes: Sequence[str]

    def __len__(self) -> int:
        """The samples of an epoch."""

    def digest(self) -> str:
        """Of names and labels. A run resumes only on data with the same digests."""

    def content_digests(self) -> tuple[str, str]:
        """Of the training data and of the validation data."""

    def summary(self) -> str: ...


class Task(abc.ABC, Generic[D, H]):
    name: str
    # A model folder stores this name, and commands find the task by it.
    network_name: str
    schema: Schema[D, H]
    # The command options that only this task has, such as `direction`.
    options: tuple[str, ...] = ()
    channels_last = True

    def datasets(self, data: D) -> tuple[Any, Any] | None:
        """Override this to use your own torch Datasets: one for training, one for validation."""
        return None

    @property
    def has_datasets(self) -> bool:
        return type(self).datasets is not Task.datasets

    @abc.abstractmethod
    def read(self, data: D) -> Any:
        """The `Splits` of `datasets`, or else of `data.source`."""

    def survey(self, data: D) -> Survey[Any]:
        """Read `data.source` and collect its problems. It is not called if there are `datasets`."""
        raise NotImplementedError

    def read_validation(self, data: D) -> tuple[Any, Sequence[str]]:
        """`data.validation_source` alone, and notes on it. Not called if there are `datasets`."""
        raise NotImplementedError

    def check_anchors(self, train: Any, hparams: H, problems: Problems) -> dict[str, Any] | None:
        """How well a detector's anchors fit the training boxes."""
        return None

    def resolve(self, experiment: Experiment[D, H], splits: Any) -> tuple[H, Any]:
        """The hyperparameters and splits to train with, once `auto` values are known."""
        return experiment.hparams, splits

    @abc.abstractmethod
    def build(self, data: D, hparams: H, num_classes: int) -> nn.Module:
        """A network with random weights."""

    @abc.abstractmethod
    def describe(self, network: Any, data: D, hparams: H, splits: Any) -> Description:
        """All that `load` needs to build the network again."""

    @abc.abstractmethod
    def initialise(self, network: Any, description: Description, data: D, hparams: H) -> str | None:
        """Load the first weights of a new run. Returns what was taken from `init_from`."""

    @abc.abstractmethod
    def load(self, saved: Saved, device: torch.device, **options: Any) -> Any:
        """The `Predictor` of a saved model."""

    @abc.abstractmethod
    def output(self, predictor: Any, files: list[Input], pictures: bool, **options: Any) -> Output:
        """What `detvis predict` writes."""

    def validation_of(self, splits: Any, predictor: Any) -> Any:
        """The images that training validated this model on."""
        return splits.validation

    def evaluate(self, predictor: Any, images: Any, data: D) -> Evaluation:
        result: Evaluation = predictor.evaluate(images.through(predictor.window))
        return result

    @abc.abstractmethod
    def export(self, saved: Saved, predictor: Any) -> Export:
        """The model as a module that runs without detvis."""

    def checked_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """Those that were given. One of another task is refused."""
        given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() - self.options:
            option = name.replace("_", "-")
            raise UserError(f"--{option} is not for a {self.name} model. Leave it out.")
        return given
