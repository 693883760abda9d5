"""The one path from an image to its translation, for validation, `evaluate` and `predict`."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from detvis.images import as_pixels, resize
from detvis.images.alpha import Layers, read_layers
from detvis.nn.model_folder import Description
from detvis.nn.transfers import fetched, sent
from detvis.sources.records import Images
from detvis.stock import generator
from detvis.tasks.streaming import batches_for
from detvis.tasks.translation.crops import crop
from detvis.tasks.translation.layers import InstanceNorm
from detvis.tasks.translation.models import CycleGAN, RoundTrip, to_uint8
from detvis.tasks.translation.output_format import OutputFormat, Translated, get_output_format
from detvis.tasks.translation.tiles import (
    Tile,
    in_tiles,
    needs_tiles,
    patches_of,
    with_shared_norms,
)

# An output pixel depends on inputs up to this far away, and further for each residual block.
_REACH, _REACH_OF_A_BLOCK = 24, 8


@dataclass(frozen=True)
class ImageTranslator:
    """The caller sets autocast and disables gradients."""

    network: CycleGAN
    description: Description
    domain: str  # of the inputs
    at_own_scale: bool = False  # and not at that of training

    @property
    def direction(self) -> str:
        return "AB" if self.domain == "A" else "BA"

    @property
    def size(self) -> tuple[int, int]:
        return self.description.preprocessing["height"], self.description.preprocessing["width"]

    @property
    def output_format(self) -> OutputFormat:
        return get_output_format(self.description.preprocessing, self.direction[1])

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def translate(self, sources: Sequence[Layers]) -> Iterator[Translated]:
        """For images of one shape. It queues the work, and reading the results waits for it."""
        sides = tuple(sources[0].pixels.shape[:2])
        working_sides = self._compute_working_sides(sides)
        encode, to_levels = self.output_format.encode, self.output_format.to_levels
        if needs_tiles(*sides) or needs_tiles(*working_sides):
            return iter([encode(self._translate_large(one.pixels), one) for one in sources])
        images = sent(torch.stack([source.pixels for source in sources]), self.device)
        count, parts = len(sources), []
        # Small images are enlarged, so their batch may need to be split.
        for items in batches_for(self.device, [None] * count, [math.prod(working_sides)] * count):
            real = self.network.normalise(images[items[0] : items[-1] + 1])
            if working_sides == sides:
                translated = generator.translate_padded(self._generate, real)
            else:
                translated = generator.translate_scaled(
                    self._generate, real, torch.tensor(working_sides)
                )
            parts.append(to_levels(translated))
        return fetched(lambda levels: map(encode, levels, sources), torch.cat(parts))

    def run_round_trip(self, crops: Tensor, sources: Sequence[Layers]) -> RoundTrip:
        """`crops` are the centres of `sources`, and `translated` those of `translate`'s outputs."""
        trip, window = self.network.round_trip(crops, self.domain), self.output_format.window
        is_plain = (one.pixels.shape[:2] == self.size and one.alpha is None for one in sources)
        if all(is_plain) and not window and not needs_tiles(*self.size):
            pixels = to_uint8(trip.translated)  # `translate` would compute the same again.
        else:
            groups = (list(group) for _, group in groupby(sources, lambda one: one.pixels.shape))
            outputs = (output for group in groups for output in self.translate(group))
            decoded = (as_pixels(output, crops.shape[3], window) for output in outputs)
            pixels = sent(torch.stack([crop(image, self.size) for image in decoded]), self.device)
        return trip._replace(translated=self.network.normalise(pixels))

    def _compute_working_sides(self, sides: Sequence[int]) -> tuple[int, int]:
        if not self.at_own_scale:
            stride = generator.STRIDES[-1] if self.network.architecture.backbone else 1
            sides = generator.compute_working_sides(torch.tensor(sides), self.size, stride).tolist()
        return sides[0], sides[1]

    def _generate(self, real: Tensor) -> Tensor:
        return self.network.generators.translate(real, self.direction)

    def _normalise(self, images: Tensor) -> Tensor:
        return self.network.normalise(images.to(self.device))

    def _translate_large(self, image: Tensor) -> Tensor:
        """uint8 [H, W, C] -> levels [H, W, C], in bounded memory."""
        to_levels, sides = self.output_format.to_levels, image.shape[:2]
        scaled = resize(image, self._compute_working_sides(sides), "bicubic", antialias=True)
        if scaled is image:
            return self._run_generator(image, to_levels)
        translated = self._run_generator(scaled, lambda x: x.float().permute(0, 2, 3, 1))
        maps = generator.fit_colour_maps(
            self._normalise(scaled[None]), translated[None].permute(0, 3, 1, 2).to(self.device)
        )

        def recolour_tile(tile: Tile) -> Tensor:
            tile_maps = generator.resampled(maps, torch.tensor(sides), tile)
            real = self._normalise(image[tile][None])
            return to_levels(generator.apply_colour_maps(real, tile_maps))[0]

        return in_tiles(recolour_tile, image)

    def _run_generator(self, image: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """At the image's own scale. `convert` maps [N, C, H, W] to [N, H, W, C]."""

        def run(translate: generator.Translate, images: Tensor) -> Tensor:
            return convert(generator.translate_padded(translate, self._normalise(images)))

        architecture = self.network.architecture
        if architecture.backbone or not needs_tiles(*image.shape[:2]):
            return run(self._generate, image[None])[0].cpu()
        module = self.network.generators.get_submodule(f"G_{self.direction}")
        if any(isinstance(layer, InstanceNorm) for layer in module.modules()):
            module = with_shared_norms(module)
            run(module, patches_of(image))  # This sets their statistics.
        margin = _REACH + _REACH_OF_A_BLOCK * architecture.n_residual_blocks
        return in_tiles(lambda tile: run(module, image[tile][None])[0], image, margin)


def read_source(images: Images, item: int, channels: int) -> Layers:
    if type(images).read is not Images.read:  # A user's Dataset has no files.
        return Layers(images.read(item, channels))
    return read_layers(images.file(item), channels, images.window)
