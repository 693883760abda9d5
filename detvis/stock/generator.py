"""CycleGAN's generators from stock layers. Images are [N, C, H, W] in -1 to 1.

`build` gives a module that takes them at any size. Sizes are tensors here, so that they stay
variable in an ONNX graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Translate = Callable[[Tensor], Tensor]

# Of the pretrained backbone's feature maps.
STRIDES = (4, 8, 16, 32)
# The residual blocks work at a quarter of the size, where reflection needs two pixels.
_BLOCK_STRIDE, _MIN_SIDE = 4, 8
# A longer strip is squeezed to this many times the training size, which bounds the memory.
_MAX_STRETCH = 32
# Where colours vary by less than this, no edge guides the change.
_FLAT_VARIANCE = 1e-3


class Residual(nn.Module):
    def __init__(self, width: int, name: str) -> None:
        super().__init__()
        first = [nn.ReflectionPad2d(1), nn.Conv2d(width, width, 3), *_norm_relu(width)]
        second = [nn.ReflectionPad2d(1), nn.Conv2d(width, width, 3), nn.InstanceNorm2d(width)]
        self.add_module(name, nn.Sequential(*first, *second))

    def forward(self, x: Tensor) -> Tensor:
        residual: Tensor = next(self.children())(x)
        return x + residual


class Network(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.model = nn.Sequential(*layers)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                nn.init.normal_(layer.weight, std=0.02)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.model(x)
        return output


class Light(nn.Module):
    """For short runs: it adds to its input, so it starts sharp, and no norm hides colour."""

    def __init__(self, channels: int, blocks: int, width: int) -> None:
        super().__init__()
        wide = 2 * width
        self.stem = _activated(channels, width)
        self.down = nn.Sequential(_activated(width, wide, 2), _activated(wide, wide, 2))
        self.blocks = nn.ModuleList(_activated(wide, wide) for _ in range(blocks))
        self.up = nn.Sequential(nn.Conv2d(wide, width, 1), nn.Upsample(None, 4, "bilinear"))
        last = nn.Conv2d(width, channels, 1)
        for weight in last.parameters():
            nn.init.normal_(weight, std=1e-3)
        self.head = nn.Sequential(_activated(width, width), last)

    def forward(self, x: Tensor) -> Tensor:
        fine = self.stem(x)
        coarse = self.down(fine)
        for block in self.blocks:
            coarse = coarse + block(coarse)
        changed: Tensor = x + self.head(fine + self.up(coarse))
        return changed.clamp(-1, 1)


class Backbone(nn.Module):
    """A timm model's maps at `STRIDES`. Each pixel is standardised, as scales differ widely."""

    gain: Tensor
    shift: Tensor

    def __init__(self, name: str, **options: Any) -> None:
        import timm

        super().__init__()
        model: Any = timm.create_model(name, features_only=True, **options)
        self.model = model
        self.widths: list[int] = model.feature_info.channels()[-len(STRIDES) :]
        mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
        self.register_buffer("gain", (0.5 / std)[:, None, None], persistent=False)
        self.register_buffer("shift", ((0.5 - mean) / std)[:, None, None], persistent=False)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.model(images * self.gain + self.shift)[-len(STRIDES) :]  # Grey turns RGB here.
        return [
            F.layer_norm(found.permute(0, 2, 3, 1), [width]).permute(0, 3, 1, 2)
            for found, width in zip(maps, self.widths, strict=True)
        ]


