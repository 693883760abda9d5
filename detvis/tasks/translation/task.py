"""Unpaired image translation, with a CycleGAN as the network."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from detvis.config.experiment import Experiment, Schema
from detvis.errors import UserError
from detvis.images.windows import compute_level_values, window_of
from detvis.nn.model_folder import Description, Saved, read_model
from detvis.nn.warm_start import load_saved_weights
from detvis.nn.weights import without_prefix
from detvis.settings import CycleGANData, CycleGANHyperparameters
from detvis.sources.datasets import unpaired_splits
from detvis.sources.survey import survey_validation
from detvis.sources.unpaired import domains_of, load_unpaired, read_unpaired, survey_unpaired
from detvis.stock import generator
from detvis.tasks.export import Export, OnnxGraph, sample_images, stock_module
from detvis.tasks.inputs import Input
from detvis.tasks.predictions import Entry, Output, picture_names
from detvis.tasks.predictor import Evaluation
from detvis.tasks.task import Task
from detvis.tasks.translation.extractor import DEFAULT_EXTRACTOR, Extractor
from detvis.tasks.translation.metrics import CYCLEGAN_METRICS, OF_FEATURES
from detvis.tasks.translation.models import CycleGAN, CycleGANArchitecture
from detvis.tasks.translation.output_format import OutputFormat, describe_domain
from detvis.tasks.translation.predictor import TranslationPredictor
from detvis.tasks.translation.projected import ProjectedGenerators
from detvis.tasks.translation.released import get_direction, is_generator_file, read_generators

_Settings = CycleGANHyperparameters
_PAPER_SIZE = (256, 256)


class Translation(Task[CycleGANData, _Settings]):
    name, network_name = "translation", "cyclegan"
    schema = Schema(CycleGANData, _Settings, CYCLEGAN_METRICS)
    options = ("direction", "extractor", "tiles")
    survey = staticmethod(survey_unpaired)

    def read(self, data: CycleGANData) -> Any:
        datasets = self.datasets(data)
        return unpaired_splits(*datasets) if datasets else load_unpaired(data)

    def read_validation(self, data: CycleGANData) -> tuple[Any, Sequence[str]]:
        survey = survey_validation(data, self.name, read_unpaired)
        return domains_of(survey.checked_validation()), survey.notes()

    def resolve(self, experiment: Experiment[Any, _Settings], splits: Any) -> tuple[_Settings, Any]:
        hparams = experiment.hparams
        if experiment.determined.metric.startswith(OF_FEATURES) and not hparams.extractor:
            hparams = hparams.model_copy(update={"extractor": DEFAULT_EXTRACTOR})
        return hparams, splits.with_pairs() if hparams.extractor else splits

    def build(self, data: CycleGANData, hparams: _Settings, num_classes: int) -> CycleGAN:
        sizes = data.channels, hparams.n_residual_blocks, hparams.filters
        return CycleGAN(CycleGANArchitecture(hparams.networks, *sizes, _backbone(data, hparams)))

    def describe(self, network: Any, data: CycleGANData, hparams: Any, splits: Any) -> Description:
        description = self._description(
            network.architecture, data.size, extractor=hparams.extractor
        )
        if splits.window:
            domains = dict(zip("AB", map(describe_domain, splits.train), strict=True))
            preprocessing = description.preprocessing | {"domains": domains}
            description = replace(description, preprocessing=preprocessing)
        return description.with_window(splits.window)

    def _description(
        self, design: CycleGANArchitecture, size: tuple[int, int], **inference: Any
    ) -> Description:
        half = [0.5] * design.channels
        preprocessing = {"height": size[0], "width": size[1], "mean": half, "std": half}
        architecture = {"name": self.network_name, **vars(design)}
        if not design.backbone:
            del architecture["backbone"]
        return Description(self.name, architecture, [], preprocessing, inference)

    def import_generators(self, file: str) -> Saved:
        """As a model with no discriminators, and perhaps one direction. They trained in fp32."""
        design, weights = read_generators(path := Path(file).expanduser())
        # The file does not record its training size, so images keep their own scale by default.
        inference = {"precision": "fp32", "direction": get_direction(path), "tiles": True}
        return Saved(self._description(design, _PAPER_SIZE, **inference), weights, file)

    def initialise(
        self, network: CycleGAN, description: Description, data: Any, hparams: _Settings
    ) -> str | None:
        if not hparams.init_from:
            if isinstance(network.generators, ProjectedGenerators) and hparams.pretrained:
                network.generators.backbone.load_pretrained(
                    hparams.pretrained, data.downloaded_path
                )
            return None
        if not is_generator_file(hparams.init_from):
            return load_saved_weights(network, description, read_model(hparams.init_from))
        saved = self.import_generators(hparams.init_from)
        whole = saved._replace(weights=network.state_dict() | saved.weights)
        load_saved_weights(network, description, whole)
        return "the generators that it holds, and new discriminators"

    def load(self, saved: Saved, device: torch.device, **options: Any) -> TranslationPredictor:
        return TranslationPredictor(saved, device, **options)

    def output(self, predictor: Any, files: list[Input], pictures: bool, **options: Any) -> Output:
        suffix = predictor.translator.output_format.suffix
        names = picture_names(files, "{}_to_{}".format(*predictor.direction), suffix)
        return Output(files, lambda _, result: Entry(picture=result), picture_names=names)

    def validation_of(self, splits: Any, predictor: TranslationPredictor) -> Any:
        return (splits.with_pairs() if predictor.extractor else splits).validation

    def evaluate(self, predictor: Any, images: Any, data: CycleGANData) -> Evaluation:
        windows = predictor.description.preprocessing.get("intensity_window")
        A, B = (
            own.through(window_of(windows, name)) for own, name in zip(images, "AB", strict=True)
        )
        name, cache = predictor.extractor, data.downloaded_path
        result: Evaluation = predictor.evaluate(
            (A, B), name and Extractor(name, cache, predictor.device)
        )
        return result

    def export(self, saved: Saved, predictor: TranslationPredictor) -> Export:
        translator, direction = predictor.translator, predictor.direction
        size = None if translator.at_own_scale else list(translator.size)
        arguments = saved.description.arguments | {"size": size}
        weights = without_prefix(f"generators.G_{direction}.", saved.weights)
        if predictor.network.architecture.backbone:
            backbone = without_prefix("generators.backbone.", saved.weights)
            weights = {f"decoder.{name}": value for name, value in weights.items()}
            weights |= {f"backbone.{name}": value for name, value in backbone.items()}
        module = stock_module(generator, arguments, saved._replace(weights=weights))
        shapes = [(2, predictor.channels, 48, 64), (3, predictor.channels, 71, 42)]
        samples = [{"images": 2 * sample_images(*shape) - 1} for shape in shapes]
        axes = {0: "batch", 2: "height", 3: "width"}
        graph = OnnxGraph(module, samples, axes, {"translated": axes})
        facts: dict[str, Any] = {"direction": direction}
        if window := translator.output_format.window:
            facts["output_values"] = compute_level_values(window).tolist()
        instructions = _write_instructions(predictor.channels, translator.output_format)
        return Export(module, instructions, graph, generator, arguments, facts=facts)


def _write_instructions(channels: int, output_format: OutputFormat) -> str:
    steps = [
        f"Give {'RGB' if channels == 3 else 'grey'} levels / 127.5 - 1, at any size.",
        "The output's levels are (translated + 1) * 127.5.",
        "Average its channels." * output_format.is_grey,
        "If the input has alpha, copy it, and where 0 < opacity < 1 use the levels "
        "max(0, 255 - (255 - levels) / opacity).",
        "The pixel values are numpy.interp(levels, range(256), output_values), rounded."
        if output_format.window
        else "Round the levels.",
    ]
    return " ".join(filter(None, steps))


def _backbone(data: CycleGANData, hparams: _Settings) -> str | None:
    if hparams.networks != "projected":
        if hparams.pretrained:
            raise UserError(
                f"The {hparams.networks} networks have no pretrained backbone. Remove "
                "hyperparameters.pretrained, or set hyperparameters.networks to projected."
            )
        return None
    from detvis.nn.timm_models import tagged_name  # timm is slow to import.

    if any(side % generator.STRIDES[-1] for side in data.size):
        raise UserError(
            f"data.img_height and .img_width are {data.img_height} and {data.img_width}. "
            f"The projected networks need multiples of {generator.STRIDES[-1]}."
        )
    return tagged_name(hparams.backbone, hparams.pretrained)


CYCLEGAN = Translation()
