"""What happens to a sample: decoding, augmentation, padding, and the loaders that trials return.

A training set is read by `Draw`, a place in the training order. All randomness of a sample follows
from it, so any number of slots and workers, and a resumed run, see the same batches.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from determined.pytorch import DataLoader
from numpy.typing import NDArray
from torch import Tensor

from detvis.errors import UserError
from detvis.images import resize
from detvis.images.alpha import Layers
from detvis.images.augment import as_tensor, recoloured, turned
from detvis.images.transforms import Boxes, transform_image, transform_with_boxes
from detvis.runtime.trial import Trial
from detvis.runtime.workers import MOST_CLASSIFIER_WORKERS, MOST_WORKERS, worker_options
from detvis.settings import ClassifierHyperparameters, CycleGANData, DetectorHyperparameters
from detvis.sources.records import BoxedImages, Images, LabelledImages
from detvis.tasks.classification.crops import as_height_width, prepare_for_inference, random_crop
from detvis.tasks.detection.anchors import padded_count
from detvis.tasks.detection.augment import Example, cropped, estimate_max_box_counts, mosaic
from detvis.tasks.detection.canvas import (
    Canvases,
    Size,
    as_size,
    padded,
    pixel_weight,
    resized,
    resizing_of,
)
from detvis.tasks.translation.crops import TRAINING_MARGIN, crop
from detvis.tasks.translation.projected import VIEW_DRAWS
from detvis.tasks.translation.translator import read_source
from detvis.training.batches import DetectionBatch, DomainBatch, LabelledBatch, UnpairedBatch
from detvis.training.samples import Seeded
from detvis.training.sampling import Draw, TrainingSampler, repeat_factors, validation_batches


def training_transform(hparams: Any) -> Any:
    """Your own augmentation goes here: return a transform of torchvision or albumentations.

    It runs on each decoded training image, before detvis resizes, crops and flips it. It may change
    the image's shape. A detector's transform also gets the boxes. Do not normalise.
    """
    return None


class DetectionSample(NamedTuple):
    file: str
    item: int
    image: Tensor  # uint8 [H, W, 3]
    canvas: Size
    boxes: Tensor  # [M, 4]: x1, y1, x2, y2
    labels: Tensor  # [M]
    seed: int = 0
    # The number of boxes that all slots pad to, unless a sample has more.
    box_capacity: int = 0


class DetectionSet:
    """Resizes images with their boxes."""

    def __init__(self, records: BoxedImages, hparams: DetectorHyperparameters) -> None:
        self.records = records
        self.resizing = resizing_of(hparams)

    def sample(
        self, item: int, original: Tensor, objects: Boxes, size: Size, canvas: Size, flip: bool
    ) -> DetectionSample:
        image = resized(original.flip(1) if flip else original, size)
        scale = [size[1] / original.shape[1], size[0] / original.shape[0]]
        boxes, labels = (
            torch.from_numpy(objects[0] * (scale * 2)).float(),
            torch.from_numpy(objects[1]),
        )
        if flip:
            boxes[:, [0, 2]] = size[1] - boxes[:, [2, 0]]
        return DetectionSample(self.records.path(item), item, image, canvas, boxes, labels)

    @staticmethod
    def collate(samples: list[DetectionSample]) -> DetectionBatch:
        most_boxes = padded_count(
            max(max(len(sample.boxes), sample.box_capacity) for sample in samples)
        )
        batch = DetectionBatch(
            files=[sample.file for sample in samples],
            items=[sample.item for sample in samples],
            images=torch.empty(len(samples), *samples[0].canvas, 3, dtype=torch.uint8),
            sizes=torch.tensor([sample.image.shape[:2] for sample in samples]),
            boxes=torch.zeros(len(samples), most_boxes, 4),
            labels=torch.zeros(len(samples), most_boxes, dtype=torch.int64),
            seeds=torch.tensor([sample.seed for sample in samples]),
        )
        for row, sample in enumerate(samples):
            _paste(sample.image.numpy(), batch.images[row].numpy())
            batch.boxes[row, : len(sample.boxes)] = sample.boxes
            batch.labels[row, : len(sample.labels)] = sample.labels
        return batch


def _paste(image: NDArray[np.uint8], canvas: NDArray[np.uint8]) -> None:
    """At the top left, on black. NumPy copies and fills bytes faster than PyTorch."""
    height, width = image.shape[:2]
    canvas[:height, :width] = image
    canvas[:height, width:] = canvas[height:] = 0


class DetectionTraining(DetectionSet):
    def __init__(
        self,
        records: BoxedImages,
        hparams: DetectorHyperparameters,
        steps: float = math.inf,
        slots: int = 1,
    ) -> None:
        """`steps` is the length of the run, before whose end mosaics stop."""
        super().__init__(records.decoded_once() if hparams.crop_size else records, hparams)
        self.hparams, self.transform = hparams, training_transform(hparams)
        self.mosaic_steps = hparams.mosaic and hparams.mosaic_until * steps
        turns, cuts = hparams.vertical_flip or hparams.quarter_turns, hparams.crop_size
        self.is_augmented = bool(turns or cuts or hparams.colour_jitter or hparams.zoom > 1)
        scales: Any = hparams.min_scale, hparams.scale_steps, hparams.crop_size
        self.canvases = Canvases(records.sizes, hparams.global_batch_size, self.resizing, *scales)
        self.buckets = self.canvases.buckets
        labelled = records.box_images()[~records.crowd], records.labels[~records.crowd]
        self.repeats = repeat_factors(len(records), *labelled, hparams.repeat_threshold)
        self.max_box_counts = estimate_max_box_counts(records, hparams) if slots > 1 else None

    def __getitem__(self, draw: Draw) -> DetectionSample:
        hparams, rng = self.hparams, draw.sample_rng()
        image, boxes = self.example(draw.item)
        size, whole_canvas = self.canvases.choose(draw, rng, as_size(image.shape))
        canvas = self.canvases.cut(whole_canvas)
        is_mosaic = draw.steps_before < self.mosaic_steps and rng.random() < hparams.mosaic
        if is_mosaic or self.is_augmented:
            shrink = size[0] / self.full_height(image)
            first = partial(self.tile, (image, boxes), shrink, rng)

            def other(room: Size) -> Example:
                return self.tile(
                    self.example(int(rng.integers(len(self.records)))), shrink, rng, room
                )

            image, boxes = (
                mosaic([first, *[other] * 3], canvas, rng) if is_mosaic else first(canvas)
            )
            size = as_size(image.shape)
        flip = hparams.flip and rng.random() < 0.5
        sample = self.sample(draw.item, image, boxes, size, canvas, flip)
        return sample._replace(
            seed=int(rng.integers(2**62)), box_capacity=self.get_box_capacity(draw)
        )

    def get_box_capacity(self, draw: Draw) -> int:
        """Ranks with equal shapes capture a CUDA graph at the same step, and so stall only once."""
        if self.max_box_counts is None:
            return 0
        return int(self.max_box_counts.take(draw.global_items).max())

    def example(self, item: int) -> Example:
        return transform_with_boxes(self.transform, *self.records.example(item))

    def full_height(self, image: Tensor) -> int:
        """As validation would resize it."""
        return int(self.resizing.apply(np.array(image.shape[:2]))[0])

    def tile(
        self, example: Example, shrink: float, rng: np.random.Generator, room: Size
    ) -> Example:
        """Turned, zoomed, recoloured and cut to fit `room`."""
        hparams, (image, (corners, labels)) = self.hparams, example
        scale = self.full_height(image) / len(image) * shrink
        pixels, corners = turned(image.numpy(), hparams, rng, corners)
        scale *= hparams.zoom ** rng.uniform(-1, 1)
        return cropped(pixels, (corners, labels), scale, room, hparams.colour_jitter, rng)


class DetectionValidation(DetectionSet):
    """Each image gets the padding that it would get alone: padding shifts a network's output."""

    def __init__(self, records: BoxedImages, hparams: DetectorHyperparameters) -> None:
        super().__init__(records, hparams)
        self.sizes = self.resizing.apply(records.sizes)
        self.kinds = [as_size(canvas) for canvas in padded(self.sizes)]
        weight = pixel_weight(len(records.classes))
        self.pixels = [weight * math.prod(canvas) for canvas in self.kinds]

    def __getitem__(self, item: int) -> DetectionSample:
        image, boxes = self.records.example(item)
        return self.sample(
            item, image, boxes, as_size(self.sizes[item]), self.kinds[item], flip=False
        )


