"""What a TIFF file says of itself. Pillow hides some of that, and cannot open all such files."""

from typing import IO, NamedTuple

from PIL.TiffImagePlugin import PREFIXES, ImageFileDirectory_v2

_KIND, _WIDTH, _HEIGHT, _BITS, _COLOURS, _ORIENTATION, _BANDS, _PLANES = (
    *(254, 256, 257, 258),
    *(262, 274, 277, 284),
)
_GREY, _RGB = 1, 2
_THUMBNAIL_OR_MASK = 0b101
_MOST_DIRECTORIES = 1000


class Tiff(NamedTuple):
    height: int
    width: int
    bands: int
    orientation: object
    pages: int
    # Whether it has several plain bands that Pillow would cut to 8 bits, or not open.
    needs_codec: bool
    bands_first: bool


def describe_tiff(file: IO[bytes], start: bytes) -> Tiff | None:
    """None for a file of another format."""
    if not start.startswith(tuple(PREFIXES)):
        return None
    header = start[: 16 if start[2] == 43 else 8]  # 43 marks a BigTIFF.
    found: dict[int, ImageFileDirectory_v2] = {}
    place = ImageFileDirectory_v2(header).next
    while place and place not in found and len(found) < _MOST_DIRECTORIES:
        found[place] = tags = ImageFileDirectory_v2(header)
        file.seek(place)
        tags.load(file)
        place = tags.next
    first, *rest = found.values()
    bands, colours, bits = first.get(_BANDS, 1), first.get(_COLOURS), first.get(_BITS, (1,))[0]
    pages = 1 + sum(_WIDTH in page and not page.get(_KIND, 0) & _THUMBNAIL_OR_MASK for page in rest)
    is_beyond_pillow = bits > 8 or (colours == _GREY and bands > 2)
    return Tiff(
        *(first[_HEIGHT], first[_WIDTH], bands, first.get(_ORIENTATION), pages),
        needs_codec=bands > 1 and colours in (_GREY, _RGB) and is_beyond_pillow,
        bands_first=first.get(_PLANES) == 2,
    )
