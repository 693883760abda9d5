"""A classifier's training and validation images, with one list of classes for both."""

import os
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from detvis.errors import UserError, first_few
from detvis.images import IMAGE_SUFFIXES
from detvis.settings import ClassifierData
from detvis.sources.accounting import count_other_files, is_image, refuse_unread_formats
from detvis.sources.class_folders import WANTED, classes_by_folder
from detvis.sources.class_lists import ClassList, Listed, listed_images, read_class_list
from detvis.sources.class_names import normalize_class_name
from detvis.sources.class_resolution import reject_multi_label_cells, resolve_classes
from detvis.sources.classes import ClassedSplits
from detvis.sources.csv_tables import CSV_SUFFIXES
from detvis.sources.finder import Finder
from detvis.sources.inspection import inspected
from detvis.sources.listing import paths_in, with_suffix
from detvis.sources.problems import Problems
from detvis.sources.records import LabelledImages, categories, pack_paths, relabel
from detvis.sources.splits import TRAIN, VALIDATION, is_kind_folder, is_part_folder, split_named_in
from detvis.sources.survey import Readers, Survey, take_survey
from detvis.sources.tables.pack import locate_image_files, read_table
from detvis.sources.tables.parquet import find_parts
from detvis.sources.unused_keys import COLUMN_KEYS, reject_unused_keys

# More than this many, and they are one for each image.
_MOST_LISTS = 10


def load_classification(data: ClassifierData) -> ClassedSplits[LabelledImages]:
    survey = survey_classification(data)
    return ClassedSplits(*survey.checked(), survey.notes())


def survey_classification(data: ClassifierData) -> Survey[LabelledImages]:
    survey = take_survey(data, "classification", resolve_classes(read_labelled))
    if TRAIN in survey.used and len(labels := np.unique(survey.used[TRAIN].labels)) == 1:
        name = survey.used[TRAIN].classes[labels[0]].name
        message = f"There is one class, {name}, and a classifier needs two. {WANTED}"
        survey.problems.error("one class", "", message)
        return survey
    if VALIDATION not in survey.used:
        return survey
    train, validation = survey.used[TRAIN], survey.used[VALIDATION]
    classes = tuple(train.classes[label] for label in np.unique(train.labels))
    names = [category.name for category in classes]
    unknown = {validation.classes[label].name for label in np.unique(validation.labels)} - {*names}
    if unknown:
        message = (
            f"The validation images have classes that training lacks: {first_few(sorted(unknown))}."
            f" Training has {first_few(names)}."
        )
        survey.problems.error("class in validation only", "", message)
    else:
        survey.used = {role: relabel(split, classes) for role, split in survey.used.items()}
    return survey


def read_labelled(
    source: Path, data: ClassifierData, problems: Problems
) -> Readers[LabelledImages]:
    finder = Finder(source)
    if parts := find_parts(finder):
        reject_unused_keys(data, ["class_depth"], "a table")
        splits = read_table(source, parts, data, problems)
        rest = set(paths_in(finder.listing) if source.is_dir() else ()) - {
            part.path for part in parts
        }
        # As a kind of its own, an image that a row names is not counted.
        image_files = set(filter(is_image, rest))
        problems.left_over("image in no row", sorted(image_files), "is no part of the table.")
        problems.left_over("other file", sorted(rest - image_files), "is no part of the table.")
    elif source.is_dir() or source.name.lower().endswith(CSV_SUFFIXES):
        listed = _listed(finder, data, problems)
        splits = {name: _records(own, data.reader_version) for name, own in listed.items()}
    else:
        refuse_unread_formats([str(source)])
        raise UserError(f"Cannot read classes from {source}. {WANTED}")

    def read(split: str, problems: Problems) -> LabelledImages:
        subject = f"{source.absolute()} {split}"
        images = locate_image_files(splits[split], split, finder, problems)
        images = inspected(images, subject, data.downloaded_path, problems)
        assert images.facts is not None
        # The order does not depend on how the source is laid out.
        keys = [images.facts["fingerprint"], np.array(images.names()), images.labels]
        return images.select(np.lexsort(keys))

    return {split: partial(read, split) for split in splits}


