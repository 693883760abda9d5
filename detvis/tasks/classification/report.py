"""The sections of a classifier's report."""

from collections.abc import Iterator, Sequence

import numpy as np
from markupsafe import Markup

from detvis.report.figures import figure, picture
from detvis.report.page import Section, folded, side_by_side, table, text
from detvis.sources.records import LabelledImages
from detvis.tasks.classification.metrics import (
    Prediction,
    confusion_of,
    label_mistakes,
    outcomes_of,
    worst_mistakes,
)
from detvis.tasks.streaming import in_threads
from detvis.tasks.threshold_report import threshold_section

_DRAWN, _LISTED = 18, 500
_SIDE = 176


def sections(truth: LabelledImages, predictions: Sequence[Prediction]) -> Iterator[Section]:
    names, outcomes = [category.name for category in truth.classes], outcomes_of(truth, predictions)

    def row(item: int) -> list[object]:
        label, confidence, _ = predictions[item]
        return [truth.path(item), names[truth.labels[item]], names[label], confidence]

    def drawn(item: int) -> Markup:
        path, true, predicted, confidence = row(item)
        caption = [f"label: {true}", f"model: {predicted} {confidence:.2f}"]
        return figure([picture(truth.read(item), _SIDE)], [*caption, str(path).rpartition("/")[2]])

    def gallery(explanation: str, items: list[int]) -> list[Markup]:
        if not items:
            return [text("There are none.")]
        rows = list(map(row, items[:_LISTED]))
        listed = table(["File", "Label", "Model", "Confidence"], rows)
        figures = side_by_side(in_threads(drawn, items[:_DRAWN]))
        return [text(explanation), figures, folded(f"A list of {len(rows)}", listed)]

    counts = outcomes.by_class(0)
    columns = outcomes.totals, *counts, counts.precision, counts.recall, counts.f1
    numbers = list(zip(names, *(column.tolist() for column in columns), strict=True))
    worst_first = [k for k in np.argsort(counts.f1) if outcomes.totals[k] or counts.wrong[k]]
    headings = ["Class", "Images", "Right", "Wrong", "Missed", "Precision", "Recall", "F1"]
    explanation = text("The worst is first. Wrong are the images of other classes that it got.")
    yield Section("Classes", [explanation, table(headings, [numbers[k] for k in worst_first])])
    yield confusion_of(truth, predictions).section()
    yield threshold_section(
        outcomes,
        names,
        None,
        "If the model answers only at this confidence or above, precision is the share of its "
        "answers that are right. Recall is the share of all images that get a right answer.",
    )
    suspects = label_mistakes(truth, predictions)
    explanation_of_suspects = (
        f"In {len(suspects)} images the model is as sure of another class as it usually is of that "
        "class's own images. It may be the model that is wrong: look before you change a label."
    )
    yield Section("Likely label mistakes", gallery(explanation_of_suspects, suspects))
    listed = set(suspects)
    others = [item for item in worst_mistakes(truth, predictions) if item not in listed]
    yield Section("Other mistakes", gallery("The highest loss is first.", others))
