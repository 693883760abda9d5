"""What `detvis.load` returns: a saved model, ready to be given images."""

import abc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from detvis.errors import UserError
from detvis.images import as_pixels, read_image
from detvis.images.windows import window_of
from detvis.nn.frozen_norm import hold_constants
from detvis.nn.model_folder import Saved
from detvis.nn.precision import autocast, resumed_precision
from detvis.nn.transfers import sent
from detvis.report.page import Section
from detvis.tasks.streaming import WAITING_IMAGES, Prepared, all_or_error, in_batches

T = TypeVar("T")
Picture = str | os.PathLike[str] | Image.Image | NDArray[np.uint8] | NDArray[np.uint16]


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    # A row for each class, or for each direction of a translation.
    classes: list[dict[str, Any]]
    images: int
    notes: Sequence[str] = ()
    # Makes the task's own part of a report. `detvis.evaluate` does not return it.
    sections: Callable[[], Iterable[Section]] | None = None
    report: Path | None = None


class Predictor(abc.ABC, Generic[T]):
    channels, channels_last = 3, True

    def __init__(
        self, saved: Saved, network: nn.Module, device: torch.device, domain: str = "A"
    ) -> None:
        """`network` has its weights. `domain` is that of a translation's inputs."""
        self.description = description = saved.description
        self.origin = saved.origin
        self.device = device
        self.precision = resumed_precision(description.inference.get("precision"), device)
        self.window = window_of(description.preprocessing.get("intensity_window"), domain)
        dtype = torch.float64 if self.precision == "fp64" else torch.float32
        layout = torch.channels_last if self.channels_last else torch.contiguous_format
        network.eval().requires_grad_(False).to(device, dtype).to(memory_format=layout)
        hold_constants(network)

    def __call__(self, image: Picture) -> T:
        """For a file, a PIL image, or a uint8 or uint16 array [H, W] or [H, W, 3]."""
        return all_or_error(self.stream([image]))[0]

    def stream(
        self, images: Iterable[Picture], together: int = WAITING_IMAGES
    ) -> Iterator[T | UserError]:
        """Batched and in order. An image that cannot be read gives its error, and no exception."""
        return in_batches(images, self.read, self.prepare, self.run, self.device, together)

    def read(self, image: Picture) -> Tensor:
        if isinstance(image, str | os.PathLike):
            return read_image(os.fspath(image), self.channels, window=self.window, one_page=True)
        with rejecting_other_types():
            return as_pixels(image, self.channels, self.window)

    @abc.abstractmethod
    def prepare(self, position: int, image: Tensor) -> Prepared: ...

    @abc.abstractmethod
    def run(self, batch: list[Prepared]) -> Iterable[T]:
        """Queue the work on the device. Reading the results waits for it."""

    def stacked(self, batch: list[Prepared]) -> Tensor:
        return sent(torch.stack([sample.image for sample in batch]), self.device)

    @contextmanager
    def running(self) -> Iterator[None]:
        with torch.no_grad(), autocast(self.precision, self.device):
            yield


@contextmanager
def rejecting_other_types() -> Iterator[None]:
    """Around the conversion of a caller's object to pixels."""
    try:
        yield
    except (TypeError, AttributeError, ValueError):
        raise UserError("Give a file, a PIL image or a uint8 array [H, W, 3].") from None


def with_progress(results: Iterable[T], total: int, unit: str = "image") -> Iterable[T]:
    return tqdm(results, total=total, unit=unit, delay=1, mininterval=1, leave=False)
