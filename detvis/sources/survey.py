"""A source's splits, read and checked: which one trains, which one validates, and what is wrong."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from detvis.errors import UserError, first_few
from detvis.images.windows import FULL_WINDOW, Window, fitted_window
from detvis.settings import Data, as_list
from detvis.sources.classes import merged, with_chosen_classes
from detvis.sources.hold_out import hold_out, hold_out_by_name, with_groups
from detvis.sources.leakage import exclude_leaked_images
from detvis.sources.locate import locate
from detvis.sources.problems import Problems
from detvis.sources.records import Classed, Images, class_counts, content_digest
from detvis.sources.splits import HOLDOUT, TEST, TRAIN, TRAINVAL, VALIDATION, WHOLE, split_name
from detvis.urls import public_url

# A split's images are decoded when it is asked for, so that one that is not used breaks nothing.
Readers = Mapping[str, Callable[[Problems], Classed]]
Read = Callable[[Path, Any, Problems], Readers[Classed]]


@dataclass
class Survey(Generic[Classed]):
    problems: Problems
    # Under TRAIN and VALIDATION. With errors in `problems`, either may be missing.
    used: dict[str, Classed] = field(default_factory=dict)
    # The splits of each source that are not used.
    offered: list[dict[str, Callable[[Problems], Classed]]] = field(default_factory=list)
    # Where the validation images come from, if not from a split that is named for it.
    validation_origin: str | None = None
    # The names in the source, before `data.classes`.
    class_names: set[str] = field(default_factory=set)

    @property
    def unused(self) -> dict[str, Callable[[Problems], Classed]]:
        return {
            name if len(self.offered) == 1 else f"{name} of source {number}": read
            for number, splits in enumerate(self.offered, 1)
            for name, read in splits.items()
        }

    def checked(self) -> tuple[Classed, Classed]:
        self.problems.raise_errors()
        return self.used[TRAIN], self.used[VALIDATION]

    def checked_validation(self) -> Classed:
        self.problems.raise_errors()
        return self.used[VALIDATION]

    def digest(self) -> str:
        return content_digest(*self.checked())

    def notes(self) -> list[str]:
        """For the plan."""
        notes = [f"validation uses {self.validation_origin}"] if self.validation_origin else []
        if self.unused:
            notes.append(f"splits that are not used: {first_few(self.unused)}")
        if TRAIN in self.used and (window := self.used[TRAIN].window):
            notes.append(window_note(window))
        verbs = {"skipped": "skipped", "unused": "not used", "warning": "found"}
        for group in self.problems.listed():
            if group.severity in verbs and group.kind != "other file":
                message = group.examples[0].message
                notes.append(f"{group.kind}: {group.count} {verbs[group.severity]}. {message}")
        return notes


def window_note(window: Window) -> str:
    note = f"16-bit values from {window[0]} to {window[-1]} span black to white"
    return note + (", with most levels for {1} to {2}".format(*window) if len(window) > 2 else "")


def take_survey(
    data: Data, task: str, read: Read[Classed], unpaired: bool = False
) -> Survey[Classed]:
    """With `unpaired`, the classes are domains, and each gets a window from the caller."""
    survey: Survey[Classed] = Survey(Problems.under(data))
    origin = first_few(map(public_url, as_list(data.source)))
    try:
        _divide(survey, data, task, read, origin, unpaired)
        _require_known_classes(survey, data)
        if data.reader_version < 3:
            _warn_of_overlap(survey.used[TRAIN], survey.used[VALIDATION], data, survey.problems)
    except UserError as error:
        survey.problems.error("source", origin, error)
    survey.problems.count_left_over(survey.used.values())
    if not unpaired:
        window = window_for(list(survey.used.values()), data.intensity_window)
        survey.used = {role: replace(split, window=window) for role, split in survey.used.items()}
    return survey


def survey_validation(data: Data, task: str, read: Read[Classed]) -> Survey[Classed]:
    """`data.validation_source` with no training split beside it."""
    survey: Survey[Classed] = Survey(Problems.under(data))
    survey.used[VALIDATION] = merged(_separate_validation(survey, data, task, read))
    survey.problems.count_left_over(survey.used.values())
    return survey


def window_for(splits: list[Any], asked: Window | None) -> Window | None:
    """The config's, the source's own, or one that fits the training images, which come first."""
    facts = [split.facts for split in splits]
    fitted = (fitted_window(facts[0]) or fitted_window(np.concatenate(facts))) if facts else None
    if not fitted:  # Runs of earlier releases ask for the full window whatever their images are.
        return None if asked == FULL_WINDOW else asked
    return asked or splits[0].window or fitted


def _divide(
    survey: Survey[Classed], data: Data, task: str, read: Read[Classed], origin: str, unpaired: bool
) -> None:
    trains: list[Classed] = []
    validations: list[Classed | None] = []
    # A test split stays independent of model selection. CycleGAN's layout has no other name.
    usual = [VALIDATION, TEST] if unpaired or data.reader_version < 3 else [VALIDATION]
    for source in as_list(data.source):
        survey.offered.append(splits := _readers(survey, source, data, task, read))
        trains.append(_training(splits, data, public_url(source), survey.problems))
        survey.used[TRAIN] = merged(trains)
        validations.append(
            None
            if data.validation_source
            else _own_validation(survey, splits, trains[-1], data, public_url(source), usual)
        )
    _reject_repeated_sources(trains, "source", data)
    if len(validations) > 1:
        trains = list(_without_others_validation(trains, validations, survey.problems))
        survey.used[TRAIN] = merged(trains)
    supplied = [validation for validation in validations if validation is not None]
    is_offered = np.repeat([split is None for split in validations], list(map(len, trains)))
    if data.validation_source:
        supplied = _separate_validation(survey, data, task, read)
        is_offered[:] = False
    if supplied and data.reader_version > 2:
        unseen = exclude_leaked_images(merged(supplied), survey.used[TRAIN], data, survey.problems)
        supplied = [unseen] if len(unseen) else []
        if not supplied:
            is_offered[:] = True
            origin += ", all of whose validation images are training images too,"
    if is_offered.any():
        supplied.append(_hold_out_or_test(survey, is_offered, data, origin, unpaired))
    survey.used[VALIDATION] = merged(supplied)


def _hold_out_or_test(
    survey: Survey[Classed], is_offered: NDArray[np.bool_], data: Data, origin: str, unpaired: bool
) -> Classed:
    """Move a hold-out from the training split. If that has too few images, use the test split."""
    train = survey.used[TRAIN]
    if not len(train.labels):
        raise UserError(f"{origin} has no boxes to train on.")
    try:
        if data.reader_version == 1:
            held, survey.validation_origin = hold_out_by_name(train, unpaired, origin)
        else:
            min_per_class = 2 if unpaired else 1  # KID needs two images of each domain.
            held, survey.validation_origin = hold_out(
                train, is_offered, data, min_per_class, origin
            )
    except UserError:
        if len(survey.offered) > 1 or TEST not in survey.offered[0]:
            raise
        test = _validation(survey, survey.offered[0], TEST, origin)
        if not len(unseen := exclude_leaked_images(test, train, data, survey.problems)):
            raise
        return unseen
    survey.used[TRAIN] = train.select(~held)
    return train.select(held)


def _readers(
    survey: Survey[Classed], source: str, data: Data, task: str, read: Read[Classed]
) -> dict[str, Callable[[Problems], Classed]]:
    path = locate(source, data.downloaded_path, task)
    root = os.path.abspath(path if path.is_dir() else path.parent)

    def finish(reader: Callable[[Problems], Classed], problems: Problems) -> Classed:
        images = with_groups(reader(problems), root, data)
        survey.class_names |= {category.name for category in images.classes}
        return with_chosen_classes(images, getattr(data, "classes", None), problems)

    return {
        name: partial(finish, reader) for name, reader in read(path, data, survey.problems).items()
    }


def _training(
    splits: dict[str, Callable[[Problems], Classed]], data: Data, origin: str, problems: Problems
) -> Classed:
    name = _choose(splits, "train_split", data, [TRAIN, WHOLE, TRAINVAL], origin)
    if name is None:
        raise UserError(
            f"{origin} has no training split, only {first_few(splits)}. "
            "Set data.train_split to the one to train on."
        )
    if splits.keys() == {TRAIN, WHOLE} and not (data.train_split or data.reader_version == 1):
        raise UserError(
            f"{origin} has labels in a folder named for training, and in one other. To use the "
            "first alone, set data.train_split to train. To use both, list them in data.source."
        )
    return _not_empty(splits.pop(name)(problems), name, origin)


def _own_validation(
    survey: Survey[Classed],
    splits: dict[str, Callable[[Problems], Classed]],
    train: Classed,
    data: Data,
    origin: str,
    usual: list[str],
) -> Classed | None:
    """Not a split that is the training images again, as `val` is beside `trainval`."""
    if name := _choose(splits, "validation_split", data, usual, origin):
        images = _validation(survey, splits, name, origin)
        is_asked = data.validation_split or data.reader_version == 1
        shared_paths = set(images.paths.tolist()).intersection(train.paths.tolist())
        if is_asked or 2 * len(shared_paths) < len(images):
            return images
        message = f"The split {name} of {origin} is mostly trained on, so it is not validated on."
        survey.problems.warning("split inside training", origin, message)
        survey.validation_origin = None
        return _own_validation(survey, splits, train, data, origin, usual)
    # A lone split of another name, such as "holdout".
    if len(splits) != 1 or splits.keys() & {WHOLE, TRAINVAL, TRAIN, TEST}:
        return None
    (name,) = splits
    try:
        others = splits[name](Problems())
    except UserError:
        return None
    by_content = data.reader_version > 1 and name != HOLDOUT
    shared = _copies(others, train) if by_content else np.isin(others.paths, train.paths)
    return _validation(survey, splits, name, origin) if len(others) and not shared.any() else None


def _copies(images: Images, others: Images) -> NDArray[np.bool_]:
    assert images.facts is not None and others.facts is not None
    return np.isin(images.facts["fingerprint"], others.facts["fingerprint"])


def _without_others_validation(
    trains: list[Classed], validations: list[Classed | None], problems: Problems
) -> Iterator[Classed]:
    """Merging must not put one source's validation images into training."""
    for place, train in enumerate(trains):
        for other in filter(None, validations[:place] + validations[place + 1 :]):
            copies = _copies(train, other)
            files = list(map(train.path, np.flatnonzero(copies).tolist()))
            problems.left_over(
                "image that validates elsewhere", files, "is a copy of a validation image."
            )
            train = train.select(~copies)
        yield train


