"""What a local run is asked to do, and how far it got."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from detvis.config.files import Config
from detvis.runtime.local.run_folder import RunFolder


@dataclass(frozen=True)
class Job:
    config: Config  # as resolved
    spec: str
    project: Path
    folder: RunFolder
    slots: int
    use_gpu: bool
    log: Path | None = None  # takes the output, in place of the terminal


class Steps(NamedTuple):
    before: int
    after: int
    planned: int
