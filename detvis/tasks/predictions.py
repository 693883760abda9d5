"""The files that `detvis predict` writes.

The images are cut into parts, which any process can predict, in any order. A part's batches do not
depend on who runs it, so neither do the results.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray
from PIL import Image

from detvis.errors import UserError
from detvis.images import brightest_deep_value
from detvis.tasks.inputs import Input, output_names
from detvis.tasks.predict_result import ModelIdentity, PredictResult
from detvis.tasks.predictor import Predictor, with_progress
from detvis.tasks.streaming import WAITING_IMAGES, in_threads

# Higher levels of PNG take several times as long, for files a tenth smaller.
_ENCODINGS: dict[str, dict[str, Any]] = {
    "png": {"format": "PNG", "compress_level": 1},
    "jpg": {"format": "JPEG", "quality": 90},
    "tif": {"format": "TIFF"},
}
# Few images make small parts, so that many slots have work.
_LEAST_PARTS = 32
_PROVENANCE_FILE = "provenance.json"
_BIT_DEPTH_REMARK = (
    "have over 8 bits, and the model was trained on 8. Each was scaled from the least bit depth "
    "that holds its own values. For a fixed range, give --intensity-window"
)

# From a file's name among the results, to a path to write it at.
Writing = Callable[[str], AbstractContextManager[Path]]


class Entry(NamedTuple):
    """What one image adds to the results."""

    text: str = ""
    picture: Image.Image | NDArray[Any] | None = None
    remarks: Sequence[str] = ()
    picture_bytes: int = 0  # once it is written


class Table(NamedTuple):
    """The file that has the texts of all entries."""

    name: str
    start: str = ""
    between: str = ""
    end: str = ""


class Output(NamedTuple):
    files: list[Input]
    entry: Callable[[Input, Any], Entry]
    table: Table | None = None
    picture_names: Mapping[Input, str] = {}
    notes: Sequence[str] = ()

    def names(self) -> list[str]:
        """Of all that it may write."""
        table_names = [self.table.name] if self.table else []
        return [_PROVENANCE_FILE, *table_names, *self.picture_names.values()]


@dataclass
class Part:
    predicted_count: int = 0
    texts: list[str] = field(default_factory=list)
    # The error of each image that could not be read, by its path.
    failed: dict[str, str] = field(default_factory=dict)
    # The images' names, by remark.
    remarks: dict[str, list[str]] = field(default_factory=dict)
    picture_folder: str | None = None
    picture_bytes: int = 0

    def save(self, folder: Path, number: int) -> None:
        (folder / str(number)).write_text(json.dumps(vars(self)))

    @staticmethod
    def read(folder: Path, number: int) -> "Part":
        return Part(**json.loads((folder / str(number)).read_text()))


@dataclass
class Predictions:
    predictor: Predictor[Any]
    output: Output

    @property
    def part_size(self) -> int:
        return min(WAITING_IMAGES, 1 + len(self.output.files) // _LEAST_PARTS)

    @property
    def numbers(self) -> range:
        """Of all parts."""
        return range(-(-len(self.output.files) // self.part_size))

    def parts(
        self, numbers: Sequence[int], writing: Writing, quiet: bool = False
    ) -> Iterator[Part]:
        """Predicts them, in rising order, and writes their pictures."""
        output, size = self.output, self.part_size
        files = [file for n in numbers for file in output.files[n * size : (n + 1) * size]]

        def written(pair: tuple[Input, Any]) -> tuple[Input, Entry | UserError]:
            file, result = pair
            if isinstance(result, UserError):
                return file, result
            entry = output.entry(file, result)
            if not self.predictor.window and brightest_deep_value(file.path):
                entry = entry._replace(remarks=[*entry.remarks, _BIT_DEPTH_REMARK])
            if entry.picture is not None:
                with writing(name := output.picture_names[file]) as path:
                    _save_picture(entry.picture, path, name.rpartition(".")[2])
                    entry = entry._replace(picture_bytes=path.stat().st_size)
            return file, entry

        results: Iterable[Any] = self.predictor.stream((file.path for file in files), size)
        results = results if quiet else with_progress(results, len(files))
        entries = in_threads(written, zip(files, results, strict=True))
        for _ in numbers:
            part = Part()
            for file, entry in islice(entries, size):
                if isinstance(entry, UserError):
                    part.failed[file.path] = str(entry)
                    continue
                part.predicted_count += 1
                part.texts += [entry.text] if entry.text else []
                for remark in entry.remarks:
                    part.remarks.setdefault(remark, []).append(file.name)
                if entry.picture is not None:
                    part.picture_folder = output.picture_names[file].partition("/")[0]
                    part.picture_bytes += entry.picture_bytes
            yield part

    def finish(
        self, parts: Iterable[Part], writing: Writing, model: ModelIdentity
    ) -> PredictResult:
        """Write the table from all parts, in order, or nothing if no image was predicted.

        The paths in the result are relative.
        """
        table, result = self.output.table, PredictResult(model, notes=list(self.output.notes))
        remaining_parts = iter(parts)
        for first_part in remaining_parts:
            if first_part.predicted_count:
                break
            result.failed |= first_part.failed
        else:
            return result
        remarks, folders = defaultdict[str, list[str]](list), set()

        def texts() -> Iterator[str]:
            for part in chain([first_part], remaining_parts):
                result.failed |= part.failed
                folders.add(part.picture_folder)
                for remark, names in part.remarks.items():
                    remarks[remark] += names
                yield from part.texts

        if table:
            with (
                writing(table.name) as path,
                path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            ):
                file.write(table.start)
                file.writelines(table.between * bool(n) + text for n, text in enumerate(texts()))
                file.write(table.end)
        else:
            list(texts())
        with writing(_PROVENANCE_FILE) as path:
            path.write_text(json.dumps(model._asdict(), indent=2) + "\n")
        result.notes += notes_from(remarks)
        result.images = len(self.output.files) - len(result.failed)
        result.written = [Path(name) for name in (table and table.name, *folders) if name]
        return result


def _save_picture(picture: Image.Image | NDArray[Any], path: Path, extension: str) -> None:
    if isinstance(picture, Image.Image):
        picture.save(path, **_ENCODINGS[extension])
        return
    import imagecodecs  # Pillow has no colour of over 8 bits.

    if extension == "png":
        path.write_bytes(imagecodecs.png_encode(picture, level=1))
    else:
        photometric = "rgb" if picture.shape[2] > 2 else "minisblack"
        path.write_bytes(imagecodecs.tiff_encode(picture, photometric=photometric))


def picture_names(files: Sequence[Input], folder: str, suffix: str) -> dict[Input, str]:
    names = (f"{folder}/{name}" for name in output_names(files, suffix))
    return dict(zip(files, names, strict=True))


def notes_from(remarks: Mapping[str, Sequence[str]]) -> list[str]:
    """From the names of the images that each remark is about."""
    return [f"{len(names)} images, such as {min(names)}, {text}" for text, names in remarks.items()]


def as_text_cell(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula. Some split cells at ; and tabs too."""
    if re.fullmatch(r"-[0-9]+", text):
        return text
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@])", r"\1'", text)
