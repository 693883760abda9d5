"""Object detection, with any `Detector` as the network."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from detvis.config.experiment import Experiment, Schema, validate_section
from detvis.nn.model_folder import Description, Saved, read_model
from detvis.nn.warm_start import load_saved_weights
from detvis.nn.weights import load_into, under
from detvis.settings import DetectionData, DetectorHyperparameters
from detvis.sources.class_resolution import resolve_classes
from detvis.sources.datasets import boxed_splits
from detvis.sources.detection import (
    DetectionSplits,
    load_detection,
    read_boxed,
    settle_boxes,
    survey_detection,
)
from detvis.sources.problems import Problems
from detvis.sources.records import Category
from detvis.sources.survey import survey_validation
from detvis.tasks.detection.analysis import COCO_LIMIT, DETECTION_METRICS
from detvis.tasks.detection.backbones import backbone_name, normalisation
from detvis.tasks.detection.detector import Detector
from detvis.tasks.detection.evaluation import evaluate_detector
from detvis.tasks.detection.export import torchvision_export
from detvis.tasks.detection.faster_rcnn import FasterRCNN
from detvis.tasks.detection.fit import anchor_fit, fitted
from detvis.tasks.detection.image_ids import ids_from, likely_ids
from detvis.tasks.detection.options import DetectorOptions
from detvis.tasks.detection.pictures import with_detections
from detvis.tasks.detection.predictor import DetectionPredictor, Detections
from detvis.tasks.detection.pretrained import load_pretrained
from detvis.tasks.detection.retinanet import RetinaNet
from detvis.tasks.detection.scales import fit_max_detections, trained_scale
from detvis.tasks.export import Export
from detvis.tasks.flip import resolve_flip
from detvis.tasks.inputs import Input
from detvis.tasks.predictions import Entry, Output, Table, picture_names
from detvis.tasks.predictor import Evaluation
from detvis.tasks.task import Task

_Settings = DetectorHyperparameters


class Detection(Task[DetectionData, _Settings]):
    name = "detection"
    options = ("annotations", *DetectorOptions.model_fields)
    survey = staticmethod(survey_detection)

    def __init__(self, detector: type[Detector]) -> None:
        self.detector, self.network_name = detector, detector.name
        self.schema = Schema(DetectionData, detector.Hyperparameters, DETECTION_METRICS)

    def read(self, data: DetectionData) -> DetectionSplits:
        datasets = self.datasets(data)
        if datasets:
            return boxed_splits(datasets[0], datasets[1], data.reader_version)
        return load_detection(data)

    def read_validation(self, data: DetectionData) -> tuple[Any, Sequence[str]]:
        survey = survey_validation(data, self.name, resolve_classes(read_boxed))
        settle_boxes(survey, data)
        records = survey.checked_validation()
        # Merging sources and `data.classes` drop the classes that are declared and have no box.
        names, chosen = sorted(survey.class_names), data.classes or {}
        if isinstance(chosen, list):
            names = [name for name in names if name in chosen]
        else:
            names = list(filter(None, (chosen.get(name, name) for name in names)))
        known = {category.name for category in records.classes}
        dropped = tuple(Category(-1, name) for name in names if name not in known)
        return replace(records, classes=records.classes + dropped), survey.notes()

    def check_anchors(self, train: Any, hparams: _Settings, problems: Problems) -> Any:
        layout = self.detector.anchor_layout(hparams)
        return anchor_fit(train, hparams, layout, problems) if layout else None

    def resolve(self, experiment: Experiment[Any, _Settings], splits: Any) -> tuple[_Settings, Any]:
        hparams = fitted(experiment.hparams, splits.train)
        if hparams.max_detections == "auto":
            limit = fit_max_detections(hparams, splits.train, splits.validation)
            hparams = hparams.model_copy(update={"max_detections": limit})
        return resolve_flip(hparams, splits.train, experiment.data), splits

    def build(self, data: DetectionData, hparams: _Settings, num_classes: int) -> Detector:
        name = backbone_name(hparams.backbone, hparams.pretrained)
        network = self.detector.from_keys(dict(hparams, num_classes=num_classes, backbone=name))
        network.prepare_for_training(hparams)
        return network

    def describe(
        self, network: Detector, data: Any, hparams: _Settings, splits: Any
    ) -> Description:
        sizes = hparams.model_dump(include={"min_size", "max_size", "upscale"})
        tiles = trained_scale(splits.train, hparams)._asdict()
        mean, std = normalisation(network.architecture.backbone)
        limit = COCO_LIMIT if hparams.max_detections == "auto" else hparams.max_detections
        return Description(
            task=self.name,
            architecture={"name": network.name, **vars(network.architecture)},
            classes=[category._asdict() for category in splits.classes],
            preprocessing=sizes | {"mean": mean, "std": std, "tiles": tiles},
            inference={"max_detections": limit},
        ).with_window(splits.window)

    def initialise(
        self, network: Detector, description: Description, data: DetectionData, hparams: _Settings
    ) -> str | None:
        new_head = under(network.class_head, network.state_dict())
        if hparams.init_from:
            saved, layout = read_model(hparams.init_from), network.head_layout
            stored = saved.description.architecture
            stored = vars(self.detector.architecture_of(stored)) | stored
            saved = saved._replace(description=replace(saved.description, architecture=stored))
            may_differ = ["proposals", "regions_per_image", "box_voting"]
            may_differ += ["anchor_size"] if hparams.anchor_size == "auto" else []
            return load_saved_weights(network, description, saved, new_head, may_differ, layout)
        if hparams.pretrained:
            load_pretrained(network, hparams.pretrained, new_head, data.downloaded_path)
        return None

    def load(self, saved: Saved, device: torch.device, **options: Any) -> DetectionPredictor:
        asked = validate_section(DetectorOptions, "", options)
        return DetectionPredictor(saved, self._saved_network(saved), device, asked)

    def _saved_network(self, saved: Saved) -> Detector:
        network = self.detector.from_keys(saved.description.architecture)
        load_into(network, saved.weights, saved.origin)
        return network

    def output(self, predictor: Any, files: list[Input], pictures: bool, **options: Any) -> Output:
        if annotations := options.get("annotations"):
            ids = ids_from(Path(annotations).expanduser(), files, predictor.classes)
        else:
            ids = likely_ids(files, predictor.classes)

        def entry(file: Input, found: Detections) -> Entry:
            image = {"image_id": ids.images[file], "file_name": file.name}
            rows = zip(found.rows.tolist(), found.names, strict=True)
            text = ",".join(
                "\n"
                + json.dumps(
                    image
                    | {"category_id": ids.categories[name], "category": name}
                    | {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
                )
                for (x1, y1, x2, y2, score, _), name in rows
            )
            shown = found.rows[found.scores >= predictor.threshold], found.classes
            picture = with_detections(predictor.read(file.path), *shown) if pictures else None
            return Entry(text, picture, found.remarks)

        files = list(ids.images)
        names = picture_names(files, "pictures", ".jpg") if pictures else {}
        return Output(files, entry, Table("detections.json", "[", ",", "\n]\n"), names, ids.notes)

    def evaluate(self, predictor: Any, images: Any, data: DetectionData) -> Evaluation:
        return evaluate_detector(predictor, images.through(predictor.window))

    def export(self, saved: Saved, predictor: DetectionPredictor) -> Export:
        if function := predictor.network.torchvision_function():
            return torchvision_export(saved, predictor.network, function, predictor.threshold)
        left = f"Build {self.detector.__name__} as your trial does."
        return Export(self._saved_network(saved), left)


RETINANET, FASTER_RCNN = Detection(RetinaNet), Detection(FasterRCNN)
