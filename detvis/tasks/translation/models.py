"""CycleGAN's networks: those of Determined's blog post, those of Zhu et al. (2017), or light ones.

Layers keep the positions that they have in those networks, so weights carry over by name.
An identity holds the place of a layer whose work a neighbour does.
The light discriminators have no instance norm: it hides colour, and one bright stripe fools it.
Images are [N, C, H, W] in -1 to 1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from detvis.nn.convolutions import Conv2d
from detvis.nn.norms import reflect
from detvis.nn.streams import has_second_stream, side_by_side
from detvis.stock.generator import Light
from detvis.tasks.translation.layers import (
    InstanceNorm,
    NormedConv,
    NormedConvTranspose,
    UpsampleConv,
)
from detvis.tasks.translation.loss import Translations
from detvis.tasks.translation.projected import ProjectedDiscriminator, ProjectedGenerators


@dataclass(frozen=True)
class CycleGANArchitecture:
    """All that it takes to build the networks again."""

    networks: Literal["post", "paper", "light", "projected"] = "post"
    channels: int = 3
    n_residual_blocks: int = 9
    filters: int = 64
    backbone: str | None = None


class ResidualBlock(nn.Module):
    """Its input and output have a reflected border of one pixel."""

    def __init__(self, width: int, name: str) -> None:
        super().__init__()
        first = [nn.Identity(), NormedConv(width, width, 3), *_norm(pad=1)]
        second = [nn.Identity(), NormedConv(width, width, 3), InstanceNorm(pad=1)]
        self.name = name
        self.add_module(name, nn.Sequential(*first, *second))

    def forward(self, x: Tensor) -> Tensor:
        _, first, first_norm, _, _, second, second_norm = getattr(self, self.name)
        result: Tensor = second_norm(second(first_norm(first(x))), residual=x)
        return result


class Generator(nn.Module):
    def __init__(self, architecture: CycleGANArchitecture) -> None:
        super().__init__()
        channels, width = architecture.channels, architecture.filters
        paper = architecture.networks == "paper"
        layers = [nn.Identity(), NormedConv(channels, width, 7), *_norm()]
        layers += [NormedConv(width, 2 * width, 3, stride=2, padding=1), *_norm()]
        layers += [NormedConv(2 * width, 4 * width, 3, stride=2, padding=1), *_norm(pad=1)]
        for _ in range(architecture.n_residual_blocks):
            layers.append(ResidualBlock(4 * width, "conv_block" if paper else "block"))
        self.after_blocks = len(layers)
        for narrow, pad in ((2 * width, 0), (width, 3)):
            if paper:
                layers += [NormedConvTranspose(2 * narrow, narrow), *_norm(pad=pad)]
            else:
                layers += [nn.Identity(), UpsampleConv(2 * narrow, narrow), *_norm(pad=pad)]
        layers += [nn.Identity(), Conv2d(width, channels, 7), nn.Tanh()]
        self.model = nn.Sequential(*layers)
        self.apply(_initialise)

    def forward(self, images: Tensor) -> Tensor:
        x = reflect(images, 3)
        for place, layer in enumerate(self.model):
            x = layer(nn.functional.pad(x, [-1] * 4) if place == self.after_blocks else x)
        return x


class Discriminator(nn.Module):
    """Scores overlapping patches: 1 for real, 0 for generated."""

    def __init__(self, architecture: CycleGANArchitecture) -> None:
        super().__init__()
        width, paper = architecture.filters, architecture.networks == "paper"
        light = architecture.networks == "light"
        layers = [nn.Conv2d(architecture.channels, width, 4, 2, 1), nn.LeakyReLU(0.2, inplace=True)]
        for stride in (2, 2, 1 if paper else 2):
            if light:
                layers += [nn.Conv2d(width, 2 * width, 4, stride, padding=1), nn.LeakyReLU(0.2)]
            else:
                convolution = NormedConv(width, 2 * width, 4, stride, padding=1)
                layers += [convolution, *_norm(slope=0.2)]
            width *= 2
        if not paper:
            layers.append(nn.ZeroPad2d((1, 0, 1, 0)))
        self.model = nn.Sequential(*layers, nn.Conv2d(width, 1, 4, padding=1))
        self.apply(_initialise)
        for weight in self.model[:-1].parameters() if light else ():
            if weight.dim() > 1:  # With no norms, the scale must carry through by itself.
                nn.init.kaiming_normal_(weight, 0.2)

    def forward(self, images: Tensor) -> Tensor:
        scores: Tensor = self.model(images)
        return scores


class RoundTrip(NamedTuple):
    """Images of one domain, translated there and back, and its discriminator's scores of them."""

    domain: str
    real: Tensor
    translated: Tensor
    cycled: Tensor
    scores: Tensor