class Decoder(nn.Module):
    """Gives each pixel a shift and a gain for its fine detail. It starts as a copy."""

    def __init__(self, channels: int, widths: Sequence[int], filters: int) -> None:
        super().__init__()
        wide = 2 * filters
        self.laterals = nn.ModuleList(nn.Conv2d(width, wide, 1) for width in widths)
        self.blocks = nn.ModuleList(activated(wide, wide, 3) for _ in widths)
        self.narrow = nn.Conv2d(wide, filters, 1)
        self.stem = nn.Conv2d(channels, filters, 4, 2, 1)
        self.fine = activated(filters, filters, 3)
        self.last = nn.Conv2d(filters, 2 * channels, 1)
        for weight in self.last.parameters():
            nn.init.zeros_(weight)

    def forward(self, images: Tensor, maps: list[Tensor]) -> Tensor:
        """The result is not yet clamped."""
        x = self.blocks[-1](self.laterals[-1](maps[-1]))
        for level in reversed(range(len(maps) - 1)):
            x = self.blocks[level](self.laterals[level](maps[level]) + _doubled(x))
        x = F.leaky_relu(_doubled(self.narrow(x)) + self.stem(images), 0.2)
        shift, gain = _doubled(self.last(self.fine(x))).chunk(2, 1)
        return images + shift + gain * (images - _doubled(F.avg_pool2d(images, 2)))


class Projected(nn.Module):
    """A decoder on the feature maps of a pretrained timm model."""

    def __init__(self, backbone: str, channels: int, filters: int) -> None:
        super().__init__()
        self.backbone = Backbone(backbone)
        self.decoder = Decoder(channels, self.backbone.widths, filters)

    def forward(self, images: Tensor) -> Tensor:
        translated: Tensor = self.decoder(images, self.backbone(images))
        return translated.clamp(-1, 1)


class Translator(nn.Module):
    """Runs `network` at the scale of its training `size`, or with none at the image's own scale.

    It has the state dict of `network`.
    """

    def __init__(self, network: nn.Module, size: Sequence[int] | None, stride: int) -> None:
        super().__init__()
        for name, child in network.named_children():
            self.add_module(name, child)
        self.translate, self.size, self.stride = network.forward, size, stride

    def forward(self, images: Tensor) -> Tensor:
        if not self.size:
            return translate_padded(self.translate, images)
        working_sides = compute_working_sides(_get_sides(images), self.size, self.stride)
        return translate_scaled(self.translate, images, working_sides)


def compute_working_sides(sides: Tensor, size: Sequence[int], stride: int) -> Tensor:
    """Return the height and width at which an image covers `size`, as multiples of `stride`."""
    trained = torch.tensor(size)
    covering = torch.minimum(sides * (trained / sides).max(), _MAX_STRETCH * trained.float())
    return (covering / stride).round().long() * stride


def translate_padded(translate: Translate, images: Tensor) -> Tensor:
    """Translate at the images' own scale, whatever their sides are."""
    sides = _get_sides(images)
    padded_sides = (sides / _BLOCK_STRIDE).ceil().long() * _BLOCK_STRIDE
    padding: Any = padded_sides.clamp(min=_MIN_SIDE) - sides
    translated = translate(F.pad(images, (0, padding[1], 0, padding[0]), mode="replicate"))
    return translated[:, :, : images.shape[2], : images.shape[3]]


def translate_scaled(translate: Translate, images: Tensor, working_sides: Tensor) -> Tensor:
    """Translate a scaled copy. A guided filter (He et al., 2010) applies the change to `images`."""
    scaled = resampled(images, working_sides)
    maps = fit_colour_maps(scaled, translate_padded(translate, scaled))
    return apply_colour_maps(images, resampled(maps, _get_sides(images)))


def fit_colour_maps(images: Tensor, translated: Tensor) -> Tensor:
    """[N, C * (C + 1), H, W]: for each pixel, an offset and a matrix that give its change."""
    change = translated - images
    pixels, changes = images[:, None], change[:, :, None]
    variance = (_mean(pixels * pixels) - _mean(pixels) ** 2).sum(2, keepdim=True)
    covariance = _mean(changes * pixels) - _mean(changes) * _mean(pixels)
    # This is the least-squares slope where nearby colours lie on a line, as at most edges.
    slope = _mean(covariance / (variance + _FLAT_VARIANCE))
    return torch.cat([change - (slope * pixels).sum(2), slope.flatten(1, 2)], 1)


