"""The trials: what is wrapped, how a step goes, and what is reported.

A trial's `task` reads the data and builds the network. `Trial` adds exact resume, and a `stepper`,
which handles precision, compilation, CUDA graphs and micro-batches. docs/extending.md has examples.
"""

import abc
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from determined.pytorch import DataLoader, PyTorchCallback, PyTorchTrialContext
from torch import Tensor

import data
from detvis.errors import warn
from detvis.runtime.board import Picture
from detvis.runtime.callbacks import CollapseWatch, Lanes
from detvis.runtime.reducers import PerImage
from detvis.runtime.trial import Trial
from detvis.settings import CycleGANData, CycleGANHyperparameters
from detvis.tasks.classification import metrics as classifier_metrics
from detvis.tasks.classification.crops import as_height_width
from detvis.tasks.classification.pictures import captioned_predictions, mistakes
from detvis.tasks.classification.task import CLASSIFIER
from detvis.tasks.dataset_task import DatasetTask
from detvis.tasks.detection import pictures as detection_pictures
from detvis.tasks.detection.analysis import COCO_LIMIT
from detvis.tasks.detection.faster_rcnn_loss import faster_rcnn_losses
from detvis.tasks.detection.fit import crops_per_image, shrinking_notes
from detvis.tasks.detection.metrics import metrics_by_class
from detvis.tasks.detection.postprocess import USUAL_THRESHOLD
from detvis.tasks.detection.retinanet_loss import retinanet_losses, targets_of
from detvis.tasks.detection.task import FASTER_RCNN, RETINANET
from detvis.tasks.detection.validation import Validator
from detvis.tasks.translation.extractor import Extractor
from detvis.tasks.translation.loss import discriminator_loss, generator_losses
from detvis.tasks.translation.metrics import Measured, Meter, cyclegan_metrics, inversion_notes
from detvis.tasks.translation.pictures import sample_grid
from detvis.tasks.translation.projected import VIEW_DRAWS
from detvis.tasks.translation.replay import ReplayPool
from detvis.tasks.translation.task import CYCLEGAN
from detvis.tasks.translation.translator import ImageTranslator
from detvis.training.batches import (
    DatasetBatch,
    DetectionBatch,
    DomainBatch,
    LabelledBatch,
    UnpairedBatch,
)
from detvis.training.optimizers import build_optimizer
from detvis.training.samples import DatasetSamples
from detvis.training.sampling import spread
from detvis.training.schedule import Schedule, flat_then_linear
from detvis.training.tuning import Workload

SAMPLE_IMAGES = 5


class SupervisedTrial(Trial[Any, Any]):
    """One network and one optimizer. A subclass has two data sets, a loss and metrics."""

    def __init__(self, context: PyTorchTrialContext) -> None:
        super().__init__(context)
        self.training_set, self.validation_set = self.build_sets()
        self.model = self.stepper.wrap(self.network)
        context.wrap_optimizer(self.build_optimizer())
        self.results = context.wrap_reducer(
            PerImage(context, self.compute_metrics), for_training=False
        )

    @abc.abstractmethod
    def build_sets(self) -> tuple[Any, Any]:
        """What turns the training split and the validation split into batches."""

    @abc.abstractmethod
    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        """Means over the images, from `self.model`. The one named `loss` is trained on."""

    @abc.abstractmethod
    def predict(self, batch: Any) -> Iterable[Any]:
        """One result for each validation image, from `self.network`."""

    @abc.abstractmethod
    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        """From the results of all validation images, in order."""

    def build_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.network, self.hparams, self.stepper.fused)

    def build_training_data_loader(self) -> DataLoader:
        return data.training_loader(self.training_set, self)

    def build_validation_data_loader(self) -> DataLoader:
        return data.validation_loader(self.validation_set, self)

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        # Losses stay on the device until a report. A tensor that is returned would be waited for.
        for part in self.stepper.micro_batches(batch):
            self.losses.update(self.stepper.backpropagate(self.compute_losses, part), part.files)
        lr = self.schedule.lr(batch_idx)
        self.stepper.step(lr, self.hparams.clip_grad_norm)
        return {"lr": lr}

    def evaluate_batch(self, batch: Any, batch_idx: int) -> dict[str, Any]:
        self.results.update(batch.items, self.predict(batch))
        return {}