class Generators(nn.Module):
    """Both directions in one module, so that DDP reduces their gradients once a step."""

    def __init__(self, architecture: CycleGANArchitecture) -> None:
        super().__init__()
        self.G_AB = _generator(architecture)
        self.G_BA = _generator(architecture)

    def forward(self, real_A: Tensor, real_B: Tensor, _view_draws: Tensor) -> Translations:
        # Instance norm is per image, so six passes can share three batches, or two on each stream.
        both = torch.cat([real_A, real_B])
        if has_second_stream():
            to_B, to_A = side_by_side(self.G_AB, both, self.G_BA, both)
            (fake_B, same_B), (same_A, fake_A) = to_B.chunk(2), to_A.chunk(2)
            cycled_B, cycled_A = side_by_side(self.G_AB, fake_A, self.G_BA, fake_B)
        else:
            fake_B, same_B = self.G_AB(both).chunk(2)
            fake_A, same_A, cycled_A = self.G_BA(torch.cat([real_B, real_A, fake_B])).chunk(3)
            cycled_B = self.G_AB(fake_A)
        errors = (cycled_A - real_A, cycled_B - real_B), (same_A - real_A, same_B - real_B)
        return Translations((real_A, real_B), (fake_A, fake_B), *errors)

    def translate(self, images: Tensor, way: str) -> Tensor:
        made: Tensor = self.get_submodule(f"G_{way}")(images)
        return made

    def seen(self, images: Tensor) -> Tensor:
        """What a discriminator takes for these images."""
        return images


class Discriminators(nn.Module):
    def __init__(self, build: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.D_A = build()
        self.D_B = build()

    def forward(self, images_A: Tensor, images_B: Tensor) -> tuple[Tensor, Tensor]:
        return side_by_side(self.D_A, images_A, self.D_B, images_B)

    def score_frozen(self, images_A: Tensor, images_B: Tensor) -> tuple[Tensor, Tensor]:
        """Scores whose gradient reaches the images and leaves the discriminators alone."""
        constants = {name: weight.detach() for name, weight in self.named_parameters()}
        scores: tuple[Tensor, Tensor] = functional_call(self, constants, (images_A, images_B))
        return scores


class CycleGAN(nn.Module):
    def __init__(self, architecture: CycleGANArchitecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.generators: Generators | ProjectedGenerators
        if backbone := architecture.backbone:
            sizes = architecture.channels, architecture.filters
            self.generators = ProjectedGenerators(backbone, *sizes)
            widths = self.generators.backbone.widths
            self.discriminators = Discriminators(partial(ProjectedDiscriminator, widths))
        else:
            self.generators = Generators(architecture)
            self.discriminators = Discriminators(partial(Discriminator, architecture))

    def normalise(self, images: Tensor) -> Tensor:
        """uint8 [N, H, W, C] -> what the networks take."""
        return images.permute(0, 3, 1, 2).to(next(self.parameters()).dtype) / 127.5 - 1

    def round_trip(self, images: Tensor, domain: str) -> RoundTrip:
        """From uint8 [N, H, W, C]."""
        G, real = self.generators, self.normalise(images)
        there, back = ("AB", "BA") if domain == "A" else ("BA", "AB")
        translated = G.translate(real, there)
        scores = self.discriminators.get_submodule(f"D_{domain}")(G.seen(real))
        return RoundTrip(domain, real, translated, G.translate(translated, back), scores)


def to_uint8(images: Tensor) -> Tensor:
    """What the networks give -> uint8 [N, H, W, C]."""
    return ((images.float() + 1) * 127.5).round().byte().permute(0, 2, 3, 1)


def _generator(design: CycleGANArchitecture) -> nn.Module:
    if design.networks == "light":
        return Light(design.channels, design.n_residual_blocks, design.filters)
    return Generator(design)


def _norm(slope: float = 0, pad: int = 0) -> list[nn.Module]:
    return [InstanceNorm(slope, pad), nn.Identity()]


def _initialise(layer: nn.Module) -> None:
    if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
        assert layer.bias is not None
        nn.init.normal_(layer.weight, std=0.02)
        nn.init.zeros_(layer.bias)
