"""The one image decoder, and resizing in uint8."""

import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import IO, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import ExifTags, Image
from torch import Tensor

from detvis.errors import UserError, file_error, first_line
from detvis.images.perceptual_hash import MIN_DECODED_SIZE, NO_HASH, compute_hash
from detvis.images.tiff import describe_tiff
from detvis.images.unread_formats import unread_image
from detvis.images.windows import FULL_WINDOW, Window, depth_window, to_levels

IMAGE_SUFFIXES = tuple(
    ".jpg .jpeg .jpe .jfif .jp2 .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .pnm".split()  # noqa: SIM905
)
MAX_PIXELS = 175_000_000
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

# What makes an image upright, by its EXIF orientation. From 5 on, height and width swap.
_TURNS = dict(enumerate(map(Image.Transpose, (0, 3, 1, 5, 4, 6, 2)), 2))
_TURNS_BACK = _TURNS | {6: _TURNS[8], 8: _TURNS[6]}
# Not all that Pillow has: it would hand an EPS file to Ghostscript to run.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "JPEG2000", "AVIF")
_DEEP_COLOUR_PNG = (b"\x10\x02", b"\x10\x04", b"\x10\x06")  # Bit depth and colour type.
_MOST_BANDS = 4
_PIXELS_OF_A_STRIP = 4_000_000


class Packed(NamedTuple):
    """An image file that a table holds."""

    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


ImageFile = str | Packed
Boxes = tuple[NDArray[np.float64], NDArray[np.int64]]  # x1, y1, x2, y2 [M, 4], and labels [M]


class Facts(NamedTuple):
    height: int  # as stored
    width: int
    orientation: int
    fingerprint: int
    pages: int  # of a TIFF
    is_animated: bool
    has_spare_band: bool  # one that is neither colour nor transparency
    perceptual_hash: bytes = NO_HASH
    chroma: complex = 0j
    # A 16-bit image's extremes, and where nearly all of its values are. Else `low` is above `high`.
    least: int = 1
    low: int = 1
    high: int = 0
    most: int = 0


class _Opened(NamedTuple):
    content: Image.Image | NDArray[Any]
    orientation: int
    is_turned: bool = False  # Pillow turns a TIFF itself, whatever is asked.
    pages: int = 1


def read_image(
    file: ImageFile,
    channels: int = 3,
    upright: bool = True,
    window: Window | None = None,
    one_page: bool = False,
) -> Tensor:
    """uint8 [H, W, channels]. With no `window`, 16-bit values are scaled by their bit depth."""
    with _opened(file, one_page) as (opened, _):
        return _pixels(opened, file, channels, upright, window)


def as_pixels(image: Any, channels: int, window: Window | None, use_exif: bool = True) -> Tensor:
    """From a PIL image or an array."""
    is_pillow = isinstance(image, Image.Image)
    opened = _from_pillow(image) if is_pillow and use_exif else _Opened(image, 1)
    return _pixels(opened, "The image", channels, True, window)


def _pixels(
    opened: _Opened, name: object, channels: int, upright: bool, window: Window | None
) -> Tensor:
    image = _composite_on_white(_in_8_bits(opened.content, name, window))
    if opened.orientation > 1 and upright != opened.is_turned:
        image = image.transpose((_TURNS if upright else _TURNS_BACK)[opened.orientation])
    mode = "L" if channels == 1 else "RGB"
    return torch.from_numpy(
        np.atleast_3d(_as_array(image if image.mode == mode else image.convert(mode)))
    )


def _composite_on_white(image: Image.Image) -> Image.Image:
    """As a viewer shows it: a drawing may be all in its alpha. Only a composite has lost alpha."""
    if _has_alpha(image) and _is_transparency(layers := image.convert("RGBA")):
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), layers).convert("RGB")
    return image


