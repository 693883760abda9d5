"""Pascal VOC: an XML file for each image."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

import numpy as np

from detvis.errors import UserError, first_few
from detvis.images import IMAGE_SUFFIXES
from detvis.settings import DetectionData
from detvis.sources.boxes.conventions import hull_of_turned
from detvis.sources.boxes.labels import (
    NO_IMAGE,
    ONE_CLASS,
    Collector,
    Labels,
    OtherFormat,
    number,
    remembered,
)
from detvis.sources.boxes.sidecars import (
    PairKey,
    by_folder_name,
    by_pair_key,
    lines_of,
    pair_key,
    split_lists,
)
from detvis.sources.class_names import normalize_label_text
from detvis.sources.finder import Finder
from detvis.sources.listing import read_bytes, walk, with_suffix
from detvis.sources.splits import WHOLE
from detvis.system.text import plain

_FILES_TO_TRY = 20


def find_voc(finder: Finder, data: DetectionData) -> dict[str, Callable[[], Labels]]:
    files = with_suffix(finder.listing, (".xml",))
    if not any(map(_may_be_voc, files[:: max(1, len(files) // _FILES_TO_TRY)])):
        return {}
    listing = finder.listing
    if plain(finder.root.name) == "annotations":
        listing = listing | finder.neighbours
    images = by_pair_key(with_suffix(listing, IMAGE_SUFFIXES))

    def read(split: str, listed: Callable[[], list[str]]) -> Labels:
        own = listed()
        paired = [image for file in own for image in images.get(pair_key(file), [])]
        parse = partial(_read, str(finder.root), own, images, bool(lists), data.reader_version)
        return remembered(parse, f"{finder.root} voc {split}", own, data, paired)[WHOLE]

    splits: dict[str, Callable[[], list[str]]] = {
        split: own.copy
        for split, own in by_folder_name(files, str(finder.root), data.reader_version).items()
    }
    if lists := _image_sets(finder.root, listing) if list(splits) == [WHOLE] else {}:
        splits = {split: partial(_listed, path, files) for split, path in lists.items()}
    return {split: partial(read, split, listed) for split, listed in splits.items()}


def _image_sets(root: Path, listing: dict[str, list[str]]) -> dict[str, str]:
    if (root.parent / "ImageSets").is_dir() and plain(root.name) == "annotations":
        listing = walk(root.parent / "ImageSets")
    main = [folder for folder in listing if plain(folder).endswith("/imagesets/main")]
    if len(main) > 1:
        raise UserError(f"{root} holds several VOC sets: {first_few(main)}. Give one of them.")
    folders = main or [
        folder for folder in listing if plain(folder).endswith("/imagesets") or folder == str(root)
    ]
    found = {k: v for folder in folders for k, v in split_lists(folder, listing[folder]).items()}
    return {split: path for split, path in found.items() if lines_of(path)}


def _listed(path: str, files: list[str]) -> list[str]:
    """A name with no XML file gives the path that the file would have."""
    top = os.path.commonpath([os.path.dirname(file) for file in files])
    by_name = {plain(file[len(top) + 1 : -4]): file for file in files}

    def file_of(line: str) -> str:
        name = plain(line.replace("\\", "/"))
        forms = (name, os.path.splitext(name)[0], Path(name).stem)
        return next((by_name[form] for form in forms if form in by_name), f"{top}/{line}.xml")

    return list(dict.fromkeys(map(file_of, lines_of(path))))


def _read(
    origin: str,
    files: list[str],
    images: dict[PairKey, list[str]],
    is_a_list: bool,
    reader_version: int,
) -> dict[str, Labels]:
    found, taken = Collector(origin, "xyxy"), set(files)
    for file in files:
        try:
            _collect(found, file, _parse(file), images.get(pair_key(file), []), reader_version)
        except OtherFormat:
            taken.remove(file)
        except UserError as error:
            found.faults.append((NO_IMAGE, file, str(error)))
        except (ValueError, expat.ExpatError, LookupError) as error:
            found.faults.append((NO_IMAGE, file, f"{file} is not valid VOC XML: {error}."))
    if reader_version >= 3 and any(found.names):
        image_files = list(found.places)
        unnamed = {
            int(row[0]) for row, name in zip(found.rows, found.names, strict=True) if not name
        }
        for item in sorted(unnamed):
            message = f"The XML file of {image_files[item]} has an object with no name."
            found.faults.append((item, image_files[item], message))
    found.names = [name or ONE_CLASS for name in found.names]
    return {WHOLE: found.labels(label_files=sorted(taken), is_a_list=is_a_list)}


def _collect(
    found: Collector, file: str, root: Element, paired: list[str], reader_version: int
) -> None:
    # Version 1 reads neither the marks of difficult objects nor CVAT's rotations.
    boxes, in_full = [], reader_version > 1
    for element in root.findall(".//object" if in_full else "object"):
        if (box := element.find("bndbox")) is None:
            raise ValueError("an object has no bndbox")
        corners = [number(box.findtext(tag, tag)) for tag in ("xmin", "ymin", "xmax", "ymax")]
        is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
        name = normalize_label_text(element.findtext("name", ""), reader_version)
        boxes.append(
            (name, _turned(corners, element), is_difficult) if in_full else (name, corners, False)
        )
    size = [number(root.findtext(f"size/{tag}", "").strip() or "0") for tag in ("height", "width")]
    # Prefer the image with the XML file's own name: `filename` is wrong after a renaming.
    written = root.findtext("filename", "").strip() or Path(file).stem
    named = paired if len(paired) == 1 else [path for path in paired if Path(path).name == written]
    image = named[0] if len(named) == 1 else written
    if image in found.places:
        raise UserError(f"{file} labels {image}, as another XML file does. Remove one.")
    item = found.image(image, *size)
    for name, corners, is_difficult in boxes:
        found.box(item, name, corners, crowd=is_difficult)


def _turned(corners: list[float], object_: Element) -> list[float]:
    for attribute in object_.iter("attribute"):
        if attribute.findtext("name") == "rotation" and (
            degrees := number(attribute.findtext("value") or "0")
        ):
            x1, y1, x2, y2 = corners
            x, y, w, h = hull_of_turned(
                np.array([[x1, y1, x2 - x1, y2 - y1]]), np.array([degrees])
            )[0]
            return [x, y, x + w, y + h]
    return corners


def _parse(file: str) -> Element:
    """With tags in lower case."""

    def refuse(*_: object) -> None:
        raise UserError(f"{file} declares XML entities, which are never expanded. Remove them.")

    tree, parser = TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler = lambda tag, _: tree.start(tag.lower(), {})
    parser.EndElementHandler = lambda tag: tree.end(tag.lower())
    parser.CharacterDataHandler = tree.data
    parser.EntityDeclHandler = refuse
    parser.Parse(read_bytes(file).lstrip(), True)
    if (root := tree.close()).tag != "annotation":
        raise OtherFormat(f"{file} is not VOC XML.")
    return root


def _may_be_voc(file: str) -> bool:
    try:
        _parse(file)
    except (UserError, ValueError, expat.ExpatError, LookupError) as error:
        return not isinstance(error, OtherFormat)
    return True
