"""What happens beside the training step, on a cluster and off it."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from determined import pytorch
from torch import Tensor, nn

from detvis.errors import UserError, first_few, warn
from detvis.runtime.harness import Callback
from detvis.runtime.reducers import TrainingLosses

# A discriminator that can only guess has a loss of 0.25.
_COLLAPSED_LOSS = 0.01
_COLLAPSED_REPORTS = 3
_AFTER_DIVERGING = (
    "The last checkpoint is from before that. Check the data, or start a run with a lower "
    "hyperparameters.lr."
)


class FiniteGuard(Callback):
    """Stops a run that has diverged. It looks at each report, and one precedes every checkpoint."""

    def __init__(self, losses: TrainingLosses, network: nn.Module) -> None:
        self.losses = losses
        self.network = network

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        if bad := self.losses.first_bad:
            raise UserError(
                f"The loss is not finite at step {bad.step}, on {first_few(bad.files, 16)}. "
                + _AFTER_DIVERGING
            )
        # An update can ruin the weights one step before any loss shows it.
        if (
            not torch.stack([weight.detach().sum() for weight in self.network.parameters()])
            .isfinite()
            .all()
        ):
            last = self.losses.origins[-1]
            raise UserError(
                f"The weights are not finite after step {last.step}, on "
                f"{first_few(last.files, 16)}. {_AFTER_DIVERGING}"
            )


class SharedStatistics(Callback):
    """Validates every rank with the chief's batch norm statistics, which are the ones saved."""

    def __init__(self, context: pytorch.PyTorchTrialContext, network: nn.Module) -> None:
        self.slots = context.distributed.size
        self.network = network

    def on_validation_start(self) -> None:
        for layer in self.network.modules():
            if self.slots > 1 and isinstance(layer, nn.BatchNorm2d):
                for statistic in layer.buffers():
                    torch.distributed.broadcast(statistic, src=0)


class ModelWriter(Callback):
    """Puts a model folder in each checkpoint. A resumed run gets its `calibration` back."""

    def __init__(self, write: Callable[[Path], None], calibration: dict[str, float]) -> None:
        self.write, self.calibration = write, calibration

    def state_dict(self) -> dict[str, Any]:
        return dict(self.calibration)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.calibration.update(state_dict)

    def on_checkpoint_write_end(self, checkpoint_dir: str) -> None:
        self.write(Path(checkpoint_dir, "model"))


class CollapseWatch(Callback):
    """Warns once when a discriminator's loss stays near zero: the generators then learn little."""

    def __init__(self, context: pytorch.PyTorchTrialContext, loss: str) -> None:
        self.is_chief = context.distributed.rank == 0
        self.loss = loss
        self.low_reports = 0

    def on_training_workload_end(self, avg_metrics: dict[str, Any], batch_metrics: Any) -> None:
        if not self.is_chief or self.low_reports == _COLLAPSED_REPORTS:
            return
        self.low_reports = self.low_reports + 1 if avg_metrics[self.loss] < _COLLAPSED_LOSS else 0
        if self.low_reports == _COLLAPSED_REPORTS:
            warn(
                f"{self.loss} has sunk to {avg_metrics[self.loss]:.2g}, so the "
                "discriminators tell nearly every translation from a real image. Look at the "
                "pictures; more images, or lower hyperparameters.lambda_cyc and .lambda_id, help."
            )


class Lanes(Callback):
    """Saves tensors whose rows belong to positions in the global batch, for any slots to resume."""

    def __init__(self, context: pytorch.PyTorchTrialContext, tensors: Sequence[Tensor]) -> None:
        self.distributed = context.distributed
        self.tensors = tensors
        self.whole: list[Tensor] = []

    def before_checkpoint(self) -> None:
        self.whole = list(map(self._gathered, self.tensors))

    def _gathered(self, tensor: Tensor) -> Tensor:
        """On the chief. Determined's own messages would take seconds to pickle so much."""
        slots, is_chief = self.distributed.size, self.distributed.rank == 0
        if slots == 1:
            return tensor
        whole = tensor.new_empty(slots * is_chief, *tensor.shape)
        if tensor.numel():
            torch.distributed.gather(tensor, list(whole) if is_chief else None)
        return whole.flatten(0, 1)

    def state_dict(self) -> dict[str, Any]:
        whole, self.whole = self.whole, []
        return {"lanes": whole}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for tensor, whole in zip(self.tensors, state_dict.get("lanes", []), strict=False):
            tensor.copy_(whole.chunk(self.distributed.size)[self.distributed.rank])