def _as_array(image: Image.Image) -> NDArray[np.uint8]:
    """A large one goes in strips, as `np.array` holds two more copies on its way."""
    rows = 1 + _PIXELS_OF_A_STRIP // max(1, image.width)
    if rows >= image.height:
        return np.array(image)
    pixels = np.empty((image.height, image.width, len(image.getbands())), np.uint8)
    for top in range(0, image.height, rows):
        strip = image.crop((0, top, image.width, min(top + rows, image.height)))
        pixels[top : top + rows] = np.atleast_3d(np.asarray(strip))
    return pixels


def _in_8_bits(
    content: Image.Image | NDArray[Any], name: object, window: Window | None
) -> Image.Image:
    if (deep := _deep_values(content, name)) is None:
        return content if isinstance(content, Image.Image) else Image.fromarray(content)
    # Pillow's own conversion would clip everything above 255 to white.
    colours = _colours(deep)
    levels = to_levels(colours, window or depth_window(int(colours.max())))
    if colours is not deep:
        levels = np.dstack([levels, to_levels(deep[..., -1], FULL_WINDOW)])
    return Image.fromarray(levels)


def _deep_values(content: Image.Image | NDArray[Any], name: object) -> NDArray[Any] | None:
    """None for an image of 8 bits."""
    if isinstance(content, Image.Image) and content.mode[0] not in "IF":
        return None
    if (values := np.asarray(content)).dtype.kind == "f":
        raise UserError(f"{name} has floating-point pixels. Save it with 8 or 16 bits.")
    return None if values.dtype == np.uint8 else values


def _colours(values: NDArray[Any]) -> NDArray[Any]:
    return values[..., :-1] if values.shape[2:] in ((2,), (4,)) else values


def _has_alpha(image: Image.Image) -> bool:
    # Depending on its version, Pillow keeps a palette's transparency in `info` or in the palette.
    mode = image.palette.mode if image.mode == "P" and image.palette else image.mode
    return mode in ("RGBA", "LA", "PA") or "transparency" in image.info


def _is_transparency(layers: Image.Image) -> bool:
    """A fourth band may be infrared, which is seldom at its ends, as transparency mostly is."""
    clear, *between, solid = layers.getchannel("A").histogram()
    if solid and clear + solid > sum(between):
        return True
    extremes: Any = layers.getextrema()
    return all(low == high for low, high in extremes[:3]) and extremes[3][0] < extremes[3][1]


def examine(file: ImageFile) -> Facts:
    """Decode all of the file, as cheaply as that can be done. What passes, `read_image` reads."""
    with _opened(file) as (opened, source):
        content, is_animated = opened.content, False
        if isinstance(content, Image.Image):
            if opened.is_turned:
                content.load()
            width, height = content.size
            if opened.is_turned and opened.orientation > 4:
                width, height = height, width
            has_frames = getattr(content, "is_animated", False)
            is_animated = has_frames and content.format not in ("MPO", "TIFF")
            content.draft(None, MIN_DECODED_SIZE)
            content.load()
        else:
            height, width = content.shape[:2]
        deep, spread = _deep_values(content, file), []
        if deep is not None:
            spread = np.quantile(_colours(deep), [0, 0.001, 0.999, 1]).astype(int).tolist()
        # The image's own range keeps the contrast that the hash needs.
        image = _in_8_bits(content, file, (spread[0], spread[-1] + 1) if spread else None)
        image = _composite_on_white(image)
        has_spare_band = _has_alpha(image)
        transpose = None if opened.is_turned else _TURNS.get(opened.orientation)
        appearance = compute_hash(image, transpose)
        source.seek(0)
        stored = source.read()
    # Pillow drops a band that a TIFF declares as no transparency.
    has_spare_band |= getattr(content, "tag_v2", {}).get(ExifTags.Base.ExtraSamples) == (0,)
    fingerprint = len(stored) % 2**31 << 32 | zlib.crc32(stored)
    extras = opened.pages, bool(is_animated), has_spare_band, *appearance
    return Facts(height, width, opened.orientation, fingerprint, *extras, *spread)


