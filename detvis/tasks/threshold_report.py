"""The report's section on where to set the threshold."""

import numpy as np

from detvis.report.charts import MOST_LINES, line_chart
from detvis.report.page import Section, side_by_side, table, text
from detvis.tasks.thresholds import Outcomes

_LISTED = [tenths / 10 for tenths in range(1, 10)]


def threshold_section(
    outcomes: Outcomes, names: list[str], threshold: float | None, explanation: str
) -> Section:
    """`threshold` is the one in use, if there is one."""
    swept, best = outcomes.sweep(), outcomes.best_threshold()
    precision = np.where(swept.right + swept.wrong, swept.precision, np.nan)
    overall = {"precision": precision, "recall": swept.recall, "F1": swept.f1}
    classes = outcomes.of_each_class()
    largest = sorted(classes, key=lambda label: -outcomes.totals[label])[:MOST_LINES]
    each = {f"F1 of {names[label]}": classes[label].sweep().f1 for label in largest}
    charts = [line_chart(lines, "threshold", threshold) for lines in (overall, each)]
    rows = []
    listed = [value for value in _LISTED if value >= outcomes.min_score]
    for value in sorted({*listed, *(at for at in (best, threshold) if at is not None)}):
        counts = outcomes.at(value)
        remark = ", ".join(["in use"] * (value == threshold) + ["best F1"] * (value == best))
        rows.append(
            [value, *counts, *map(float, (counts.precision, counts.recall, counts.f1)), remark]
        )
    columns = ["Threshold", "Right", "Wrong", "Missed", "Precision", "Recall", "F1", ""]
    return Section("Threshold", [text(explanation), side_by_side(charts), table(columns, rows)])
