"""The mechanics of a training step: precision, compilation, micro-batches and DDP."""

import inspect
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from unittest import mock

import torch
from determined import pytorch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detvis.config.experiment import Experiment
from detvis.errors import UserError, first_line, warn
from detvis.nn import compiler
from detvis.nn.frozen_norm import hold_constants
from detvis.nn.precision import autocast
from detvis.runtime import graphs, harness
from detvis.runtime.gradients import FlatGradients, exchange_bucket, match_strides
from detvis.runtime.graphs import Graphs, Losses
from detvis.runtime.parity import Outcome, Tolerance, difference, restoring
from detvis.runtime.update import ReplayedUpdate
from detvis.system import hardware
from detvis.training.batches import Batch
from detvis.training.optimizers import set_lr
from detvis.training.tuning import Topology, Tuning, Workload, measure, tune

B = TypeVar("B", bound=Batch)
M = TypeVar("M", bound=nn.Module)

# Newer PyTorch renames this option.
_SYNC_BUFFERS = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")
    if name in inspect.signature(DistributedDataParallel).parameters
)
# Compiled kernels round less often. In 16 bits that flips ReLUs, and changes the proposals.
_COMPILED_TOLERANCE = Tolerance(loss=0.05, gradient=0.5)
# Each step that the host has queued holds a pinned batch, and delays a stop.
_MOST_STEPS_AHEAD = 4


