"""What the parts share: the data at hand, the time that is left, and where results go."""

import json
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.peers import machine


@dataclass
class Sitting:
    part: str
    models: Sequence[str]
    data: Path
    out: Path
    scratch: Path
    deadline: float  # on `time.monotonic`
    results: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def source(self, *names: str) -> str:
        """The first of these data sets that is at hand, or else generated shapes."""
        folders = (self.data / name for name in names)
        return next((str(folder.absolute()) for folder in folders if folder.is_dir()), "shapes")

    @property
    def seconds_left(self) -> float:
        return max(0, self.deadline - time.monotonic())

    def file(self, suffix: str) -> Path:
        return self.out / f"{self.part}{suffix}"

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """A failure is noted, and the rest goes on. What is known so far is saved either way."""
        try:
            yield
        except Exception:
            self.failures.append(f"{what}: {traceback.format_exc()}")
        finally:
            document = {"machine": machine(), "failures": self.failures} | self.results
            self.file(".json").write_text(json.dumps(document, indent=1) + "\n")
