"""Image classification, with any timm model as the network."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from detvis.config.experiment import Experiment, Schema
from detvis.nn.model_folder import Description, Saved, read_model
from detvis.nn.timm_models import published, tagged_name
from detvis.nn.warm_start import load_saved_weights
from detvis.nn.weights import under
from detvis.settings import ClassifierData, ClassifierHyperparameters
from detvis.sources.class_resolution import resolve_classes
from detvis.sources.classification import load_classification, read_labelled, survey_classification
from detvis.sources.datasets import labelled_splits
from detvis.sources.survey import survey_validation
from detvis.stock import classifier
from detvis.system.text import call_text
from detvis.tasks.classification.crops import as_height_width, fit_input_size
from detvis.tasks.classification.metrics import CLASSIFIER_METRICS
from detvis.tasks.classification.models import Classifier, ClassifierArchitecture
from detvis.tasks.classification.predictor import ClassificationPredictor
from detvis.tasks.classification.pretrained import load_pretrained
from detvis.tasks.export import Export, OnnxGraph, sample_images, stock_module
from detvis.tasks.flip import resolve_flip
from detvis.tasks.inputs import Input
from detvis.tasks.predictions import Entry, Output, Table, as_text_cell
from detvis.tasks.task import Task

_Settings = ClassifierHyperparameters
_TOP_CLASSES = 3


class Classification(Task[ClassifierData, _Settings]):
    name, network_name = "classification", "classifier"
    schema = Schema(ClassifierData, _Settings, CLASSIFIER_METRICS)
    survey = staticmethod(survey_classification)

    def read(self, data: ClassifierData) -> Any:
        datasets = self.datasets(data)
        if datasets:
            return labelled_splits(datasets[0], datasets[1], data.reader_version)
        return load_classification(data)

    def read_validation(self, data: ClassifierData) -> tuple[Any, Sequence[str]]:
        survey = survey_validation(data, self.name, resolve_classes(read_labelled))
        return survey.checked_validation(), survey.notes()

    def resolve(self, experiment: Experiment[Any, _Settings], splits: Any) -> tuple[_Settings, Any]:
        hparams, data = experiment.hparams, experiment.data
        config = published(tagged_name(hparams.backbone, hparams.pretrained))
        if (
            not (hparams.image_size or config.fixed_input_size or self.has_datasets)
            and data.reader_version > 2
        ):
            facts = splits.train.facts
            # An EXIF orientation above 4 swaps height and width.
            ratios = (facts["width"] / facts["height"]) ** np.where(facts["orientation"] > 4, -1, 1)
            size = fit_input_size(config.input_size[-1], ratios)
            hparams = hparams.model_copy(update={"image_size": size})
        return resolve_flip(hparams, splits.train, data), splits

    def build(self, data: ClassifierData, hparams: _Settings, num_classes: int) -> Classifier:
        name = tagged_name(hparams.backbone, hparams.pretrained)
        size = hparams.image_size or published(name).input_size[-1]
        network = Classifier(ClassifierArchitecture(num_classes, name, hparams.norm, size))
        if hparams.trainable == "head":
            network.freeze_all_but_the_head()
        return network

    def describe(self, network: Classifier, data: Any, hparams: Any, splits: Any) -> Description:
        known = network.model.pretrained_cfg
        return Description(
            task=self.name,
            architecture={"name": self.network_name, **vars(network.architecture)},
            classes=[category._asdict() for category in splits.classes],
            preprocessing={
                "size": network.architecture.image_size,
                "crop_share": known.get("crop_pct", 1.0) if data.reader_version < 3 else None,
                "interpolation": "bilinear" if known["interpolation"] == "bilinear" else "bicubic",
                "mean": known["mean"],
                "std": known["std"],
            },
        ).with_window(splits.window)

    def initialise(
        self, network: Any, description: Description, data: ClassifierData, hparams: _Settings
    ) -> str | None:
        new_head = under(network.class_head, network.state_dict())
        for value in new_head.values() if hparams.init_from or hparams.pretrained else ():
            # timm scales a head by its number of classes, so few classes start with huge logits.
            if value.dim() > 1:
                value.normal_(std=0.01)
        if hparams.init_from:
            saved = read_model(hparams.init_from)
            return load_saved_weights(network, description, saved, new_head, {"image_size"})
        if hparams.pretrained:
            load_pretrained(network, hparams.pretrained, new_head, data.downloaded_path)
        return None

    def load(self, saved: Saved, device: torch.device, **options: Any) -> ClassificationPredictor:
        return ClassificationPredictor(saved, device)

    def output(self, predictor: Any, files: list[Input], pictures: bool, **options: Any) -> Output:
        def line(*cells: str) -> str:
            csv.writer(text := io.StringIO()).writerow(cells)
            return text.getvalue()

        def entry(file: Input, result: Any) -> Entry:
            top = [(as_text_cell(name), f"{p:.6f}") for name, p in result.top(_TOP_CLASSES)]
            return Entry(line(as_text_cell(file.name), *(cell for pair in top for cell in pair)))

        ranks = range(2, min(_TOP_CLASSES, len(predictor.classes)) + 1)
        more = [f"{column}_{rank}" for rank in ranks for column in ("class", "confidence")]
        header = line("file", "class", "confidence", *more)
        return Output(files, entry, Table("predictions.csv", header))

    def export(self, saved: Saved, predictor: ClassificationPredictor) -> Export:
        design = predictor.network.architecture
        arguments = {"model_name": design.backbone, **design.timm_options()}
        call = None if design.norm == "group" else call_text("timm.create_model", arguments)
        arguments["group_norm"] = design.norm == "group"
        module = stock_module(classifier, arguments, saved, "model.")
        preprocessing, size = saved.description.preprocessing, as_height_width(design.image_size)
        samples = [{"images": 2 * sample_images(count, 3, *size) - 1} for count in (2, 3)]
        graph = OnnxGraph(module, samples, {0: "batch"}, {"logits": {0: "batch"}})
        crop = "Cut a centre square of {crop_share} of the short side, and resize it"
        left = (
            (crop if preprocessing["crop_share"] else "Resize the whole image")
            + " to height {} and width {} ({interpolation}, antialiased). Scale RGB to 0 to 1, "
            "subtract {mean} and divide by {std}."
        ).format(*size, **preprocessing)
        return Export(module, left, graph, classifier, arguments, call)


CLASSIFIER = Classification()
