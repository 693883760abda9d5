"""`detvis predict` on this machine: in this process, or in one for each slot."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from detvis.errors import UserError
from detvis.runtime.prediction import Request, claim_device
from detvis.runtime.processes import SlotProcesses
from detvis.runtime.saved_model import Model, open_model
from detvis.system.files import claim_folder
from detvis.system.written import Written
from detvis.tasks.predict_result import PredictResult
from detvis.tasks.predictions import Part, Writing


class _Slots(NamedTuple):
    processes: int
    use_gpu: bool


def predict_into(
    folder: Path, model: Model, request: Request, device: str | None, slots: int | None
) -> PredictResult:
    several = _slots(slots, device)
    run = request.start(model, "cpu" if several or slots == 0 else device)
    with claim_folder(folder, ".detvis-predictions", lambda: False), _explaining(folder):
        writing = _writing(folder, [folder / name for name in run.output.names()])
        identity = model.identify()
        if several:
            with tempfile.TemporaryDirectory(prefix="detvis-") as parts:
                several = several._replace(processes=min(several.processes, len(run.numbers)))
                threads = max(1, torch.get_num_threads() // several.processes)
                work = _Work(model.location, request, folder, Path(parts), several, threads)
                with SlotProcesses(work, range(several.processes), several.use_gpu) as processes:
                    processes.run()
                saved_parts = (Part.read(work.parts, number) for number in run.numbers)
                result = run.finish(saved_parts, writing, identity)
        else:
            result = run.finish(run.parts(run.numbers, writing), writing, identity)
    result.written = [folder / name for name in result.written]
    return result


def _slots(slots: int | None, device: str | None) -> _Slots | None:
    if slots is not None and slots < 0:
        raise UserError(f"--slots is {slots}. Give 0 or more.")
    if (slots or 1) == 1:
        return None
    if device not in (None, "cpu"):
        raise UserError("--slots takes one GPU for each slot. Leave out --device.")
    from detvis.runtime.local.slots import processes_for  # Determined is slow to import.

    return _Slots(slots or 1, False) if device else _Slots(*processes_for(slots))


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error}. Change --out.") from None


def _writing(folder: Path, checked: list[Path]) -> Writing:
    written = Written(folder, checked)
    # The pictures are many, and waiting for the disk after each would be slow.
    return lambda name: written.replacing(folder / name, durably="/" not in name)


@dataclass(frozen=True)
class _Work:
    model: str
    request: Request
    folder: Path
    parts: Path
    slots: _Slots
    threads: int

    def __call__(self, rank: int) -> None:
        torch.set_num_threads(self.threads)
        run = self.request.start(open_model(self.model), claim_device(rank, self.slots.use_gpu))
        own = run.numbers[rank :: self.slots.processes]
        with _explaining(self.folder):
            parts = run.parts(own, _writing(self.folder, []), quiet=rank > 0)
            for number, part in zip(own, parts, strict=True):
                part.save(self.parts, number)
