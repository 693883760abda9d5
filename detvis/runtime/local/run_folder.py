"""A local run's folder, which stands in for what a master would record.

A run resumes from its last complete checkpoint. `best.json` has the metrics of `model/`.
Whatever a crash leaves half done is repaired at the next start.
"""

import json
import re
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detvis.errors import UserError, first_line, warn
from detvis.runtime.local.checkpoints import (
    METADATA_FILE,
    Checkpoint,
    can_resume,
    checkpoint_folders,
    has_whole_weights,
    metadata_of,
    remove_checkpoint,
)
from detvis.system.files import checksum, claim_folder, flush_to_disk, json_object, write_atomically
from detvis.system.model_files import (
    DESCRIPTION_FILE,
    INDEX_FILE,
    WEIGHTS_FILE,
    recover_model,
    replace_model,
)

_LOCK = ".detvis-run"
_START_ANOTHER = "Give --out a new folder; hyperparameters.init_from can start from"

# A line of `metrics.jsonl`.
Line = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path
    metric: str
    smaller_is_better: bool

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Hold the folder for one command, unless training there could overwrite a user's files."""
        with claim_folder(self.path, _LOCK, self._holds_our_checkpoint):
            # Determined would make it writable by everyone, and a resume unpickles from it.
            self.checkpoints.mkdir(exist_ok=True)
            self._repair_model()
            self._require_a_checkpoint()
            yield

    def identity(self) -> str:
        """Tells this run from all others, wherever its folder moves."""
        if not (known := self._known_identity()):
            runs = {metadata_of(own).get("run") for own in self._own_folders()} - {None}
            known = str(runs.pop()) if len(runs) == 1 else uuid.uuid4().hex
            write_atomically(self.path / "id", known.encode())
        return known

    def latest(self) -> Checkpoint | None:
        return max((saved for saved in self._saved() if can_resume(saved.path)), default=None)

    def validations(self) -> dict[int, Line]:
        return {line["batches"]: line for line in self._lines() if line["split"] == "validation"}

    def best(self) -> Checkpoint | None:
        """Among those with a whole model and a known metric."""
        validations = self.validations()
        return min(
            (
                saved
                for saved in self._saved()
                if saved.steps in validations and _is_whole(saved.path / "model")
            ),
            key=lambda saved: self._rank(validations[saved.steps]),
            default=None,
        )

    def published(self) -> Line | None:
        """The validation of the weights in `model/`."""
        return self._record().get("validation") if has_whole_weights(self.model) else None

    def append_metrics(self, line: Mapping[str, object]) -> None:
        with self.metrics.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def rewind(self) -> None:
        """Forget the metrics of steps that are about to be trained again."""
        self._publish_the_best()  # It may be the whole model of a damaged checkpoint.
        latest = self.latest()
        kept = [line for line in self._lines() if latest and line["batches"] <= latest.steps]
        write_atomically(self.metrics, "".join(json.dumps(line) + "\n" for line in kept).encode())
        # They would be taken for the new checkpoints of the same steps.
        for saved in self._saved():
            if not latest or saved.steps > latest.steps:
                warn(f"The checkpoint of step {saved.steps} is damaged. The one before it is used.")
                remove_checkpoint(saved.path)

    def tidy(self) -> None:
        """Publish the best model, and remove all checkpoints but the latest and the best."""
        if latest := self.latest():  # It must survive a power cut before an older one goes.
            flush_to_disk(self.metrics, *latest.path.rglob("*"), latest.path, self.checkpoints)
        self._publish_the_best()
        standing = self.published()
        kept = {
            saved.path for saved in self._saved() if standing and saved.steps == standing["batches"]
        }
        for folder in self._own_folders():
            if folder not in kept and not (latest and folder == latest.path):
                remove_checkpoint(folder)

    def _rank(self, line: Line) -> tuple[float, int]:
        """The lowest is the best. A metric that is not a number is the worst."""
        value = line[self.metric] if self.smaller_is_better else -line[self.metric]
        return value if value == value else float("inf"), -line["batches"]

    def _publish_the_best(self) -> None:
        if not (best := self.best()):
            return
        line, standing = self.validations()[best.steps], self.published()
        if not standing or self._rank(line) < self._rank(standing):
            self._publish(best.path / "model", best.path / "model", line)

    def _publish(self, weights_source: Path, source: Path, line: Line) -> None:
        """Fill `model/` from two model directories. `line` is the validation of the weights."""
        self.model.mkdir(exist_ok=True)
        if (source / INDEX_FILE).exists():
            write_atomically(self.model / INDEX_FILE, (source / INDEX_FILE).read_bytes())
        description = json_object(source / DESCRIPTION_FILE)
        if description.get("task") == "detection" and "threshold" in line:
            # A run that is stopped and then shortened validates after its last checkpoint.
            description.setdefault("inference", {})["threshold"] = line["threshold"]
        text = json.dumps(description, indent=2) + "\n"
        replace_model(self.model, (weights_source / WEIGHTS_FILE).read_bytes(), text.encode())
        self._write_record(checksum(self.model / WEIGHTS_FILE), line)

    def _record(self) -> dict[str, Any]:
        return json_object(self.path / "best.json")

    def _write_record(self, weights: str, line: Line) -> None:
        text = json.dumps({"sha256": weights, "validation": line}, indent=1)
        write_atomically(self.path / "best.json", text.encode())

    def _repair_model(self) -> None:
        """Make `best.json` describe `model/`, or refuse. Else a worse model could replace it."""
        recover_model(self.model)
        record, has_weights = self._record(), has_whole_weights(self.model)
        held = checksum(self.model / WEIGHTS_FILE) if has_weights else record.get("sha256")
        if _is_whole(self.model) and held == record.get("sha256"):
            return
        models = [own / "model" for own in self._own_folders()]
        copies = [model for model in models if has_whole_weights(model)]
        copies = [copy for copy in copies if checksum(copy / WEIGHTS_FILE) == held]
        if held and held != record.get("sha256"):
            validations = self.validations()
            steps = [metadata_of(copy.parent).get("steps_completed") for copy in copies]
            if not (lines := [validations[step] for step in steps if step in validations]):
                raise UserError(
                    f"{self.path} has no record of how good the model in it is, so a worse one "
                    f"could replace it. {_START_ANOTHER} this one. Or move {self.model} away."
                )
            self._write_record(held, lines[0])
        weights = [self.model] if has_weights else copies
        # But for the threshold, all of a run's checkpoints have the same description.
        described = [model for model in models if json_object(model / DESCRIPTION_FILE)]
        if weights and described and not _is_whole(self.model):
            self._publish(weights[0], described[0], self._record()["validation"])
        elif not has_weights and record:
            warn(f"The best model of {self.path} is lost. The best that is left takes its place.")

    def _require_a_checkpoint(self) -> None:
        """Training from the start would remove what an earlier command left."""
        if self.latest():
            return
        if self.model.exists():
            raise UserError(
                f"{self.path} holds a trained model but no checkpoint to resume from. "
                f"{_START_ANOTHER} this one."
            )
        if self._record() or any(self._saved()):
            raise UserError(
                f"{self.path} has no whole checkpoint to resume from. {_START_ANOTHER} a "
                "checkpoint whose model folder is whole."
            )

    def _holds_our_checkpoint(self) -> bool:
        return any((own / METADATA_FILE).exists() for own in self._own_folders()) and any(
            (self.path / name).exists() for name in ("metrics.jsonl", "best.json")
        )

    def _known_identity(self) -> str | None:
        with suppress(OSError, ValueError):
            text = (self.path / "id").read_text()
            return text if re.fullmatch("[0-9a-f]{32}", text) else None
        return None

    def _own_folders(self) -> list[Path]:
        """Without those of other runs that a user has put here."""
        identity, found = self._known_identity(), checkpoint_folders(self.checkpoints)
        return [
            folder
            for folder in found
            if not identity or metadata_of(folder).get("run") in (identity, None)
        ]

    def _saved(self) -> list[Checkpoint]:
        """Those that were written to the end, whatever has happened to them since."""
        steps = {own: metadata_of(own).get("steps_completed") for own in self._own_folders()}
        return [
            Checkpoint(count, folder) for folder, count in steps.items() if isinstance(count, int)
        ]

    def _lines(self) -> list[Line]:
        lines = []
        for text in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with suppress(ValueError):  # A crash can tear the last line.
                lines.append(json.loads(text))
        return [
            line for line in lines if isinstance(line, dict) and {"split", "batches"} <= {*line}
        ]


def _is_whole(model: Path) -> bool:
    return has_whole_weights(model) and bool(json_object(model / DESCRIPTION_FILE))


def headline(metrics: dict[str, Any], searcher_metric: str) -> str:
    """The searcher's metric and the trial's first two."""
    names = [name for name in metrics if name not in ("split", "batches", "epoch")][:2]
    return ", ".join(
        f"{name} {metrics[name]:.3f}" for name in dict.fromkeys([searcher_metric, *names])
    )


def cannot_write(folder: Path, error: Exception) -> UserError:
    return UserError(
        f"Cannot write in {folder}: {first_line(error)}. If the disk is full, make room; "
        "the same command then resumes from the last checkpoint."
    )
