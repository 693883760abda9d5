"""A 256-bit perceptual hash: the signs of the 16x16 lowest DCT coefficients of a gray thumbnail.

Hashes of unrelated photos differ in about 128 bits, those of a resized or re-encoded copy in under
16, and those of nearby video frames in under 64. The bits are ordered by rising frequency.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

# [N, 4]. A row of zeros stands for an image with no hash.
Hashes = NDArray[np.uint64]

HASH_BYTES = 32
NO_HASH = bytes(HASH_BYTES)
# A JPEG decoded below this size has block artifacts that change the hash.
MIN_DECODED_SIZE = (64, 64)

_THUMBNAIL_SIDE, _FREQUENCY_COUNT = 32, 16
# With a lower mean deviation in gray levels, rounding would decide the bits.
_MIN_CONTRAST = 1.0
_ANGLES = np.outer(range(_FREQUENCY_COUNT), np.arange(_THUMBNAIL_SIDE) + 0.5) / _THUMBNAIL_SIDE
# Integers give the same bits on every machine, and so the same hold-out.
_DCT = np.round(1024 * np.cos(np.pi * _ANGLES)).astype(np.int64)
_VERTICAL, _HORIZONTAL = np.divmod(np.arange(_FREQUENCY_COUNT**2), _FREQUENCY_COUNT)
_BIT_ORDER = np.argsort(np.maximum(_VERTICAL, _HORIZONTAL), kind="stable")
_MIRROR_MASK = np.packbits(_HORIZONTAL[_BIT_ORDER] % 2).view("<u8")


def compute_hash(
    image: Image.Image, transpose: Image.Transpose | None = None
) -> tuple[bytes, complex]:
    """Return the hash, and the mean chroma as Cb + Cr * 1j. `transpose` makes the image upright.

    A nearly uniform image gets `NO_HASH`.
    """
    image = image if image.mode in ("L", "RGB") else image.convert("RGB")
    thumbnail = image.resize((_THUMBNAIL_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=4)
    thumbnail = thumbnail if transpose is None else thumbnail.transpose(transpose)
    planes = np.asarray(thumbnail.convert("YCbCr"), np.int64)
    luma, blue, red = planes.sum((0, 1)) // _THUMBNAIL_SIDE**2
    pixels, chroma = planes[..., 0] - luma, complex(blue - 128, red - 128)
    if np.abs(pixels).mean() < _MIN_CONTRAST:
        return NO_HASH, chroma
    signs = (_DCT @ pixels @ _DCT.T).ravel()[_BIT_ORDER] > 0
    signs[0] = True  # The mean has been removed, so its bit marks the hash as present.
    return np.packbits(signs).tobytes(), chroma


def unpack_hashes(packed: NDArray[np.void] | bytes) -> Hashes:
    return np.frombuffer(bytes(packed), "<u8").reshape(-1, HASH_BYTES // 8)


def mirror_hashes(hashes: Hashes) -> Hashes:
    """Return the hashes of the horizontally flipped images."""
    return np.asarray(np.where(hashes[:, :1] != 0, hashes ^ _MIRROR_MASK, hashes))


def count_bits(words: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Population count of each word. NumPy has `bitwise_count` only from version 2."""
    pairs, nibbles, octets, ones = (np.uint64((2**64 - 1) // n) for n in (3, 5, 17, 255))
    words = words - (words >> np.uint64(1) & pairs)
    words = (words & nibbles) + (words >> np.uint64(2) & nibbles)
    words = (words + (words >> np.uint64(4))) & octets
    return np.asarray(words * ones >> np.uint64(56), np.int64)


def compute_distances(first: Hashes, second: Hashes) -> NDArray[np.int64]:
    """Hamming distances, with broadcasting. A missing hash is at the maximum distance."""
    is_present = (first[..., 0] != 0) & (second[..., 0] != 0)
    return np.where(is_present, count_bits(first ^ second).sum(-1), 8 * HASH_BYTES)