def _separate_validation(
    survey: Survey[Classed], data: Data, task: str, read: Read[Classed]
) -> list[Classed]:
    found = []
    for source in as_list(data.validation_source):
        splits: dict[str, Any] = _readers(survey, source, data, task, read)
        origin = public_url(source)
        usual = [VALIDATION, TEST, WHOLE, TRAIN, *splits]
        name = _choose(splits, "validation_split", data, usual, origin) or WHOLE
        found.append(_validation(survey, splits, name, origin))
    _reject_repeated_sources(found, "validation_source", data)
    return found


def _reject_repeated_sources(parts: list[Classed], key: str, data: Data) -> None:
    if len(parts) < 2 or data.reader_version < 3:
        return
    first_sources: dict[tuple[bytes, str], str] = {}
    for source, images in zip(as_list(getattr(data, key)), parts, strict=True):
        assert images.facts is not None
        content = np.sort(images.facts["fingerprint"]).tobytes(), str(class_counts(images))
        if content in first_sources:
            raise UserError(
                f"data.{key} lists {first_sources[content]} and {public_url(source)}, which have "
                "the same images and labels. Remove one of them."
            )
        first_sources[content] = public_url(source)


def _validation(survey: Survey[Classed], splits: dict[str, Any], name: str, origin: str) -> Classed:
    if name not in splits:
        raise UserError(f"{origin} has no labelled images.")
    if name not in (VALIDATION, WHOLE):
        survey.validation_origin = f"the split {name}"
    images: Classed = splits.pop(name)(survey.problems)
    return _not_empty(images, name, origin)