class DetectorTrial(SupervisedTrial):
    """A subclass has `task = Detection(its network's class)`, and the losses."""

    def __init__(self, context: PyTorchTrialContext) -> None:
        super().__init__(context)
        self.stepper.compile(*self.network.regions(), any_size=True)
        self.validator = Validator(
            self.detect, context.device, self.splits.validation, self.hparams, self.description
        )

    def build_sets(self) -> tuple[Any, Any]:
        steps, slots = self.plan.schedule_steps, self.context.distributed.size
        training = data.DetectionTraining(self.splits.train, self.hparams, steps, slots)
        return training, data.DetectionValidation(self.splits.validation, self.hparams)

    def build_optimizer(self) -> torch.optim.Optimizer:
        scales, plain = self.network.lr_scales(self.hparams), self.network.not_orthogonal
        return build_optimizer(self.network, self.hparams, self.stepper.fused, scales, plain)

    def samples_per_pass(self) -> int:
        any_size = self.experiment.hparams.max_size == "auto"
        return round(len(self.splits) * crops_per_image(self.hparams, self.splits.train, any_size))

    def detect(self, images: Tensor, sizes: Tensor, limit: int) -> Tensor:
        with self.stepper.autocast():
            found: Tensor = self.network.detect(images, sizes, limit)
        return found

    def predict(self, batch: DetectionBatch) -> Iterator[Any]:
        return self.validator.detect_batch(batch)

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        analysis = self.validator.analyze_results(results)
        self.calibration["threshold"] = analysis.threshold
        for label, metrics in metrics_by_class(analysis.curves).items():
            self.board.scalar(f"AP of each class/{analysis.names[label]}", metrics["map"])
        self.board.precision_recall(analysis.outcomes, analysis.names)
        self.board.pictures(lambda: detection_pictures.mistakes(analysis))
        return analysis.metrics()

    def draw_samples(self) -> dict[str, Picture]:
        images, truth = self.validation_set, self.splits.validation
        threshold = self.calibration.get("threshold", USUAL_THRESHOLD)
        pictures: dict[str, Picture] = {}
        for item in range(min(SAMPLE_IMAGES, len(truth))):
            (result,) = self.predict(images.collate([images[item]]).to(self.context.device))
            found = result.get_rows(threshold)
            pictures[f"truth and detections/{item}"] = partial(
                detection_pictures.truth_and_detections, truth, item, found, threshold
            )
        return pictures

    def notes(self) -> list[str]:
        resolved = [
            f"{key} is {getattr(self.hparams, key)}, to suit the training boxes"
            for key in ("min_size", "anchor_size", "crop_size")
            if getattr(self.experiment.hparams, key) == "auto" and getattr(self.hparams, key)
        ]
        if (limit := self.hparams.max_detections) > COCO_LIMIT:
            resolved.append(f"max_detections is {limit}, where COCO's metrics have {COCO_LIMIT}")
        sizes = self.training_set.canvases.notes() + shrinking_notes(
            self.hparams, self.splits.train
        )
        return [*super().notes(), *resolved, *sizes]

    def workload(self) -> Workload:
        shapes, exact = self.training_set.canvases.shapes(), self.hparams.norm != "batch"
        extra_bytes = self.network.extra_bytes(max(map(math.prod, shapes)))
        return Workload(
            self.network.probe, shapes, exact, extra_bytes=extra_bytes, can_replay=self.can_replay
        )


class RetinaNetTrial(DetectorTrial):
    task = RETINANET

    def compute_losses(self, batch: DetectionBatch) -> dict[str, Tensor]:
        hparams, grid = self.hparams, self.network.anchors(batch.images)
        with self.stepper.autocast():
            outputs = self.model(batch.images, batch.sizes)
        targets = targets_of(hparams.matching, grid, batch.boxes, batch.labels, outputs)
        return retinanet_losses(
            outputs, grid.boxes, targets, hparams.class_loss, hparams.box_loss_weight
        )


class FasterRCNNTrial(DetectorTrial):
    task = FASTER_RCNN

    def compute_losses(self, batch: DetectionBatch) -> dict[str, Tensor]:
        with self.stepper.autocast():
            stages = self.model(batch.images, batch.sizes, batch.boxes, batch.labels, batch.seeds)
        return faster_rcnn_losses(*stages)


