"""What `detvis predict` is asked for, in a form that each slot's process can start from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from detvis.runtime.saved_model import Model
from detvis.system.hardware import keep_freed_memory
from detvis.tasks.inputs import Input
from detvis.tasks.predictions import Predictions


@dataclass(frozen=True)
class Request:
    files: list[Input]
    pictures: bool
    annotations: str | None
    intensity_window: tuple[int, ...] | None
    # Those of the task's predictor.
    options: Mapping[str, Any]

    def start(self, model: Model, device: str | None) -> Predictions:
        keep_freed_memory()
        of_output = model.task.checked_options({"annotations": self.annotations})
        predictor = model.predictor(device, self.intensity_window, **self.options)
        output = model.task.output(predictor, self.files, self.pictures, **of_output)
        return Predictions(predictor, output)


def claim_device(local_rank: int, use_gpu: bool) -> str:
    if not use_gpu:
        return "cpu"
    torch.cuda.set_device(local_rank)
    return f"cuda:{local_rank}"
