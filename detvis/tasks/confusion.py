"""Which classes are taken for which, for TensorBoard and for the report."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from detvis.images.drawing import as_tensor, count_grid
from detvis.report.charts import matrix
from detvis.report.page import Section, heading, table, text

_IN_A_PICTURE, _IN_A_PAGE = 30, 100
_COMMONEST = 10


class Confusion(NamedTuple):
    true: NDArray[np.int64]
    predicted: NDArray[np.int64]
    names: Sequence[str]

    def counts(self, most: int) -> tuple[NDArray[np.int64], list[str]]:
        """Rows are true classes. Of many classes, those that most mistakes involve."""
        wrong = self.true != self.predicted
        involved = np.append(self.true[wrong], self.predicted[wrong])
        errors = np.bincount(involved, minlength=len(self.names))
        shown = np.sort(np.argsort(-errors, kind="stable")[:most])
        places = np.full(len(self.names), len(shown))
        places[shown] = range(len(shown))
        counts = np.zeros((len(shown) + 1,) * 2, np.int64)
        np.add.at(counts, (places[self.true], places[self.predicted]), 1)
        return counts[:-1, :-1], [self.names[label] for label in shown]

    def picture(self) -> Tensor:
        return as_tensor(count_grid(*self.counts(_IN_A_PICTURE), "rows: true\ncolumns: predicted"))

    def section(self, explanation: str = "") -> Section:
        explanation = f"Rows are the true classes, and columns the predicted ones. {explanation}"
        if len(self.names) > _IN_A_PAGE:
            explanation += f" These are the {_IN_A_PAGE} classes with the most mistakes."
        wrong = np.column_stack([self.true, self.predicted])[self.true != self.predicted]
        commonest = Counter(map(tuple, wrong.tolist())).most_common(_COMMONEST)
        rows = [[self.names[a], self.names[b], count] for (a, b), count in commonest]
        blocks = [text(explanation), matrix(*self.counts(_IN_A_PAGE), "")]
        if rows:
            blocks += [
                heading("The commonest mistakes"),
                table(["True", "Predicted", "Count"], rows),
            ]
        return Section("Confusion matrix", blocks)
