"""Two domains of images in `trainA/` and `trainB/`, or `train/A/` and `train/B/`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from detvis.errors import UserError
from detvis.images import IMAGE_SUFFIXES
from detvis.images.windows import Windows, window_of
from detvis.settings import Data
from detvis.sources.accounting import count_other_files, is_image, refuse_unread_formats
from detvis.sources.inspection import inspected
from detvis.sources.listing import files_under, paths_in, subfolders, walk
from detvis.sources.problems import Problems
from detvis.sources.records import (
    Images,
    LabelledImages,
    categories,
    content_digest,
    digest,
    pack_paths,
)
from detvis.sources.splits import TRAIN, WHOLE, split_named_in
from detvis.sources.survey import Readers, Survey, take_survey, window_for, window_note

DOMAINS = categories("AB")


@dataclass(frozen=True)
class UnpairedSplits:
    train: tuple[Images, Images]
    validation: tuple[Images, Images]
    notes: Sequence[str] = ()
    reader_version: int = 3
    # Before `with_pairs`, which a later evaluation may or may not need.
    as_read: "UnpairedSplits | None" = None
    classes = ()

    @property
    def window(self) -> Windows:
        A, B = (domain.window for domain in self.train)
        return A if A == B else {"A": A, "B": B}

    @property
    def validation_images(self) -> int:
        return sum(map(len, self.validation))

    def __len__(self) -> int:
        """An epoch passes once through the larger domain."""
        return max(map(len, self.train))

    def with_pairs(self) -> "UnpairedSplits":
        """KID needs two images of each domain, so a lone one is joined by a training image."""
        if min(map(len, self.validation)) > 1:
            return self
        train, validation = list(self.train), list(self.validation)
        for place, (spare, own) in enumerate(zip(self.train, self.validation, strict=True)):
            if len(own) > 1:
                continue
            assert spare.facts is not None and own.facts is not None
            paths, facts = (
                np.append(own.paths, spare.paths[:1]),
                np.append(own.facts, spare.facts[:1]),
            )
            validation[place] = replace(own, paths=paths, facts=facts)
            if self.reader_version > 1:
                train[place] = spare.select(
                    spare.facts["fingerprint"] != spare.facts["fingerprint"][0]
                )
        if not all(map(len, train)):
            raise UserError("kid needs two validation images of each domain. Add images.")
        note = "a domain has one validation image, so a training image moves to validation"
        return replace(
            self,
            train=(train[0], train[1]),
            validation=(validation[0], validation[1]),
            notes=[*self.notes, note],
            as_read=self,
        )

    def digest(self) -> str:
        return digest(*self.train, *self.validation)

    def content_digests(self) -> tuple[str, str]:
        splits = self.as_read or self
        return content_digest(*splits.train), content_digest(*splits.validation)

    def summary(self) -> str:
        counts = map(len, self.train + self.validation)
        return "{} training images of A and {} of B, {} and {} for validation".format(*counts)


def load_unpaired(data: Data) -> UnpairedSplits:
    survey = survey_unpaired(data)
    train, validation = survey.checked()
    windows = zip("AB", train.class_windows, strict=True)
    notes = [f"in {domain}, {window_note(window)}" for domain, window in windows if window]
    notes += survey.notes()
    return UnpairedSplits(domains_of(train), domains_of(validation), notes, data.reader_version)


def survey_unpaired(data: Data) -> Survey[LabelledImages]:
    """With the domains for classes. Each has a window of its own, as CT and MRI need."""
    survey = take_survey(data, "translation", read_unpaired, unpaired=True)
    if TRAIN in survey.used:
        domains = zip(*map(domains_of, survey.used.values()), strict=True)
        windows = tuple(
            window_for(
                [domain for domain in own if len(domain)], window_of(data.intensity_window, name)
            )
            for name, own in zip("AB", domains, strict=True)
        )
        survey.used = {k: replace(split, class_windows=windows) for k, split in survey.used.items()}
        if any(len(np.unique(split.labels)) < 2 for split in survey.used.values()):
            message = (
                "A domain has too few images to hold some out. Add images, or testA and testB."
            )
            survey.problems.error("source", "", message)
    return survey


def domains_of(images: LabelledImages) -> tuple[Images, Images]:
    windows = images.class_windows or (images.window,) * 2
    A, B = (
        Images(images.paths, facts=images.facts, window=window).select(images.labels == label)
        for label, window in enumerate(windows)
    )
    return A, B


def read_unpaired(source: Path, data: Data, problems: Problems) -> Readers[LabelledImages]:
    splits = _domain_folders(source)
    folders = tuple(
        f"{os.path.abspath(folder)}/" for own in splits.values() for folder in own.values()
    )
    files = sorted(paths_in(walk(source)))
    images = [file for file in files if is_image(file)]
    if not images:
        refuse_unread_formats(files)
    outside = [file for file in images if not file.startswith(folders)]
    problems.left_over("image in no split", outside, "is in no folder of A or B.")
    count_other_files([file for file in files if not is_image(file)], images, problems)
    return {split: partial(_read, own, data) for split, own in splits.items()}


def _domain_folders(source: Path) -> dict[str, dict[str, Path]]:
    """By split, and then by domain."""
    tops = subfolders(source) if source.is_dir() else []
    splits: dict[str, dict[str, Path]] = {}
    for folder in [
        *tops,
        *(child for top in tops for child in top.glob("[ABab]") if child.is_dir()),
    ]:
        name = re.sub(r"[/_ -]", "", str(folder.relative_to(source)).lower())
        split = split_named_in(name[:-1]) if name[:-1] else WHOLE
        if name[-1:] in ("a", "b") and split:
            first = splits.setdefault(split, {}).setdefault(name[-1], folder)
            if first != folder:
                raise UserError(f"Both {first} and {folder} could be meant. Rename one.")
    if not splits:
        if len(tops) == 1:
            return _domain_folders(tops[0])
        raise UserError(
            f"{source} must be a folder with trainA and trainB in it, or train/A and train/B."
        )
    return splits


def _read(folders: dict[str, Path], data: Data, problems: Problems) -> LabelledImages:
    if len(folders) == 1:
        (lone,) = folders.values()
        raise UserError(f"{lone} has no counterpart. Add the folder of the other domain.")
    A, B = (files_under(folders[domain], IMAGE_SUFFIXES) for domain in "ab")
    listed = LabelledImages(pack_paths(A + B), np.repeat([0, 1], [len(A), len(B)]), DOMAINS)
    images = inspected(listed, str(folders["a"].absolute()), data.downloaded_path, problems)
    for label, domain in enumerate("ab"):
        if label not in images.labels:
            raise UserError(f"{folders[domain]} holds no images.")
    return images