class UnpairedTraining:
    def __init__(self, domains: tuple[Images, Images], data: CycleGANData, hparams: Any) -> None:
        self.domains, self.data, self.transform = domains, data, training_transform(hparams)
        self.buckets = [np.arange(max(map(len, domains)))]

    def __getitem__(self, draw: Draw) -> tuple[Any, ...]:
        rng = draw.sample_rng()
        files, images = [], []
        for number, domain in enumerate(self.domains):
            item = draw.item_among(len(domain), number)
            files.append(domain.path(item))
            image = transform_image(self.transform, domain.read(item, self.data.channels))
            image = crop(image, self.data.size, TRAINING_MARGIN, (rng.random(), rng.random()))
            images.append(image.flip(1) if rng.random() < 0.5 else image)
        draws = [torch.from_numpy(rng.random(shape)).float() for shape in (2, (2, VIEW_DRAWS))]
        lane, steps = torch.tensor(draw.position), torch.tensor(draw.steps_before)
        return " with ".join(files), *images, lane, *draws, steps

    @staticmethod
    def collate(samples: list[tuple[Any, ...]]) -> UnpairedBatch:
        files, *columns = zip(*samples, strict=True)
        return UnpairedBatch(list(files), *map(torch.stack, columns))


class UnpairedValidation:
    """Every image of A, then every image of B: its centre crop, and the whole image."""

    def __init__(self, domains: tuple[Images, Images], data: CycleGANData) -> None:
        self.data = data
        self.domains = domains
        self.kinds = ["A"] * len(domains[0]) + ["B"] * len(domains[1])
        facts = np.concatenate([domain.facts for domain in domains if domain.facts is not None])
        largest_area = int((facts["height"] * facts["width"]).max())
        self.pixels = [max(math.prod(data.size), largest_area)] * len(self.kinds)

    def __getitem__(self, item: int) -> tuple[str, int, str, Tensor, Layers]:
        A, B = self.domains
        domain, place = (A, item) if item < len(A) else (B, item - len(A))
        source = read_source(domain, place, self.data.channels)
        image = crop(source.pixels, self.data.size)
        return domain.path(place), item, self.kinds[item], image, source

    def first_of_each(self, most: int) -> list[Tensor]:
        """Equally many images of A and of B."""
        count = min(most, self.kinds.count("A"), self.kinds.count("B"))
        starts = (0, self.kinds.index("B"))
        return [torch.stack([self[start + i][3] for i in range(count)]) for start in starts]

    @staticmethod
    def collate(samples: list[tuple[Any, ...]]) -> DomainBatch:
        files, items, domains, images, sources = map(list, zip(*samples, strict=True))
        return DomainBatch(files, items, domains, torch.stack(images), sources)


