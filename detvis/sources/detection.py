"""A detector's training and validation images, with one list of classes for both."""

from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from detvis.errors import UserError
from detvis.settings import DetectionData
from detvis.sources.boxes.assembly import assemble, locate_images, with_unlabelled
from detvis.sources.boxes.formats import find_labels
from detvis.sources.boxes.leftovers import Located, Strays, account_for_the_rest
from detvis.sources.class_resolution import resolve_classes
from detvis.sources.classes import ClassedSplits, classes_in_use
from detvis.sources.finder import Finder
from detvis.sources.problems import Problems
from detvis.sources.records import BoxedImages, relabel
from detvis.sources.splits import TRAIN, VALIDATION
from detvis.sources.survey import Readers, Survey, take_survey
from detvis.sources.unused_keys import COLUMN_KEYS, reject_unused_keys


class DetectionSplits(ClassedSplits[BoxedImages]):
    def summary(self) -> str:
        train = self.train
        crowd, empty = train.crowd.sum(), (train.empty() & ~train.crowd).sum()
        left_out = f" ({crowd} crowd and {empty} empty ones left out)" if crowd or empty else ""
        return (
            f"{len(train)} training images with {len(train.boxes)} boxes{left_out}, "
            f"{len(self.validation)} validation images, {len(self.classes)} classes"
        )


def load_detection(data: DetectionData) -> DetectionSplits:
    survey = survey_detection(data)
    return DetectionSplits(*survey.checked(), survey.notes())


def survey_detection(data: DetectionData) -> Survey[BoxedImages]:
    survey = take_survey(data, "detection", resolve_classes(read_boxed))
    classes = classes_in_use(*survey.used.values())
    survey.used = {role: relabel(split, classes) for role, split in survey.used.items()}
    if (train := survey.used.get(TRAIN)) is not None:
        if (train.empty() | train.crowd).all():
            survey.problems.error(
                "no boxes", train.path(0), "The training images have no boxes to train on."
            )
        for label in np.setdiff1d(np.arange(len(classes)), train.labels):
            message = f"{classes[label].name} has no box in training, so it will score 0."
            survey.problems.warning("class in validation only", "", message)
    settle_boxes(survey, data)
    return survey


def settle_boxes(survey: Survey[BoxedImages], data: DetectionData) -> None:
    """What only all of the splits in use can tell."""
    if data.reader_version == 1:
        return
    validation = survey.used.get(VALIDATION)
    if validation is not None and (validation.crowd | validation.empty()).all():
        message = (
            f"No validation image, such as {validation.path(0)}, has a box, so no model can be "
            "scored. Label them, or set data.validation_source to images with boxes."
        )
        survey.problems.error("no boxes", validation.path(0), message)
    # A size shows how a photo on its side was labelled. One that is upside down follows those.
    shown = {int(how) for split in survey.used.values() for how in np.unique(split.upright)}
    if {0, -1} <= shown:
        if 1 in shown:
            message = (
                "Some photos were labelled upright and some as they are stored, and for others "
                "nothing shows which. Set data.exif to upright or stored for those."
            )
            survey.problems.error("orientation", "", message)
        for role, split in survey.used.items():
            survey.used[role] = replace(split, upright=split.upright.clip(0))


def read_boxed(source: Path, data: DetectionData, problems: Problems) -> Readers[BoxedImages]:
    finder = Finder(source)
    format_, splits = find_labels(finder, data)
    if format_ != "csv":
        reject_unused_keys(data, [*COLUMN_KEYS, "box_columns"], f"{format_} labels")

    @cache
    def located(split: str) -> Located:
        return locate_images(splits[split](), split, finder)

    sound = {}
    for split in splits:
        with suppress(UserError):  # It is raised again if the split is used.
            sound[split] = located(split)
    strays = (
        account_for_the_rest(finder, format_, sound, data, problems) if sound else Strays({}, set())
    )

    def read(split: str, problems: Problems) -> BoxedImages:
        own = with_unlabelled(located(split), split, strays, format_, finder, data, problems)
        return assemble(own, split, format_, data, problems)

    return {split: partial(read, split) for split in splits}
