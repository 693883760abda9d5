"""What `detvis predict` has done. This imports no torch, as the command line needs it at once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from detvis.system.text import brief


class ModelIdentity(NamedTuple):
    checkpoint_uuid: str | None
    weights_sha256: str

    def __str__(self) -> str:
        checkpoint = f"checkpoint {self.checkpoint_uuid}, " if self.checkpoint_uuid else ""
        return f"{checkpoint}weights with SHA-256 {self.weights_sha256}"


@dataclass
class PredictResult:
    model: ModelIdentity
    # How many were predicted.
    images: int = 0
    written: list[Path] = field(default_factory=list)
    # What was wrong with each of the others, by its path.
    failed: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def summary(self) -> str:
        paths = ", ".join(map(str, self.written)) or "nothing was written"
        lines = [f"Predicted {self.images} images: {paths}"]
        lines += [f"Model: {self.model}"]
        lines += [f"Note: {note}." for note in self.notes]
        return "\n".join(map(brief, lines + [f"Error: {error}" for error in self.failed.values()]))
