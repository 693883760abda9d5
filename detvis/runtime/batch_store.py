"""What a batch inference keeps in the checkpoint storage, which all nodes can reach."""

import json
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import determined as det

from detvis.runtime import harness
from detvis.tasks.predictions import Writing

# An upload may be cut short, so an empty file follows each one that is whole.
_WHOLE = ".whole"


class BatchStore:
    """Two folders: the results, which become a checkpoint, and the work in progress."""

    def __init__(self, identity: str, experiment_id: int) -> None:
        self.storage = harness.checkpoint_storage()
        self.results = str(uuid.uuid5(uuid.NAMESPACE_OID, identity))
        self.work = f"detvis-unfinished-experiment-{experiment_id}-{self.results}"

    @contextmanager
    def adding_results(self) -> Iterator[Writing]:
        with _scratch() as folder:

            @contextmanager
            def writing(name: str) -> Iterator[Path]:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                yield folder / name

            yield writing
            self.storage.upload(folder, self.results)

    @contextmanager
    def adding_work(self) -> Iterator[Path]:
        with _scratch() as folder, _scratch() as marks:
            yield folder
            for file in folder.iterdir():
                (marks / f"{file.name}{_WHOLE}").touch()
            self.storage.upload(folder, self.work)
            self.storage.upload(marks, self.work)

    def whole_work(self) -> set[str]:
        """The files' names. The storage can list a folder only as it downloads it."""
        names: set[str] = set()
        with suppress(det.errors.CheckpointNotFound), self.fetched(self.work, names.add):
            pass
        return {name.removesuffix(_WHOLE) for name in names if name.endswith(_WHOLE)}

    def read_json(self, folder: str, name: str) -> Any:
        with self.fetched(folder, name.__eq__) as copy:
            return json.loads((copy / name).read_bytes())

    def all_work(self) -> Any:
        return self.fetched(self.work, lambda name: not name.endswith(_WHOLE))

    @contextmanager
    def fetched(self, folder: str, wanted: Callable[[str], object]) -> Iterator[Path]:
        with _scratch() as copy:
            self.storage.download(folder, copy, lambda name: bool(wanted(name)))
            yield copy

    def discard_work(self) -> None:
        self.storage.delete(self.work, ["**/*"])

    def discard_results(self) -> None:
        self.storage.delete(self.results, ["**/*"])


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="detvis-") as private:
        # An upload gives its target the permissions of this folder.
        (folder := Path(private, "files")).mkdir()
        yield folder