class LabelledSet:
    def __init__(self, records: LabelledImages, preprocessing: dict[str, Any]) -> None:
        self.records = records
        self.preprocessing = preprocessing

    def collate(self, samples: list[tuple[int, Tensor, int]]) -> LabelledBatch:
        items, images, labels = map(list, zip(*samples, strict=True))
        files = list(map(self.records.path, items))
        return LabelledBatch(files, items, torch.stack(images), torch.tensor(labels))


class LabelledTraining(LabelledSet):
    def __init__(
        self,
        records: LabelledImages,
        preprocessing: dict[str, Any],
        hparams: ClassifierHyperparameters,
    ) -> None:
        super().__init__(records, preprocessing)
        self.hparams, self.transform = hparams, training_transform(hparams)
        self.buckets = [items := np.arange(len(records))]
        self.repeats = repeat_factors(len(items), items, records.labels, hparams.repeat_threshold)

    def __getitem__(self, draw: Draw) -> tuple[int, Tensor, int]:
        rng, (image, label) = draw.sample_rng(), self.records.example(draw.item)
        image = transform_image(self.transform, image)
        image = random_crop(image, self.preprocessing, self.hparams.min_crop_area, rng)
        rotated = as_tensor(turned(image.numpy(), self.hparams, rng)[0])
        image = resize(rotated, as_size(image.shape), "bilinear", antialias=True)
        image = recoloured(image, self.hparams.colour_jitter, rng)
        return (
            draw.item,
            image.flip(1) if self.hparams.flip and rng.random() < 0.5 else image,
            label,
        )


class LabelledValidation(LabelledSet):
    def __init__(self, records: LabelledImages, preprocessing: dict[str, Any]) -> None:
        super().__init__(records, preprocessing)
        self.kinds = self.pixels = [math.prod(as_height_width(preprocessing["size"]))] * len(
            records
        )

    def __getitem__(self, item: int) -> tuple[int, Tensor, int]:
        image, label = self.records.example(item)
        return item, prepare_for_inference(image, self.preprocessing), label


def training_loader(samples: Any, trial: Trial[Any, Any]) -> DataLoader:
    seed, slots = trial.experiment.determined.seed, trial.context.distributed.size
    buckets, batch_size = _checked(samples).buckets, trial.hparams.global_batch_size
    most = MOST_CLASSIFIER_WORKERS if isinstance(samples, LabelledTraining) else MOST_WORKERS
    steps, repeats = trial.plan.steps_per_epoch, getattr(samples, "repeats", None)
    sampler = TrainingSampler(buckets, batch_size, slots, seed, steps, repeats)
    return _loader(samples, sampler, trial, most)


def validation_loader(samples: Any, trial: Trial[Any, Any]) -> DataLoader:
    slots = trial.context.distributed.size
    batches = validation_batches(_checked(samples).kinds, samples.pixels, slots)
    return _loader(samples, batches, trial, MOST_WORKERS)


def _loader(samples: Any, batches: Any, trial: Trial[Any, Any], most_workers: int) -> DataLoader:
    options = worker_options(trial.context, trial.experiment.data.n_cpu, most_workers)
    seeded: Any = Seeded(samples)
    return DataLoader(seeded, batch_sampler=batches, collate_fn=samples.collate, **options)


def _checked(samples: Any) -> Any:
    if not hasattr(samples, "collate"):
        raise UserError(
            f"Return your {type(samples).__name__} from the method `datasets` of the trial's task. "
            "The classes, the schedule and `detvis evaluate` then use it too."
        )
    return samples
