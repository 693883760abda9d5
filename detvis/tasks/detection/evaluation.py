"""`detvis evaluate` for a detector."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

from detvis.errors import UserError, first_few
from detvis.sources.class_names import match_class_names
from detvis.sources.classes import classes_in_use
from detvis.sources.records import BoxedImages, class_counts, relabel
from detvis.tasks.detection.analysis import Analysis, get_scoring_limit
from detvis.tasks.detection.metrics import metrics_by_class
from detvis.tasks.detection.predictor import DetectionPredictor
from detvis.tasks.detection.report import sections
from detvis.tasks.predictions import notes_from
from detvis.tasks.predictor import Evaluation, with_progress
from detvis.tasks.streaming import all_or_error, in_batches

_NOTABLE_F1 = 0.005


def evaluate_detector(predictor: DetectionPredictor, truth: BoxedImages) -> Evaluation:
    """Classes agree by name. One that the model lacks scores 0, as it would in pycocotools.

    One that `truth` does not declare is not scored, as its objects may be there with no labels.
    """
    names, declared_names = predictor.description.class_names, [c.name for c in truth.classes]
    model_labels = match_class_names(declared_names, names)
    declared_labels = [label for label in model_labels if label is not None]
    renamed = tuple(
        category if label is None else predictor.classes[label]
        for category, label in zip(truth.classes, model_labels, strict=True)
    )
    truth = replace(truth, classes=renamed)
    in_use = classes_in_use(truth)
    unknown = [category for category in in_use if category.name not in names]
    listed = first_few(category.name for category in unknown)
    if unknown and len(unknown) == len(in_use):
        raise UserError(
            f"The data's classes are {listed}, and the model's are {first_few(names)}. "
            "Give data whose classes have the model's names."
        )
    truth = relabel(truth, (*predictor.classes, *unknown))
    steps = truth.read, predictor.prepare, predictor.run, predictor.device
    found = all_or_error(with_progress(in_batches(range(len(truth)), *steps), len(truth)))
    rows = [each.rows[np.isin(each.rows[:, 5], declared_labels)] for each in found]
    limit = get_scoring_limit(truth, rows, predictor.max_detections)
    min_score = max(predictor.search.rule.min_score, predictor.least_score)
    analysis = Analysis(truth, rows, limit, predictor.threshold, min_score=min_score)

    counts = dict(class_counts(truth))
    classes = [
        truth.classes[label]._asdict()
        | {"boxes": counts[truth.classes[label]]}
        | {name: metrics[name] for name in ("map", "map_50", "map_75", "mar_100")}
        for label, metrics in metrics_by_class(analysis.curves).items()
    ]
    remarks = defaultdict(list)
    for item, detections in enumerate(found):
        for remark in detections.remarks:
            remarks[remark].append(truth.path(item))
    notes = [*notes_from(remarks), *_threshold_notes(analysis)]
    if undeclared := [name for label, name in enumerate(names) if label not in declared_labels]:
        notes.append(f"classes that the data lacks are not scored: {first_few(undeclared)}")
    notes += [f"classes that the model lacks score 0: {listed}"] if unknown else []
    return Evaluation(analysis.metrics(), classes, len(truth), notes, partial(sections, analysis))


def _threshold_notes(analysis: Analysis) -> list[str]:
    best, outcomes = analysis.best_threshold, analysis.outcomes
    if best is None or outcomes.at(best).f1 < outcomes.at(analysis.threshold).f1 + _NOTABLE_F1:
        return []
    return [f"on this data, a threshold of {best:g} gives the best f1: {outcomes.at(best).f1:.4f}"]
