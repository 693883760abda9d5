"""A task of your own, made from two torch Datasets, a network and a metric."""

import abc
import json
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn

from detvis.errors import UserError
from detvis.nn.model_folder import Description, Saved, read_model
from detvis.nn.transfers import fetched
from detvis.nn.warm_start import load_saved_weights
from detvis.nn.weights import load_into
from detvis.settings import Data, OptimizerHyperparameters
from detvis.sources.datasets import DatasetSplits
from detvis.tasks.export import Export, OnnxGraph, sample_images
from detvis.tasks.inputs import Input
from detvis.tasks.predictions import Entry, Output, Table, picture_names
from detvis.tasks.predictor import Evaluation, Predictor, with_progress
from detvis.tasks.streaming import Prepared
from detvis.tasks.task import Task
from detvis.training.batches import DatasetBatch
from detvis.training.samples import DatasetSamples, Seeded
from detvis.training.sampling import validation_batches

D = TypeVar("D", bound=Data)
H = TypeVar("H", bound=OptimizerHyperparameters)


class DatasetTask(Task[D, H]):
    """A subclass sets `name` and `schema`, and writes the three abstract methods."""

    channels_last = False  # It is faster, but a `view` in the network may fail with it.

    def __init__(self) -> None:
        self.network_name = self.name

    @abc.abstractmethod
    def datasets(self, data: D) -> tuple[Any, Any]:
        """For training, and for validation."""

    @abc.abstractmethod
    def network(self, hparams: H) -> nn.Module:
        """Its shape may depend only on keys that your own hyperparameters add."""

    @abc.abstractmethod
    def measure(self, network: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Of a validation batch. Each tensor has one row for each image."""

    def metrics(self, measured: dict[str, Tensor]) -> dict[str, Any]:
        """From the rows of all images. By default, each metric is their mean."""
        return {name: rows.double().mean() for name, rows in measured.items()}

    def predict_image(self, network: nn.Module, image: Tensor) -> Any:
        """For `detvis predict`. From RGB [3, H, W] in 0 to 1, to a PIL image or JSON values."""
        raise NotImplementedError(f"Add the method predict_image to {type(self).__name__}")

    def measure_images(self, network: nn.Module, batch: DatasetBatch) -> Iterator[Any]:
        measured = self.measure(network, batch.values)
        for name, rows in measured.items():
            if not torch.is_tensor(rows) or rows.shape[:1] != (len(batch),):
                raise UserError(
                    f"`measure` must give {name} as a tensor with a row for each image."
                )

        def by_image(*columns: Tensor) -> Iterator[dict[str, Any]]:
            for row in zip(*map(Tensor.tolist, columns), strict=True):
                yield dict(zip(measured, row, strict=True))

        return fetched(by_image, *measured.values())

    def metrics_of_images(self, images: Sequence[dict[str, Any]]) -> dict[str, float]:
        columns = {name: [image[name] for image in images] for name in images[0]}
        rows = {name: torch.tensor(column, dtype=torch.float64) for name, column in columns.items()}
        metrics = {name: float(value) for name, value in self.metrics(rows).items()}
        for name in self.schema.metrics.keys() - metrics:
            raise UserError(
                f"The schema of {type(self).__name__} lists {name}, which is not computed."
            )
        return metrics

    def read(self, data: D) -> DatasetSplits:
        return DatasetSplits(*self.datasets(data))

    def build(self, data: D, hparams: H, num_classes: int) -> nn.Module:
        return self.network(hparams)

    def describe(self, network: Any, data: D, hparams: H, splits: DatasetSplits) -> Description:
        own_keys = hparams.model_dump(mode="json", exclude={*OptimizerHyperparameters.model_fields})
        shape = DatasetSamples(splits.validation).input_shape
        return Description(self.name, own_keys | {"name": self.name}, [], {"input_shape": shape})

    def initialise(self, network: Any, description: Description, data: D, hparams: H) -> str | None:
        if not hparams.init_from:
            return None
        saved = read_model(hparams.init_from)
        return load_saved_weights(network, description, saved, may_differ=description.arguments)

    def load(self, saved: Saved, device: torch.device, **options: Any) -> "DatasetPredictor":
        return DatasetPredictor(self, saved, device)

    def saved_network(self, saved: Saved) -> nn.Module:
        keys = saved.description.arguments | {"global_batch_size": 1}
        network = self.network(self.schema.hparams.model_validate(keys))
        load_into(network, saved.weights, saved.origin)
        return network.eval()

    def output(self, predictor: Any, files: list[Input], pictures: bool, **options: Any) -> Output:
        if type(self).predict_image is DatasetTask.predict_image:
            raise UserError(f"To predict, add the method predict_image to {type(self).__name__}.")
        names = picture_names(files, "pictures", ".png")

        def entry(file: Input, result: Any) -> Entry:
            picture = result if isinstance(result, Image.Image) else None
            line = {"file": file.name, "prediction": names[file] if picture else result}
            return Entry(json.dumps(line) + "\n", picture)

        return Output(files, entry, Table("predictions.jsonl"), names)

    def evaluate(self, predictor: "DatasetPredictor", images: Any, data: D) -> Evaluation:
        samples = DatasetSamples(images, predictor.precision, any_shapes=True)
        rows: dict[int, Any] = {}
        seeded, batches = Seeded(samples), validation_batches(samples.kinds, samples.pixels, 1)
        for items in with_progress(batches, len(batches), unit="batch"):
            for batch in samples.collate([seeded[item] for item in items]):
                with predictor.running():
                    measured = self.measure_images(predictor.network, batch.to(predictor.device))
                rows.update(zip(batch.items, measured, strict=True))
        return Evaluation(self.metrics_of_images([rows[i] for i in sorted(rows)]), [], len(rows))

    def export(self, saved: Saved, predictor: Any) -> Export:
        network, shape = self.saved_network(saved), saved.description.preprocessing["input_shape"]
        samples = [{"images": sample_images(count, *shape)} for count in (2, 3) if shape]
        graph = OnnxGraph(network, samples, {0: "batch"}, {"output": {0: "batch"}})
        return Export(network, "Prepare images as your Dataset does.", graph if shape else None)


class DatasetPredictor(Predictor[Any]):
    """Gives what the task's `predict_image` returns."""

    def __init__(self, task: DatasetTask[Any, Any], saved: Saved, device: torch.device) -> None:
        self.task, self.network = task, task.saved_network(saved)
        self.channels_last = task.channels_last
        super().__init__(saved, self.network, device)

    def prepare(self, position: int, image: Tensor) -> Prepared:
        return Prepared(position, image, image.shape[:2], kind=image.shape)

    def run(self, batch: list[Prepared]) -> list[Any]:
        images = self.stacked(batch).permute(0, 3, 1, 2).to(next(self.network.parameters())) / 255
        with self.running():
            return [self.task.predict_image(self.network, image.contiguous()) for image in images]
