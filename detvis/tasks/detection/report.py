"""The sections of a detector's report."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from markupsafe import Markup

from detvis.report.figures import BLUE, GREEN, RED, YELLOW, Box, figure, picture
from detvis.report.page import Section, folded, heading, side_by_side, table, text
from detvis.tasks.detection.analysis import BACKGROUND, Analysis
from detvis.tasks.detection.error_kinds import ERRORS
from detvis.tasks.detection.label_mistakes import KINDS, Suspect, label_mistakes
from detvis.tasks.detection.matches import MATCHING_IOU
from detvis.tasks.detection.metrics import metrics_by_class
from detvis.tasks.streaming import in_threads
from detvis.tasks.threshold_report import threshold_section

_WORST_IMAGES = 8
_SUSPECTS_DRAWN, _SUSPECTS_LISTED = 8, 500
_SIDE, _CLOSE_UP_SIDE = 560, 270
# COCO's, by area.
_SIZES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}


def sections(analysis: Analysis) -> Iterator[Section]:
    threshold = analysis.threshold
    yield _errors(analysis)
    yield analysis.confusion().section(
        f"The threshold is {threshold:g}. The row {BACKGROUND} has the detections that are left "
        "over, also those on an object that another one has found. That column has the missed "
        "objects that no detection of a wrong class lies on."
    )
    rule = f"A detection is right if it overlaps an object of its class by {MATCHING_IOU} or more."
    yield threshold_section(analysis.outcomes, analysis.names, threshold, rule)
    scope = text(f"Counts and rates are at the threshold {threshold:g}. map uses all scores.")
    yield Section("Classes and sizes", [scope, _classes(analysis), *_sizes(analysis)])
    yield _worst_images(analysis)
    yield _label_mistakes(analysis)


def _errors(analysis: Analysis) -> Section:
    costs, counts = analysis.error_costs(), analysis.error_counts()
    rows = [[name, costs[name], counts[name], meaning] for name, meaning in ERRORS.items()]
    columns = ["Error", "Cost in map_50", f"Count at {analysis.threshold:g}", "Meaning"]
    totals = analysis.outcomes.at(analysis.threshold)
    explanation = (
        "The cost is how much map_50 would rise if all errors of that kind alone were put right, "
        f"at any score. Start with the first row. At the threshold {analysis.threshold:g}, "
        f"{totals.wrong} detections are wrong and {totals.missed} objects are missed. Each wrong "
        "detection is in one row. A missed object is undetected, or has a wrong class or a poor "
        "box on it."
    )
    ranked = sorted(rows, key=lambda row: -row[1])  # type: ignore[operator]
    return Section("Kinds of error", [text(explanation), table(columns, ranked)])


def _known(value: float) -> float | None:
    return None if value < 0 else value


def _classes(analysis: Analysis) -> Markup:
    counts, scores = (
        analysis.outcomes.by_class(analysis.threshold),
        metrics_by_class(analysis.curves),
    )
    rates = counts.precision, counts.recall, counts.f1
    numbers = [column.tolist() for column in (analysis.outcomes.totals, *counts, *rates)]
    best = {k: own.best_threshold() for k, own in analysis.outcomes.of_each_class().items()}
    metrics = ["map", "map_50", *(f"map_{size}" for size in _SIZES)]
    rows = [
        [name, *(column[label] for column in numbers), best.get(label)]
        + [_known(scores[label][metric]) if label in scores else None for metric in metrics]
        for label, name in enumerate(analysis.names)
        if label in scores or counts.wrong[label]
    ]
    columns = ["Class", "Objects", "Right", "Wrong", "Missed", "Precision", "Recall", "F1"]
    return table([*columns, "Best threshold", *metrics], rows)


def _sizes(analysis: Analysis) -> list[Markup]:
    truth, metrics, rows = analysis.truth, analysis.metrics(), []
    missed = analysis.matches.missed(analysis.threshold)
    for size, (least, most) in _SIZES.items():
        own = ~truth.crowd & (truth.areas >= least) & (truth.areas < most)
        count, lost = int(own.sum()), int(missed[own].sum())
        recall = 1 - lost / count if count else None
        rows.append([size, count, lost, recall, _known(metrics[f"map_{size}"])])
    explanation = "A small object has under 32 x 32 pixels of its image, and a large one 96 x 96."
    return [text(explanation), table(["Size", "Objects", "Missed", "Recall", "map"], rows)]


def _true_box(analysis: Analysis, box: int, is_wrong: bool) -> Box:
    truth = analysis.truth
    x, y, width, height = truth.boxes[box].tolist()
    name = analysis.names[truth.labels[box]] + " (crowd)" * bool(truth.crowd[box])
    return Box([x, y, x + width, y + height], YELLOW if is_wrong else BLUE, name, is_wrong)


def _detected_box(analysis: Analysis, detection: int) -> Box:
    *corners, score, label = analysis.matches.rows[detection].tolist()
    is_wrong = bool(analysis.matches.boxes[detection] < 0)
    caption = f"{analysis.names[int(label)]} {score:.2f}"
    return Box(corners, RED if is_wrong else GREEN, caption, is_wrong)


def _worst_images(analysis: Analysis) -> Section:
    truth, matches = analysis.truth, analysis.matches
    is_missed, is_kept = matches.missed(analysis.threshold), matches.scores >= analysis.threshold

    def drawn(worst: tuple[int, int, int]) -> Markup:
        item, wrong, missed = worst
        own = range(*truth.offsets[item : item + 2])
        true = [_true_box(analysis, box, is_missed[box]) for box in own]
        kept = np.flatnonzero(is_kept & (matches.images == item)).tolist()
        found = [_detected_box(analysis, detection) for detection in kept]
        caption = f"{truth.path(item)}: {missed} missed, {wrong} wrong"
        return figure([picture(truth.read(item), _SIDE, true, found)], [caption])

    explanation = text(
        "On the left is the truth: blue is found, and yellow is missed. On the right are the "
        f"detections at the threshold {analysis.threshold:g}: green is right, and red is wrong. "
        "Point at a box to see its class."
    )
    figures = list(in_threads(drawn, analysis.worst_images(_WORST_IMAGES)))
    blocks = [explanation, side_by_side(figures)] if figures else [text("No image has a mistake.")]
    return Section("Worst images", blocks)


def _label_mistakes(analysis: Analysis) -> Section:
    blocks = [
        text(
            "Here the model disagrees most with the labels, the likeliest mistake first. It may be "
            "the model that is wrong: look before you change a label. The label in question is "
            "yellow, other labels are blue, and the detection is red. The suspects are a subset of "
            f"the errors at the threshold {analysis.threshold:g}."
        )
    ]
    for kind, suspects in label_mistakes(analysis.matches, analysis.threshold).items():
        if suspects:
            figures = in_threads(partial(_close_up, analysis), suspects[:_SUSPECTS_DRAWN])
            rows = [_suspect_row(analysis, suspect) for suspect in suspects[:_SUSPECTS_LISTED]]
            columns = ["File", "x, y, width, height", "Label", "Detection", "Evidence"]
            blocks += [heading(f"Suspected {kind}: {len(suspects)}"), text(KINDS[kind])]
            blocks += [
                side_by_side(figures),
                folded(f"A list of {len(rows)}", table(columns, rows)),
            ]
    return Section("Likely label mistakes", blocks if blocks[1:] else [text("None was found.")])


def _boxes_of(analysis: Analysis, suspect: Suspect) -> tuple[Box | None, Box | None]:
    return (
        _true_box(analysis, suspect.box, True) if suspect.box >= 0 else None,
        _detected_box(analysis, suspect.detection) if suspect.detection >= 0 else None,
    )


def _suspect_row(analysis: Analysis, suspect: Suspect) -> list[Any]:
    boxes = _boxes_of(analysis, suspect)
    x1, y1, x2, y2 = next(filter(None, boxes)).corners
    place = ", ".join(f"{value:.0f}" for value in (x1, y1, x2 - x1, y2 - y1))
    labels = [box.label if box else "-" for box in boxes]
    return [analysis.truth.path(suspect.image), place, *labels, suspect.evidence]


def _close_up(analysis: Analysis, suspect: Suspect) -> Markup:
    truth, image = analysis.truth, analysis.truth.read(suspect.image)
    boxes = list(filter(None, _boxes_of(analysis, suspect)))
    points = np.reshape([box.corners for box in boxes], (-1, 2))
    frame, low, high = np.array(image.shape[1::-1]), points.min(0), points.max(0)
    size = np.minimum(max(2 * (high - low).max(), 96), frame).astype(int)
    start = np.clip((low + high - size) / 2, 0, frame - size).astype(int)
    (left, top), (right, bottom) = start, start + size
    others = set(range(*truth.offsets[suspect.image : suspect.image + 2])) - {suspect.box}
    boxes += [_true_box(analysis, box, False) for box in sorted(others)]
    moved = [box._replace(corners=box.corners - np.tile(start, 2)) for box in boxes]
    path, _, label, detection, _ = _suspect_row(analysis, suspect)
    caption = [f"label: {label}", f"model: {detection}", path.rpartition("/")[2]]
    return figure([picture(image[top:bottom, left:right], _CLOSE_UP_SIDE, moved)], caption)