def apply_colour_maps(images: Tensor, maps: Tensor) -> Tensor:
    channels = images.shape[1]
    slope = maps[:, channels:].reshape(-1, channels, *images.shape[1:])
    return (images + maps[:, :channels] + (slope * images[:, None]).sum(2)).clamp(-1, 1)


def resampled(maps: Tensor, sides: Any, part: Sequence[slice] | None = None) -> Tensor:
    """Bicubic and antialiased, which ONNX lacks. `part` asks for only some rows and columns."""
    weights: list[Tensor] = []
    for axis in (0, 1):
        ratio = torch._shape_as_tensor(maps)[2 + axis] / sides[axis].double()
        centres = ((torch.arange(sides[axis]) + 0.5) * ratio).to(maps)
        centres = centres[part[axis]] if part else centres
        places = torch.arange(maps.shape[2 + axis], device=maps.device) + 0.5
        away = (centres[:, None] - places).abs() / ratio.clamp(min=1).to(maps.dtype)
        near, far = (1 - away).relu(), (2 - away).relu()
        cubic = far**2 * (far - 1) / 2 - near**2 * (2 * near - 1)
        weights.append(cubic / cubic.sum(1, keepdim=True))
    with torch.autocast(maps.device.type, enabled=False):  # 16 bits would show as bands.
        return weights[0] @ maps @ weights[1].transpose(0, 1)


def activated(narrow: int, wide: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(narrow, wide, kernel, stride, kernel // 2)
    nn.init.kaiming_normal_(convolution.weight, 0.2)
    assert convolution.bias is not None
    nn.init.zeros_(convolution.bias)
    return nn.Sequential(convolution, nn.LeakyReLU(0.2, inplace=True))


def build(
    networks: str = "post",
    channels: int = 3,
    n_residual_blocks: int = 9,
    filters: int = 64,
    backbone: str | None = None,
    size: Sequence[int] | None = None,
) -> nn.Module:
    if backbone:
        return Translator(Projected(backbone, channels, filters), size, STRIDES[-1]).eval()
    if networks == "light":
        return Translator(Light(channels, n_residual_blocks, filters), size, 1)
    width, paper = filters, networks == "paper"
    layers = [nn.ReflectionPad2d(3), nn.Conv2d(channels, width, 7), *_norm_relu(width)]
    layers += [nn.Conv2d(width, 2 * width, 3, 2, 1), *_norm_relu(2 * width)]
    layers += [nn.Conv2d(2 * width, 4 * width, 3, 2, 1), *_norm_relu(4 * width)]
    layers += [
        Residual(4 * width, "conv_block" if paper else "block") for _ in range(n_residual_blocks)
    ]
    for wide in (4 * width, 2 * width):
        if paper:
            layers += [nn.ConvTranspose2d(wide, wide // 2, 3, 2, 1, output_padding=1)]
        else:
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(wide, wide // 2, 3, 1, 1)]
        layers += _norm_relu(wide // 2)
    layers += [nn.ReflectionPad2d(3), nn.Conv2d(width, channels, 7), nn.Tanh()]
    return Translator(Network(layers), size, 1)


def _activated(narrow: int, wide: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(narrow, wide, 3, stride, 1, padding_mode="reflect")
    nn.init.kaiming_normal_(convolution.weight, 0.2)
    return nn.Sequential(convolution, nn.LeakyReLU(0.2, inplace=True))


def _norm_relu(width: int) -> list[nn.Module]:
    return [nn.InstanceNorm2d(width), nn.ReLU(inplace=True)]


def _get_sides(images: Tensor) -> Tensor:
    return torch._shape_as_tensor(images)[2:]


def _doubled(x: Tensor) -> Tensor:
    doubled: Tensor = F.interpolate(x, scale_factor=2.0, mode="bilinear")
    return doubled


def _mean(x: Tensor) -> Tensor:
    """Over the 3x3 neighbours of each pixel of [N, A, B, H, W]."""
    return F.avg_pool2d(x.flatten(1, 2), 3, 1, 1, count_include_pad=False).reshape(x.shape)
