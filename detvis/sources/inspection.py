"""Every image decoded once before training, so that a damaged one stops the start."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from detvis.errors import UserError
from detvis.images import Facts, examine
from detvis.sources.memo import Arrays, memo, stamps
from detvis.sources.problems import Problems
from detvis.sources.records import FACTS, Records
from detvis.system import hardware

_FILES_PER_TASK = 64
_MOST_THREADS = 32
_PAGES = "has several pages, and only the first would be used. Save each as a file of its own."
_SPARE_BAND = "has a last band that is not transparency. Only its colours are used."


def inspected(
    images: Records, subject: str, downloaded_path: str | None, problems: Problems
) -> Records:
    """Those that decode, with their `facts`. `subject` names this list of files from run to run."""
    packs = getattr(images, "packs", ())
    now = stamps([packs[0].path]).repeat(len(images), 0) if packs else stamps(images.paths.tolist())
    with memo(downloaded_path, f"images of {subject}") as kept:
        facts = _still_true(kept.read(), images.paths, now)
        unknown = np.flatnonzero(facts["height"] == 0).tolist()
        for item, error in _examine_into(facts, images, unknown):
            problems.bad_file("unreadable image", images.path(item), error)
        if unknown:
            kept.write({"paths": images.paths, "stamps": now, "facts": facts})
    for kind, chosen, message, key in (
        ("further pages", facts["pages"] > 1, _PAGES, "pages"),
        ("further frames", facts["is_animated"], "is animated. Its first frame is used.", None),
        ("fourth band", facts["has_spare_band"], _SPARE_BAND, None),
    ):
        problems.left_over(
            kind, list(map(images.path, np.flatnonzero(chosen).tolist())), message, key
        )
    return replace(images, facts=facts).select(facts["height"] > 0)


def _still_true(
    kept: Arrays, paths: NDArray[np.bytes_], now: NDArray[np.int64]
) -> NDArray[np.void]:
    """What is known of each file, or zeros."""
    facts = np.zeros(len(paths), FACTS)
    if len(kept.get("paths", ())):
        was = np.arange(len(paths))
        if not np.array_equal(kept["paths"], paths):
            place = {path: index for index, path in enumerate(kept["paths"].tolist())}
            was = np.array([place.get(path, -1) for path in paths.tolist()], dtype=np.int64)
        same = (was >= 0) & (kept["stamps"][was] == now).all(1)
        facts[same] = kept["facts"][was[same]]
    return facts


def _examine_into(
    facts: NDArray[np.void], images: Records, items: list[int]
) -> list[tuple[int, UserError]]:
    """Returns the errors."""

    def work(start: int) -> list[tuple[int, UserError]]:
        errors = []
        for item in (some := items[start : start + _FILES_PER_TASK]):
            try:
                found: Facts = examine(images.file(item))
                facts[item] = found
            except UserError as error:
                errors.append((item, error.with_traceback(None)))
        bar.update(len(some))
        return errors

    bar = tqdm(desc="Checking images", total=len(items), delay=3, mininterval=3, leave=False)
    # Pillow decodes without the interpreter's lock.
    with bar, ThreadPoolExecutor(min(hardware.cores(), _MOST_THREADS)) as threads:
        return list(itertools.chain(*threads.map(work, range(0, len(items), _FILES_PER_TASK))))