def brightest_deep_value(file: str) -> int:
    """0 for an image of 8 bits, which is not decoded, and for one that cannot be read."""
    with suppress(OSError), open(file, "rb") as source:
        start = source.read(25)
        if start[:2] == b"\xff\xd8" or (start[1:4] == b"PNG" and start[24:] != b"\x10"):
            return 0
    with suppress(UserError), _opened(file) as (opened, _):
        deep = _deep_values(opened.content, file)
        return 0 if deep is None else int(_colours(deep).max())
    return 0


def resize(image: Tensor, size: tuple[int, int], mode: str, antialias: bool) -> Tensor:
    """uint8 [H, W, C] in and out, which is the layout that PyTorch has vector kernels for."""
    if image.shape[:2] == size:
        return image
    resized: Tensor = F.interpolate(
        image[None].permute(0, 3, 1, 2), size, mode=mode, antialias=antialias
    )
    return resized[0].permute(1, 2, 0)


@contextmanager
def _opened(file: ImageFile, one_page: bool = False) -> Iterator[tuple[_Opened, IO[bytes]]]:
    start = b""
    try:
        # Given a path, Pillow maps a plain grey TIFF into memory, and scrambles one that is turned.
        with open(file, "rb") if isinstance(file, str) else io.BytesIO(file.content) as source:
            start = source.read(132)
            opened = _open(source, start, file)
            if one_page and opened.pages > 1:
                raise UserError(f"{file} has {opened.pages} pages. Save each as a file of its own.")
            yield opened, source
    except (UserError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise _too_large(file) from None
    except Exception as error:  # Decoders meet a damaged file with errors of every kind.
        reason = getattr(error, "strerror", None) or first_line(error)
        if isinstance(error, Image.UnidentifiedImageError):
            if known := unread_image(str(file), start):
                raise UserError(f"{file} is {known}") from None
            reason = "it is in no known format"
        message = f"Cannot read the image {file}: {reason}. Replace or remove it."
        raise file_error(error, message) from None


def _open(source: IO[bytes], start: bytes, name: object) -> _Opened:
    tiff = describe_tiff(source, start)
    if tiff and tiff.bands > _MOST_BANDS:
        raise UserError(f"{name} has {tiff.bands} bands. Save the one or three bands to train on.")
    image = None if tiff and tiff.needs_codec else Image.open(source, formats=_available_formats())
    size: Any = image or tiff
    if size.height * size.width > MAX_PIXELS:
        raise _too_large(name)
    if image and not (image.format == "PNG" and start[24:26] in _DEEP_COLOUR_PNG):
        return _from_pillow(image)._replace(pages=tiff.pages if tiff else 1)
    import imagecodecs  # Pillow would keep the high 8 bits of each colour.

    source.seek(0)
    if not tiff:
        return _Opened(imagecodecs.png_decode(source.read()), _from_pillow(size).orientation)
    values = imagecodecs.tiff_decode(source.read(), index=0)
    values = np.moveaxis(values, 0, 2) if tiff.bands_first else values
    return _Opened(values, _known(tiff.orientation), pages=tiff.pages)


def _from_pillow(image: Image.Image) -> _Opened:
    """It reads one tag, and writes none back: other tags often have the wrong type."""
    orientation = None
    if image.format == "PNG":
        image.load()  # Its tags may follow the pixels, whose errors must not be passed over.
    with suppress(Exception):
        orientation = image.getexif().get(ExifTags.Base.Orientation)
    return _Opened(image, _known(orientation), is_turned=image.format == "TIFF")


def _known(orientation: Any) -> int:
    return int(orientation) if isinstance(orientation, int | float) and orientation in _TURNS else 1


def _too_large(name: object) -> UserError:
    return UserError(f"{name} has over {MAX_PIXELS:,} pixels. Cut it into tiles, or scale it down.")


@cache
def _available_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]