class ClassifierTrial(SupervisedTrial):
    task = CLASSIFIER

    def __init__(self, context: PyTorchTrialContext) -> None:
        super().__init__(context)
        self.stepper.compile(self.network)

    def build_sets(self) -> tuple[Any, Any]:
        preprocessing = self.description.preprocessing
        training = data.LabelledTraining(self.splits.train, preprocessing, self.hparams)
        return training, data.LabelledValidation(self.splits.validation, preprocessing)

    def compute_losses(self, batch: LabelledBatch) -> dict[str, Tensor]:
        with self.stepper.autocast():
            logits = self.model(batch.images)
        return classifier_metrics.training_losses(
            logits, batch.labels, self.hparams.label_smoothing
        )

    def predict(self, batch: LabelledBatch) -> Iterator[Any]:
        with self.stepper.autocast():
            logits = self.network(batch.images)
        return classifier_metrics.predictions_of(logits, batch.labels)

    def compute_metrics(self, predictions: list[Any]) -> dict[str, float]:
        truth, names = self.splits.validation, self.description.class_names
        self.board.precision_recall(classifier_metrics.outcomes_of(truth, predictions), names)
        self.board.pictures(lambda: mistakes(truth, predictions))
        return classifier_metrics.metrics_of(truth, predictions)

    def draw_samples(self) -> dict[str, Picture]:
        images, truth = self.validation_set, self.splits.validation
        batch = images.collate([images[item] for item in spread(len(truth), 16)])
        found = list(self.predict(batch.to(self.context.device)))
        shown = batch.images, batch.labels.tolist(), found, truth.classes, batch.files
        return {"guesses": partial(captioned_predictions, *shown)}

    def workload(self) -> Workload:
        size = as_height_width(self.network.architecture.image_size)
        exact = self.hparams.norm != "batch"
        return Workload(self.network, [size], exact, probe_size=size, can_replay=self.can_replay)


class DatasetTrial(SupervisedTrial):
    """For a `DatasetTask` of your own. A subclass has that `task`, and the losses."""

    task: DatasetTask[Any, Any]

    def __init__(self, context: PyTorchTrialContext) -> None:
        super().__init__(context)
        self.stepper.compile(self.network)

    def build_sets(self) -> tuple[Any, Any]:
        splits, precision = self.splits, self.hparams.precision
        training = DatasetSamples(splits.train, precision)
        return training, DatasetSamples(splits.validation, precision, any_shapes=True)

    def predict(self, batch: DatasetBatch) -> Iterator[Any]:
        with self.stepper.autocast():
            return self.task.measure_images(self.network, batch)

    def evaluate_batch(self, batch: list[DatasetBatch], batch_idx: int) -> dict[str, Any]:
        for part in batch:  # One for each size of image.
            super().evaluate_batch(part, batch_idx)
        return {}

    def compute_metrics(self, results: list[Any]) -> dict[str, float]:
        return self.task.metrics_of_images(results)