def _choose(
    splits: Mapping[str, object], key: str, data: Data, usual: list[str], origin: str
) -> str | None:
    asked = getattr(data, key)
    name = next(
        (option for option in ([split_name(asked)] if asked else usual) if option in splits), None
    )
    if asked and name is None:
        raise UserError(
            f"data.{key} is {asked}, but {origin} offers {first_few(splits) or 'none'}."
        )
    return name


def _not_empty(images: Classed, name: str, origin: str) -> Classed:
    if not len(images):
        raise UserError(f"{origin} has no usable images{'' if name == WHOLE else f' in {name}'}.")
    return images


def _require_known_classes(survey: Survey[Classed], data: Data) -> None:
    if unknown := sorted(set(getattr(data, "classes", None) or ()) - survey.class_names):
        raise UserError(
            f"data.classes names {first_few(unknown)}, but the data has "
            f"{first_few(sorted(survey.class_names), 20)}. Put a name such as 007 in quotes."
        )


def _warn_of_overlap(train: Images, validation: Images, data: Data, problems: Problems) -> None:
    """A run of an earlier `data.reader_version` keeps its leaked images, and its metrics."""
    assert train.facts is not None and validation.facts is not None
    keys = {"image": (validation.facts["fingerprint"], train.facts["fingerprint"])}
    if data.group_by and train.groups is not None and validation.groups is not None:
        keys["group"] = (validation.groups, train.groups)
    for kind, both in keys.items():
        _, items, twins = np.intersect1d(*both, return_indices=True)
        how = "is also trained on, as" if kind == "image" else "is in the group of the trained"
        for item, twin in sorted(zip(items.tolist(), twins.tolist(), strict=True)):
            file = validation.path(item)
            message = f"{file} {how} {train.path(twin)}, so the metrics look better than they are."
            problems.warning(f"{kind} in both training and validation", file, message)
