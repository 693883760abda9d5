"""What is wrong with a data set, and what is left over of it, grouped by kind."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, get_args

from detvis.errors import TransientError, UserError
from detvis.settings import Data, as_list

MOST_EXAMPLES = 10

# An error stops training. A bad file is one, unless such files are to be skipped.
Severity = Literal["error", "skipped", "warning", "unused"]


class Example(NamedTuple):
    file: str
    message: str


@dataclass
class Group:
    severity: Severity
    kind: str
    skippable: bool
    transient: bool = False
    count: int = 0
    examples: list[Example] = field(default_factory=list)


class _LeftOver(NamedTuple):
    kind: str
    files: Sequence[str]
    message: str
    key: str | None


@dataclass(frozen=True)
class Problems:
    skip_bad_files: bool = False
    # The words of `data.leave_out`. None stands for all of them.
    leave_out: Collection[str] | None = ()
    # For a split that training does not read.
    harmless: bool = False
    groups: dict[tuple[str, str], Group] = field(default_factory=dict)
    waiting: list[_LeftOver] = field(default_factory=list)

    @staticmethod
    def under(data: Data) -> "Problems":
        words: Any = data.leave_out
        return Problems(data.skip_bad_files, None if data.reader_version == 1 else as_list(words))

    def left_over(
        self, kind: str, files: Sequence[str], message: str, key: str | None = None
    ) -> None:
        """For what is in the source and is not used. `message` follows the name of a file.

        With a `key`, it could change the result, and is an error unless `data.leave_out` has that.
        """
        if files:
            is_settled = self.harmless or self.leave_out is None or key in self.leave_out
            self.waiting.append(_LeftOver(kind, files, message, None if is_settled else key))

    def count_left_over(self, used: Iterable[Any] = ()) -> None:
        """Once the images in use are known: what one source leaves over, another may use."""
        paths = {path for split in used for path in split.paths.tolist()} if self.waiting else set()
        seen = set()
        for kind, files, message, key in self.waiting:
            if key:
                message += f" To go on without such {key}, add `{key}` to data.leave_out."
            for file in files:
                is_used = kind.startswith("image") and os.fsencode(file) in paths
                # Two sources may share files. Boxes are numbered within their split.
                if not is_used and (kind.startswith("box") or (kind, file) not in seen):
                    seen.add((kind, file))
                    self._add("error" if key else "unused", kind, file, f"{file} {message}")
        self.waiting.clear()

    def error(self, kind: str, file: object, message: object) -> None:
        self._add("error", kind, file, message)

    def bad_file(self, kind: str, file: object, message: object) -> None:
        self._add("skipped" if self.skip_bad_files else "error", kind, file, message, True)

    def warning(self, kind: str, file: object, message: object) -> None:
        self._add("warning", kind, file, message)

    def as_warnings(self) -> "Problems":
        return replace(self, harmless=True)

    def of(self, severity: Severity) -> list[Group]:
        return [group for group in self.groups.values() if group.severity == severity]

    def listed(self) -> list[Group]:
        """The worst first."""
        return [group for severity in get_args(Severity) for group in self.of(severity)]

    def raise_errors(self) -> None:
        self.count_left_over()
        if errors := self.of("error"):
            more = sum(group.count for group in errors) - 1
            text = errors[0].examples[0].message
            if more:
                text += f" `detvis check` lists {more} more."
            if all(group.skippable for group in errors):
                text += " To leave such files out, set data.skip_bad_files to true."
            may_pass = all(group.transient for group in errors)
            raise TransientError(text) if may_pass else UserError(text)

    def _add(
        self, severity: Severity, kind: str, file: object, message: object, skippable: bool = False
    ) -> None:
        severity = "warning" if self.harmless and severity != "unused" else severity
        group = self.groups.setdefault((severity, kind), Group(severity, kind, skippable))
        group.transient |= isinstance(message, TransientError)
        group.count += 1
        if len(group.examples) < MOST_EXAMPLES:
            group.examples.append(Example(str(file), str(message)))