class CycleGANTrial(Trial[CycleGANData, CycleGANHyperparameters]):
    task = CYCLEGAN

    def __init__(self, context: PyTorchTrialContext) -> None:
        super().__init__(context)
        hparams, images, network = self.hparams, self.experiment.data, self.network
        self.training_set = data.UnpairedTraining(self.splits.train, images, hparams)
        self.validation_set = data.UnpairedValidation(self.splits.validation, images)
        self.stepper.compile(*network.generators.children(), *network.discriminators.children())
        self.generators = self.stepper.wrap(network.generators)
        self.discriminators = self.stepper.wrap(network.discriminators)
        for model in (network.generators, network.discriminators):
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            betas, fused = (hparams.b1, hparams.b2), self.stepper.fused
            context.wrap_optimizer(torch.optim.Adam(weights, hparams.lr, betas, fused=fused))

        like = next(network.parameters())
        seen = network.generators.seen(like.new_zeros(1, images.channels, *images.size))
        shape = (context.get_per_slot_batch_size(), *seen.shape[1:])
        self.pool_A = ReplayPool(hparams.pool_size, hparams.global_batch_size, shape, like)
        self.pool_B = ReplayPool(hparams.pool_size, hparams.global_batch_size, shape, like)
        name, cache = hparams.extractor, images.downloaded_path
        self.meter = Meter(Extractor(name, cache, context.device) if name else None)
        self.results = context.wrap_reducer(
            PerImage(context, self.compute_metrics), for_training=False
        )
        self.warned: set[str] = set()

    def build_schedule(self) -> Schedule:
        return flat_then_linear(self.hparams, self.plan)

    def build_training_data_loader(self) -> DataLoader:
        return data.training_loader(self.training_set, self)

    def build_validation_data_loader(self) -> DataLoader:
        return data.validation_loader(self.validation_set, self)

    def build_callbacks(self) -> dict[str, PyTorchCallback]:
        pools = Lanes(self.context, [self.pool_A.images, self.pool_B.images])
        collapse = CollapseWatch(self.context, "loss_D")
        return super().build_callbacks() | {"replay": pools, "collapse": collapse}

    def callback_bytes(self) -> int:
        return 2 * self.pool_A.images.nbytes * self.context.distributed.size

    def compute_losses(self, batch: UnpairedBatch) -> dict[str, Tensor]:
        """One backward pass serves both players, as neither's loss reaches the other's weights."""
        lambda_cyc, lambda_id = self.hparams.lambda_cyc, self.hparams.lambda_id
        real_A, real_B = map(self.network.normalise, (batch.images_A, batch.images_B))
        with self.stepper.autocast():
            made = self.generators(real_A, real_B, batch.view_draws)
            scores = self.network.discriminators.score_frozen(*made.fake)
        losses = generator_losses(made, scores, lambda_cyc, lambda_id)

        (real_A, real_B), (fake_A, fake_B) = made.real, made.fake
        fake_A = self.pool_A.exchange(fake_A, batch.lanes, batch.pool_draws[:, 0], batch.steps)
        fake_B = self.pool_B.exchange(fake_B, batch.lanes, batch.pool_draws[:, 1], batch.steps)
        with self.stepper.autocast():
            scores = self.discriminators(torch.cat([real_A, fake_A]), torch.cat([real_B, fake_B]))
        loss_D = discriminator_loss(scores[0]) + discriminator_loss(scores[1])
        return losses | {"loss_D": loss_D / 2, "loss": losses["loss_G"] + loss_D}

    def train_batch(self, batch: UnpairedBatch, epoch_idx: int, batch_idx: int) -> dict[str, Any]:
        pools = [self.pool_A.images, self.pool_B.images]
        for part in self.stepper.micro_batches(batch):
            losses = self.stepper.backpropagate(self.compute_losses, part, changes=pools)
            del losses["loss"]  # The sum of two opponents' losses says nothing.
            self.losses.update(losses, part.files)
        lr = self.schedule.lr(batch_idx)
        self.stepper.step(lr)
        return {"lr": lr}

    def evaluate_batch(self, batch: DomainBatch, batch_idx: int) -> dict[str, Any]:
        translator = ImageTranslator(self.network, self.description, batch.domains[0])
        with self.stepper.autocast():
            trip = translator.run_round_trip(batch.images, batch.sources)
        self.results.update(batch.items, self.meter.measure(batch.items, trip))
        return {}

    def compute_metrics(self, images: list[Measured]) -> dict[str, float]:
        metrics = cyclegan_metrics(images, self.context.device)
        for note in sorted({*inversion_notes(metrics)} - self.warned):
            self.warned.add(note)
            warn(f"{note}.")
        return metrics

    def notes(self) -> list[str]:
        extractor = self.meter.extractor
        return super().notes() + ([extractor.caption()] if extractor else [])

    def draw_samples(self) -> dict[str, Picture]:
        first = self.validation_set.first_of_each(SAMPLE_IMAGES)
        real_A, real_B = (
            self.network.normalise(images.to(self.context.device)) for images in first
        )
        translate = self.network.generators.translate
        with self.stepper.autocast():
            fake_B, fake_A = translate(real_A, "AB"), translate(real_B, "BA")
        rows = [row.cpu() for row in (real_A, fake_B, real_B, fake_A)]
        return {"translations": partial(sample_grid, *rows)}

    def workload(self) -> Workload:
        def probe(images: Tensor) -> None:
            real = self.network.normalise(images[..., : self.experiment.data.channels])
            draws = real.new_zeros(len(real), 2, VIEW_DRAWS)
            self.network.discriminators(*self.network.generators(real, real, draws).fake)

        size, gains = self.experiment.data.size, self.hparams.networks not in ("post", "paper")
        return Workload(probe, [size], can_replay=self.can_replay, gains_by_compiling=gains)
