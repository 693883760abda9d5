"""CSV with a box a row, DeepLesion's `DL_info.csv` among them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from detvis.errors import UserError
from detvis.settings import DetectionData, as_list
from detvis.sources.boxes.labels import ONE_CLASS, Collector, Labels, OtherFormat, number
from detvis.sources.class_names import normalize_label_text
from detvis.sources.csv_tables import body_rows, column_key, column_named, may_hold_splits, top_rows
from detvis.sources.listing import read_text
from detvis.sources.splits import TEST, TRAIN, VALIDATION, WHOLE, split_name, split_named_in

# A column's names, with letter case, spaces and punctuation left out. The first that is there wins.
_COLUMNS = {
    "file": "filepath imagepath imgpath path filename imagename imgname file image img imageid",
    "class": "classname labelname categoryname class label category name classid categoryid",
    "split": "split set subset trainvaltest",
    "crowd": "iscrowd crowd isgroupof",
    "x1": "xmin x1 left minx xtl bboxx bboxleft x",
    "y1": "ymin y1 top miny ytl bboxy bboxtop y",
    "x2": "xmax x2 right maxx xbr",
    "y2": "ymax y2 bottom maxy ybr",
    "cx": "xcenter xcentre centerx centrex cx xc",
    "cy": "ycenter ycentre centery centrey cy yc",
    "box width": "bboxwidth boxwidth bboxw w width",
    "box height": "bboxheight boxheight bboxh h height",
    "box": "boundingboxes boundingbox bbox box",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "window": "dicomwindows",
}
_LATER_NAMES = {"class": "labels classes species", "split": "partition"}
_BOX_FORMS = {
    "xyxy": ("x1", "y1", "x2", "y2"),
    "cxcywh": ("cx", "cy", "box width", "box height"),
    "xywh": ("x1", "y1", "box width", "box height"),
    "packed": ("box",),
}
_MOST_CLASSES = 5000
_DEEPLESION_SPLITS = {"1": TRAIN, "2": VALIDATION, "3": TEST}
# DeepLesion stores a Hounsfield unit plus this.
_DEEPLESION_OFFSET = 32768


class _Layout(NamedTuple):
    delimiter: str
    header: list[str]  # empty where there is none
    rows_above: int
    columns: dict[str, int]
    form: str


def read_rows(path: str, data: DetectionData) -> dict[str, Labels]:
    text = read_text(path)
    try:
        return _Reader(path, text, _layout(text, path, data), data).read()
    except csv.Error as error:
        raise UserError(f"{path} is not valid CSV: {error}.") from None


def _usual_names(data: DetectionData) -> dict[str, list[str]]:
    """The keys of the config take the place of ours."""
    usual = {key: names.split() for key, names in _COLUMNS.items()}
    for key, names in _LATER_NAMES.items() if data.reader_version > 1 else ():
        usual[key] += names.split()
    asked = {"file": data.image_column, "class": data.label_column, "split": data.split_column}
    asked["group"] = (
        data.group_by if data.group_by and re.fullmatch(r"[\w -]+", data.group_by) else None
    )
    if boxes := as_list(data.box_columns):
        if data.box_format not in _BOX_FORMS and len(boxes) > 1:
            raise UserError("With data.box_columns, set data.box_format to xyxy, xywh or cxcywh.")
        usual |= {key: [] for keys in _BOX_FORMS.values() for key in keys}
        asked |= zip(
            _BOX_FORMS[data.box_format if len(boxes) > 1 else "packed"], boxes, strict=True
        )
    return usual | {key: [column_key(name)] for key, name in asked.items() if name}


def _layout(text: str, path: str, data: DetectionData) -> _Layout:
    tops, usual = top_rows(text), _usual_names(data)
    for delimiter, rows in tops.items():
        for above, row in enumerate(rows, 1):
            names = list(map(column_key, row))
            found = {key: [name for name in own if name in names] for key, own in usual.items()}
            columns = {key: names.index(there[0]) for key, there in found.items() if there}
            forms = [form for form, keys in _BOX_FORMS.items() if columns.keys() >= set(keys)]
            if "file" in columns and forms:
                if twice := next(
                    (
                        matches[0]
                        for matches in found.values()
                        if matches and names.count(matches[0]) > 1
                    ),
                    None,
                ):
                    raise UserError(f"{path} has two columns named {twice}. Remove one.")
                for key in ("label_column", "split_column"):
                    if asked := getattr(data, key):
                        column_named(asked, row, key, path)
                box = {columns[key] for key in _BOX_FORMS[forms[0]]}
                kept = {
                    k: v for k, v in columns.items() if k not in ("width", "height") or v not in box
                }
                return _Layout(delimiter, row, above, kept, forms[0])
    for delimiter, rows in tops.items():  # Keras RetinaNet's form has no header.
        filled = [row for row in rows if any(row)]
        if filled and all(
            len(row) == 6 and re.fullmatch(r"[-\d.,]*", "".join(row[1:5])) for row in filled
        ):
            keys = ("file", *_BOX_FORMS["xyxy"], "class")
            return _Layout(delimiter, [], 0, {key: place for place, key in enumerate(keys)}, "xyxy")
    raise OtherFormat(
        f"{path} has no header that names an image and a box, such as: filename, class, "
        "xmin, ymin, xmax, ymax. For other names, set data.image_column and data.box_columns."
    )


class _Reader:
    def __init__(self, path: str, text: str, layout: _Layout, data: DetectionData) -> None:
        self.path, self.text, self.layout = path, text, layout
        self.deeplesion = {"window", "box", "split"} <= layout.columns.keys()
        self.is_guessed = layout.form == "packed" and not self.deeplesion
        self.form = self._packed_form(data.box_format) if layout.form == "packed" else layout.form
        self.groups: dict[str, str] = {}
        self.reader_version = data.reader_version

    def read(self) -> dict[str, Labels]:
        splits: dict[str, Collector] = {}
        windows: Counter[str] = Counter()
        for line, row in self._rows():
            file, split, name = row["file"], row.get("split", ""), row.get("class", ONE_CLASS)
            if not file:
                raise UserError(
                    f"{self.path}, row {line} names no image. Fill it in, or remove the row."
                )
            if self.deeplesion:
                file, name = "/".join(file.rsplit("_", 1)), "lesion"
                split = _DEEPLESION_SPLITS.get(split, split)
                windows[row["window"]] += 1
            if "split" in row and not split:
                raise UserError(f"{self.path}, row {line} has no split. Fill it in.")
            if (split := split_name(split) if split else WHOLE) not in splits:
                splits[split] = Collector(self.path, self.form)
            self.groups[file] = row.get("group", "")
            self._collect(splits[split], file, name, row, line)
        if not splits:
            raise UserError(f"{self.path} has no rows.")
        self._refuse_misspelt(splits)
        rows = [box for collector in splits.values() for box in collector.rows]
        fractions = bool(rows) and all(max(x + w, y + h) <= 1.01 for _, x, y, w, h, _ in rows)
        window = None
        if windows:
            low, high = (
                round(value) + _DEEPLESION_OFFSET for value in _numbers(windows.most_common()[0][0])
            )
            window = (low, high)
        shared: dict[str, Any] = {
            "label_files": [self.path],
            "in_fractions": fractions,
            "window": window,
        }
        shared |= {"is_guessed": self.is_guessed, "unused_columns": self._unused_columns()}
        has_groups = "group" in self.layout.columns
        return {
            split: collector.labels(
                groups=[self.groups[file] for file in collector.places if has_groups], **shared
            )
            for split, collector in splits.items()
        }

    def _unused_columns(self) -> dict[str, str | None]:
        """Each with the role that it may have, where no other column has that."""
        layout, count = self.layout, 0
        values = {
            n: set[str]()
            for n, name in enumerate(layout.header)
            if n not in layout.columns.values()
        }
        for _, row in self._cells() if values and not self.deeplesion else ():
            count += 1
            for place, seen in values.items():
                if row[place] and len(seen) <= _MOST_CLASSES:
                    seen.add(row[place])
        roles: dict[str, str | None] = {}
        for place, seen in values.items():
            name, role = layout.header[place], None
            is_measure = any(re.fullmatch(r"-?\d+[.,]\d*[1-9]\d*", value) for value in seen)
            if re.match("angle|rotation|theta", column_key(name)) and seen - {"0", "0.0"}:
                role = "angle"
            elif "split" not in layout.columns and may_hold_splits(name, seen):
                role = "split"
            elif "class" not in layout.columns and 1 < len(seen) < min(count, _MOST_CLASSES):
                role = None if is_measure else "label"
            if name or role:
                roles[name or str(place + 1)] = role
        return roles

    def _refuse_misspelt(self, splits: dict[str, Collector]) -> None:
        """It would take some boxes from an image, and leave the image to be trained on."""
        for name, collector in splits.items():
            for other in splits.keys() - {name} if not split_named_in(name) else ():
                if both := collector.places.keys() & splits[other].places.keys():
                    raise UserError(
                        f"{self.path} has {min(both)} in the splits {name} and {other}."
                    )

    def _collect(
        self, found: Collector, file: str, name: str, row: dict[str, str], line: int
    ) -> None:
        cells = [row[key] for key in _BOX_FORMS[self.layout.form]]
        try:
            item = found.image(
                file, *(self._number(row.get(key) or "0") for key in ("height", "width"))
            )
            if any(
                cell.strip("[]") for cell in cells
            ):  # A row with no box is an image with no objects.
                if not name:
                    raise ValueError("the box has no class")
                values = _numbers(cells[0]) if len(cells) == 1 else list(map(self._number, cells))
                crowd = row.get("crowd", "").lower() in ("1", "1.0", "true", "yes")
                name = normalize_label_text(name, self.reader_version)
                found.box(item, name, _corners(values, self.form), crowd)
        except ValueError as error:
            found.faults.append(
                (found.image(file), self.path, f"{self.path}, row {line}: {error}.")
            )

    def _cells(self) -> Iterator[tuple[int, list[str]]]:
        delimiter, header, above, columns, _ = self.layout
        return body_rows(self.text, delimiter, header, above, len(header or columns), self.path)

    def _rows(self) -> Iterator[tuple[int, dict[str, str]]]:
        columns = self.layout.columns.items()
        return ((line, {key: row[n] for key, n in columns}) for line, row in self._cells())

    def _number(self, text: str) -> float:
        if "," in text and re.fullmatch(r"[1-9]\d?,\d{3}", text) and not self._has_decimal_commas:
            raise ValueError(f"the comma in {text} could mark thousands or a fraction")
        return number(text)

    @cached_property
    def _has_decimal_commas(self) -> bool:
        cells: Iterable[str] = (
            row[key] for _, row in self._rows() for key in _BOX_FORMS[self.layout.form]
        )
        return any(re.fullmatch(r"-?(\d+,(\d\d?|\d{4,})|(0|\d{3}),\d+)", cell) for cell in cells)

    def _packed_form(self, asked: str) -> str:
        """Four numbers in one cell, under a name that does not say what they are."""
        if self.deeplesion or asked in _BOX_FORMS:
            return asked if asked in _BOX_FORMS else "xyxy"
        boxes = []
        for _, row in self._rows():
            with suppress(ValueError):
                boxes.append(_corners(_numbers(row["box"]), "xyxy"))
        ordered = sum(x1 <= x2 and y1 <= y2 for x1, y1, x2, y2 in boxes)
        return "xywh" if ordered < 0.9 * len(boxes) else "xyxy"


def _numbers(cell: str) -> list[float]:
    return list(map(number, re.split(r"\s*[,;]\s*|\s+", cell.strip("[]() "))))


def _corners(values: list[float], form: str) -> list[float]:
    if len(values) != 4:
        raise ValueError("a box is four numbers")
    x, y, third, fourth = values
    if form == "cxcywh":
        return [x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2]
    return values if form == "xyxy" else [x, y, x + third, y + fourth]
