"""A saved CycleGAN, on new images."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from detvis.errors import UserError
from detvis.images.alpha import Layers, as_layers, read_layers
from detvis.nn.model_folder import Saved
from detvis.nn.transfers import sent
from detvis.nn.weights import load_into, under
from detvis.sources.records import Images
from detvis.tasks.predictor import (
    Evaluation,
    Picture,
    Predictor,
    rejecting_other_types,
    with_progress,
)
from detvis.tasks.streaming import WAITING_IMAGES, Prepared, all_or_error, in_batches
from detvis.tasks.translation.crops import crop
from detvis.tasks.translation.extractor import Extractor
from detvis.tasks.translation.metrics import Measured, Meter, cyclegan_metrics, inversion_notes
from detvis.tasks.translation.models import CycleGAN, CycleGANArchitecture, RoundTrip, to_uint8
from detvis.tasks.translation.output_format import Translated
from detvis.tasks.translation.report import sections
from detvis.tasks.translation.translator import ImageTranslator, read_source


class TranslationPredictor(Predictor[Translated]):
    """Gives an image of the input's size and alpha, in the target domain's bit depth."""

    def __init__(
        self,
        saved: Saved,
        device: torch.device,
        direction: str = "",
        extractor: str | None = None,
        tiles: bool | None = None,
    ) -> None:
        if direction.upper() not in ("", "AB", "BA"):
            raise UserError(f"The direction is {direction}. Give AB or BA.")
        inference = saved.description.inference
        self.extractor = extractor or inference.get("extractor")
        self.network = CycleGAN(CycleGANArchitecture(**saved.description.arguments))
        self.is_whole = bool(under("discriminators.", saved.weights))
        ways = [way for way in ("AB", "BA") if under(f"generators.G_{way}.", saved.weights)]
        if (direction := direction.upper() or inference.get("direction", ways[0])) not in ways:
            raise UserError(f"{saved.origin} has one generator, whose direction is {ways[0]}.")
        if tiles and self.network.architecture.backbone:
            raise UserError("The projected networks run only at the training scale. Omit --tiles.")
        fresh = {} if self.is_whole else self.network.state_dict()
        load_into(self.network, fresh | saved.weights, saved.origin)
        super().__init__(saved, self.network, device, domain=direction[0])
        self.direction = direction
        self.channels = self.network.architecture.channels
        tiles = inference.get("tiles", False) if tiles is None else tiles
        self.translator = ImageTranslator(self.network, self.description, direction[0], bool(tiles))

    def stream(
        self, images: Iterable[Picture], together: int = WAITING_IMAGES
    ) -> Iterator[Translated | UserError]:
        return in_batches(images, self._read_layers, self.prepare, self.run, self.device, together)

    def _read_layers(self, image: Picture) -> Layers:
        if isinstance(image, str | os.PathLike):
            return read_layers(os.fspath(image), self.channels, self.window, one_page=True)
        with rejecting_other_types():
            return as_layers(image, self.channels, self.window)

    def prepare(self, position: int, image: Tensor | Layers) -> Prepared:
        source = image if isinstance(image, Layers) else Layers(image)
        shape = source.pixels.shape
        return Prepared(position, source.pixels, shape[:2], shape, source)

    def run(self, batch: list[Prepared]) -> Iterator[Translated]:
        with self.running():
            return self.translator.translate([sample.source for sample in batch])

    def evaluate(self, domains: tuple[Images, Images], extractor: Extractor | None) -> Evaluation:
        if not self.is_whole:
            raise UserError(
                f"{self.origin} has no discriminators. It can predict, be exported, or start a run "
                "as hyperparameters.init_from."
            )
        if extractor and min(map(len, domains)) < 2:
            raise UserError("kid and fid need at least two images of each domain.")
        measured = [
            self._measure(domain, images, Meter(extractor))
            for domain, images in zip("AB", domains, strict=True)
        ]
        metrics = cyclegan_metrics([*measured[0], *measured[1]], self.device, with_fid=True)
        rows = [
            {"name": f"{way[0]} to {way[1]}", "images": len(images)}
            | {name: metrics[f"{name}_{way}"] for name in ("kid", "fid") if extractor}
            | {"content": metrics[f"content_{way}"]}
            | {"loss_cycle": metrics[f"loss_cycle_{way[0]}"]}
            for way, images in zip(("AB", "BA"), domains, strict=True)
        ]
        note = extractor.caption() if extractor else "for kid and fid, give --extractor"
        notes, count = [note, *inversion_notes(metrics)], sum(map(len, domains))
        own = partial(sections, domains, measured, partial(self._get_round_trip_images, domains))
        return Evaluation(metrics, rows, count, notes, own)

    def _run_round_trip(self, domain: str, sources: list[Layers]) -> RoundTrip:
        translator = replace(self.translator, domain=domain)
        crops = torch.stack([crop(source.pixels, translator.size) for source in sources])
        with self.running():
            return translator.run_round_trip(sent(crops, self.device), sources)

    def _get_round_trip_images(
        self, domains: tuple[Images, Images], domain: int, item: int
    ) -> list[Tensor]:
        source = read_source(domains[domain], item, self.channels)
        trip = self._run_round_trip("AB"[domain], [source])
        return [to_uint8(image)[0].cpu() for image in (trip.real, trip.translated, trip.cycled)]

    def _measure(self, domain: str, images: Images, meter: Meter) -> list[Measured]:
        def measure(batch: list[Prepared]) -> Iterator[Measured]:
            trip = self._run_round_trip(domain, [sample.source for sample in batch])
            return meter.measure([sample.position for sample in batch], trip)

        read = partial(read_source, images, channels=self.channels)
        results = in_batches(range(len(images)), read, self.prepare, measure, self.device)
        return all_or_error(with_progress(results, len(images)))