class Stepper:
    # Set when training starts, because a checkpoint may change them.
    tuning: Tuning
    scaler: torch.amp.GradScaler
    network: nn.Module

    compiled = staticmethod(compiler.region)

    def __init__(
        self, context: pytorch.PyTorchTrialContext, experiment: Experiment[Any, Any]
    ) -> None:
        self.context = context
        self.experiment = experiment
        self.device: torch.device = context.device
        # Fused optimizers came to the CPU in torch 2.4.
        self.fused: bool = self.device.type != "cpu" or torch.__version__ >= "2.4"
        self.recorder = graphs.recorder_for(self.device) if experiment.hparams.cuda_graphs else None
        self.graphs: Graphs | None = None
        self._is_last_part, self._ddp_is_unused = True, False
        self._steps_under_way: deque[Any] = deque()

    def place(self, network: M, channels_last: bool = True) -> M:
        """Put a network, with its first weights, on the device in the layout that it trains in."""
        dtype = torch.float64 if self.experiment.hparams.precision == "fp64" else torch.float32
        layout = torch.channels_last if channels_last else torch.contiguous_format
        network.to(self.device, dtype).to(memory_format=layout)
        if self.device.type == "cuda" and self.context.distributed.size > 1:
            # PyTorch's converter would drop the activation that timm keeps inside each norm.
            from timm.layers import convert_sync_batchnorm

            convert_sync_batchnorm(network)
        return network

    def compile(self, *modules: nn.Module, any_size: bool = False) -> None:
        """Make each a region, which is compiled in training if the plan says so."""
        for module in modules:
            compiler.make_region(module, any_size)

    def wrap(self, model: nn.Module) -> nn.Module:
        """`context.wrap_model`, with DDP set up for speed and for an exact resume."""
        # Unlike DDP's own first exchange, this one waits as long as another node's download takes.
        self.context.distributed.allgather(None)
        if torch.__version__ < "2.4":
            match_strides(_trainable(model))
        options = {_SYNC_BUFFERS: False, "gradient_as_bucket_view": True}
        with self._on_graph_stream():
            wrapped = harness.wrap_model(self.context, model, **options)
        if wrapped is not model and self.device.type == "cpu" and not self.recorder:
            _settle_buckets(wrapped, model)
        if wrapped is not model:
            self._ddp_is_unused = True
            wrapped.register_forward_pre_hook(lambda *_: setattr(self, "_ddp_is_unused", False))
        return wrapped

    def configure(
        self, network: nn.Module, workload: Workload, steps: int, earlier: Tuning | None
    ) -> None:
        distributed, hparams = self.context.distributed, self.experiment.hparams
        if self.device.type == "cuda":
            compiler.keep_triton_kernels(self.experiment.data.downloaded_path)
        topology = Topology(distributed.size, distributed.local_size, bool(self.recorder))
        own = tune(
            hparams, workload, measure(workload, network), self.device, topology, steps, earlier
        )
        # All slots must exchange gradients the same way.
        proposed = distributed.allgather(own)
        self.tuning = replace(
            min(proposed, key=lambda tuning: tuning.micro_batch_size),
            cuda_graphs=all(tuning.cuda_graphs for tuning in proposed),
        )
        self.scaler = torch.amp.GradScaler(
            self.device.type, enabled=self.tuning.precision == "fp16"
        )
        self.network = network
        self._constants = hold_constants(network)  # A graph reads them, whatever is loaded later.
        hardware.keep_freed_memory()  # Loader processes inherit it.
        if self.tuning.compile:
            compiler.keep_kernels(self.experiment.data.downloaded_path)
        self._must_try_compiling = self.tuning.compile and hparams.compile == "auto"
        if self.recorder and self.tuning.cuda_graphs:
            self._flat = FlatGradients(_trainable(network), distributed.size)
            self.graphs = Graphs(self.recorder, self._flat.buffer)
            self.update = ReplayedUpdate(self.recorder, self.context.optimizers, self._flat.buffer)
        elif self.tuning.compress_gradients:
            for model in self._ddp_models():
                model.register_comm_hook(self._sent_as(), exchange_bucket)

    def micro_batches(self, batch: B) -> Iterator[B]:
        """Equal parts of this slot's batch. Gradients are exchanged only during the last."""
        size = self.tuning.micro_batch_size
        with self._training():
            for start in range(0, len(batch) - size, size):
                self._is_last_part = False
                with self._unsynchronised():
                    yield batch[start : start + size]
            self._is_last_part = True
            with self._unsynchronised() if self.graphs else nullcontext():
                yield batch[-size:] if size < len(batch) else batch

    def autocast(self) -> AbstractContextManager[object]:
        return autocast(self.tuning.precision, self.device)

    def backpropagate(
        self, compute_losses: Callable[[B], Losses], part: B, changes: Sequence[Tensor] = ()
    ) -> Losses:
        """Add the gradient of the loss named `loss`, and return them all.

        `compute_losses` may be run again for a check, or be replayed as a CUDA graph. So it takes
        all that varies from `part`'s tensors, and `changes` lists the tensors that it writes to,
        beside the network's buffers.
        """

        def state() -> list[Tensor]:
            return [*self.network.buffers(), *changes]

        if self._must_try_compiling:
            self._try_compiling(partial(compute_losses, part), state())
        with self._compiled_regions():
            if self.graphs:
                work = partial(self._add_to_flat_gradients, compute_losses)
                losses = self.graphs.run(compute_losses, work, part, state)
                self._exchange(overlap=True)
                return losses
            losses = compute_losses(part)
            self.backward(losses["loss"])
        return losses

    def backward(self, loss: Tensor) -> None:
        """`loss` is the mean over a micro-batch."""
        if self.graphs:
            self._flat.attach()
        elif self._ddp_is_unused:
            raise UserError(
                "compute_losses must call self.model, and not self.network. Only self.model "
                "averages the gradients of all slots."
            )
        self.context.backward(self._scaled(loss))
        self._exchange(overlap=False)

    def step(self, lr: float, clip_grad_norm: float | None = None) -> None:
        """Step every wrapped optimizer at this learning rate."""
        update = partial(self._update, clip_grad_norm)
        if self.graphs:
            scale = (
                [self.scaler._scale, self.scaler._growth_tracker] if self.scaler._enabled else []
            )
            changes: list[Any] = [self._flat.buffer, *scale]
            self.update.run(update, lr, clip_grad_norm, changes)
        else:
            update(lr)
        if self.device.type == "cuda":
            self._steps_under_way.append(done := torch.cuda.Event(blocking=True))
            done.record()
            if len(self._steps_under_way) > _MOST_STEPS_AHEAD:
                self._steps_under_way.popleft().synchronize()

    def _update(self, clip_grad_norm: float | None, lr: float | Tensor) -> None:
        clip: Any = clip_grad_norm and partial(nn.utils.clip_grad_norm_, max_norm=clip_grad_norm)
        set_lr(self.context.optimizers, lr)
        if self.graphs:
            self._flat.attach()  # A `zero_grad` of the trial's own would have let them go.
        for optimizer in self.context.optimizers:
            if clip:
                self.scaler.unscale_(optimizer)
            self.context.step_optimizer(optimizer, clip, not self.graphs, self.scaler)
        self.scaler.update()
        if self.graphs:
            self._flat.buffer.zero_()

    def _exchange(self, overlap: bool) -> None:
        """Replaces DDP's all-reduce. A second call in one step does not change the mean."""
        if self.graphs and self._is_last_part and self.context.distributed.size > 1:
            self._flat.exchange(self._sent_as(), overlap)

    def _scaled(self, loss: Tensor) -> Tensor:
        share = self.tuning.micro_batch_size / self.tuning.per_slot_batch_size
        return self.scaler.scale(loss * share)

    def _add_to_flat_gradients(self, compute_losses: Callable[[B], Losses], part: B) -> Losses:
        assert self.recorder
        with self.recorder.with_second_stream():
            losses = compute_losses(part)
            self._flat.add_those_of(self._scaled(losses["loss"]))
        return {name: loss.detach() for name, loss in losses.items()}

    def _try_compiling(self, compute_losses: Callable[[], Losses], state: list[Tensor]) -> None:
        """Compile on a pass that trains nothing: DDP would not recover from a failure in one."""

        def outcome(compiled: bool) -> Outcome:
            with compiler.compiled_regions(compiled), self._unsynchronised(), restoring(state):
                loss = compute_losses()["loss"]
                weights = _trainable(self.network)
                gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
                return Outcome(
                    loss.detach(), torch.cat([gradient.flatten() for gradient in gradients])
                )

        self._must_try_compiling, began = False, time.monotonic()
        with self._on_graph_stream():
            expected = outcome(compiled=False)
            try:
                found = outcome(compiled=True)
                reason = expected.is_finite() and difference(found, expected, _COMPILED_TOLERANCE)
            except Exception as error:  # Dynamo, Inductor, Triton and the C compiler.
                reason = first_line(getattr(error, "inner_exception", error))
        reason = next(filter(None, self.context.distributed.allgather(reason)), None)
        self.tuning = replace(self.tuning, compile=not reason)
        if self.context.distributed.rank:
            return
        if reason:
            warn(f"training goes on without compiling, because the compiled pass failed: {reason}.")
        else:
            print(f"Compiled in {time.monotonic() - began:.0f} s.", flush=True)

    @contextmanager
    def _training(self) -> Iterator[None]:
        """Only training is compiled and tuned. Validation has too many rare shapes."""
        cudnn = torch.backends.cudnn
        before, cudnn.benchmark = cudnn.benchmark, self.tuning.tune_convolutions
        try:
            with self._compiled_regions():
                yield
        finally:
            cudnn.benchmark = before

    @contextmanager
    def _unsynchronised(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self._ddp_models():
                stack.enter_context(model.no_sync())
            yield

    def _compiled_regions(self) -> AbstractContextManager[None]:
        # `auto` is never the reason that a run fails.
        forgiving = self.experiment.hparams.compile == "auto"
        return compiler.compiled_regions(self.tuning.compile, forgiving)

    def _on_graph_stream(self) -> AbstractContextManager[None]:
        return self.recorder.on_stream() if self.recorder else nullcontext()

    def _ddp_models(self) -> list[DistributedDataParallel]:
        return [
            model for model in self.context.models if isinstance(model, DistributedDataParallel)
        ]

    def _sent_as(self) -> torch.dtype:
        if not self.tuning.compress_gradients:
            return next(self.network.parameters()).dtype
        # Unscaled gradients would underflow in float16.
        return torch.float16 if self.tuning.precision == "fp16" else torch.bfloat16


def _trainable(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _settle_buckets(ddp: nn.Module, model: nn.Module) -> None:
    """DDP regroups gradients after its first backward pass, so give it one that trains nothing.

    Otherwise the step after a resume would sum in another order, and differ in the last bits.
    """
    total = sum(weight.sum() for weight in _trainable(model))
    with mock.patch.object(ddp, "_run_ddp_forward", lambda: total):
        ddp().backward()
    model.zero_grad()
