"""A saved classifier, on new images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from detvis.errors import UserError, first_few
from detvis.nn.model_folder import Saved
from detvis.nn.precision import widen
from detvis.nn.transfers import fetched, sent
from detvis.nn.weights import load_into
from detvis.sources.class_names import match_class_names
from detvis.sources.classes import classes_in_use
from detvis.sources.records import Category, LabelledImages, class_counts, relabel
from detvis.tasks.classification.crops import prepare_for_inference
from detvis.tasks.classification.metrics import Prediction, metrics_of, predictions_of
from detvis.tasks.classification.models import Classifier, ClassifierArchitecture
from detvis.tasks.classification.report import sections
from detvis.tasks.predictor import Evaluation, Predictor, with_progress
from detvis.tasks.streaming import Prepared, all_or_error, in_batches


@dataclass(frozen=True)
class Classification:
    logits: Tensor  # [K], in the order of `classes`
    classes: tuple[Category, ...]

    def top(self, count: int) -> list[tuple[str, float]]:
        """The likeliest classes' names, with their probabilities."""
        values, labels = self.logits.softmax(0).topk(min(count, len(self.classes)))
        return [(self.classes[k].name, p) for k, p in zip(labels, values.tolist(), strict=True)]

    @property
    def name(self) -> str:
        return self.top(1)[0][0]

    @property
    def confidence(self) -> float:
        return self.top(1)[0][1]


class ClassificationPredictor(Predictor[Classification]):
    def __init__(self, saved: Saved, device: torch.device) -> None:
        self.network = Classifier(ClassifierArchitecture(**saved.description.arguments))
        load_into(self.network, saved.weights, saved.origin)
        super().__init__(saved, self.network, device)
        self.classes = tuple(Category(**category) for category in saved.description.classes)

    def prepare(self, position: int, image: Tensor) -> Prepared:
        resized = prepare_for_inference(image, self.description.preprocessing)
        return Prepared(position, resized, image.shape[:2], kind=None)

    def run(self, batch: list[Prepared]) -> Iterator[Classification]:
        with self.running():
            logits = widen(self.network(self.stacked(batch)))
        return (Classification(row, self.classes) for row in fetched(Tensor.clone, logits))

    def evaluate(self, truth: LabelledImages) -> Evaluation:
        names = self.description.class_names
        used_classes = classes_in_use(truth)
        truth, used_names = relabel(truth, used_classes), [name for _, name in used_classes]
        indices = match_class_names(used_names, names)
        if unknown := [
            name for name, index in zip(used_names, indices, strict=True) if index is None
        ]:
            raise UserError(
                f"The data has classes that the model lacks: {first_few(unknown)}. "
                f"The model has {first_few(names)}."
            )
        model_classes = tuple(self.classes[index] for index in indices if index is not None)
        truth = relabel(replace(truth, classes=model_classes), self.classes)

        def judge(batch: list[Prepared]) -> Iterator[Prediction]:
            labels = torch.from_numpy(truth.labels[[sample.position for sample in batch]])
            with self.running():
                logits = self.network(self.stacked(batch))
            return predictions_of(logits, sent(labels, self.device))

        results = in_batches(range(len(truth)), truth.read, self.prepare, judge, self.device)
        predictions = all_or_error(with_progress(results, len(truth)))
        metrics = metrics_of(truth, predictions)
        classes = [
            category._asdict()
            | {"images": count}
            | {name: metrics.pop(f"{name}_{category.name}") for name in ("accuracy", "loss")}
            for category, count in class_counts(truth)
        ]
        return Evaluation(metrics, classes, len(truth), (), partial(sections, truth, predictions))