def _listed(finder: Finder, data: ClassifierData, problems: Problems) -> dict[str, Listed]:
    images, is_folder = with_suffix(finder.listing, IMAGE_SUFFIXES), finder.source.is_dir()
    has_others = is_folder and len(images) < sum(map(len, finder.listing.values()))
    others = sorted(set(paths_in(finder.listing)).difference(images)) if has_others else []
    if not images and is_folder:
        refuse_unread_formats(others)
        raise UserError(f"{finder.source} holds no images. {WANTED}")
    tables = _class_lists(finder, images, others, data)
    others = sorted({*others} - {listing.path for listing in tables})
    count_other_files(
        others, images, problems, by_directory=data.reader_version >= 3 and not tables
    )
    if not tables:
        reject_unused_keys(data, COLUMN_KEYS, "class directories")
        found = classes_by_folder(str(finder.root), images, data, problems)
        return {
            split: Listed(
                list(chain(*classes.values())), [k for k, own in classes.items() for _ in own]
            )
            for split, classes in found.items()
        }
    splits: dict[str, Listed] = {}
    for table in tables:
        for split, own in listed_images(table, finder, data, problems).items():
            if split in splits:
                raise UserError(
                    f"Several files could be meant: {first_few(csv.path for csv in tables)}. "
                    "Set data.source, and data.validation_source, to the files themselves."
                )
            splits[split] = own
    reject_multi_label_cells(chain(*(own.labels for own in splits.values())), data, tables[0].path)
    listed = {path for own in splits.values() for path in own.paths}
    folders = set(map(os.path.dirname, listed))
    rest = [file for file in images if file not in listed]
    rest = rest if is_folder else [file for file in rest if os.path.dirname(file) in folders]
    problems.left_over("image with no labels", rest, f"is not listed in {tables[0].path}.")
    return splits


def _class_lists(
    finder: Finder, images: list[str], others: list[str], data: ClassifierData
) -> list[ClassList]:
    """The CSV files that give the classes. None, where the folders do."""
    if finder.source.is_file():
        nearby = images + [file for file in paths_in(finder.neighbours) if is_image(file)]
        if table := read_class_list(str(finder.source), nearby, data):
            return [table]
        raise UserError(
            f"{finder.source} has no column that names the images in or near its folder."
        )
    if data.class_depth or data.reader_version == 1:
        return []
    paths = [file for file in others if file.lower().endswith(CSV_SUFFIXES)]
    paths = [file for file in paths if "submission" not in os.path.basename(file).lower()]
    folders = {file.rsplit("/", 2)[1] for file in images if paths} - {finder.root.name}
    names = {name for name in folders if not (is_kind_folder(name) or split_named_in(name))}
    may_be_classes = len(names) > 1 and not all(map(is_part_folder, names))
    tables: list[ClassList] = []
    for path in paths if len(paths) <= _MOST_LISTS else []:
        try:
            tables += filter(None, [read_class_list(path, images, data)])
        except UserError:
            if data.label_column or not may_be_classes:
                raise
    if data.label_column or not may_be_classes:
        return tables
    for table in tables:
        if table.rivals_the_folders(images):
            raise UserError(
                f"The classes may be the folders {first_few(sorted(names))}, or those in "
                f"{table.path}. For the folders, set data.class_depth to 1. For the file, set "
                f"data.label_column to one of: {first_few(table.columns, 12)}."
            )
    return []


def _records(listed: Listed, reader_version: int) -> LabelledImages:
    # A folder's name may be bytes that are no UTF-8, and a class's name is written in many places.
    names = {
        label: os.fsencode(label).decode(errors="backslashreplace") for label in set(listed.labels)
    }
    if reader_version >= 3:
        names = {label: normalize_class_name(name) for label, name in names.items()}
    classes = categories(names.values())
    place = {category.name: index for index, category in enumerate(classes)}
    return LabelledImages(
        paths=pack_paths(listed.paths),
        labels=np.array([place[names[label]] for label in listed.labels], np.int64),
        classes=classes,
        groups=None if listed.groups is None else pack_paths(listed.groups),
    )
