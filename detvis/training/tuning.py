"""What `auto` means for precision, compilation, the micro-batch and the exchange of gradients.

The choices depend on counts and never on timings, so that one command makes one plan.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from detvis.errors import SIZE_KEYS, UserError
from detvis.nn.precision import Precision, resumed_precision
from detvis.settings import Hyperparameters
from detvis.system import hardware

# What a CPU slot holds beyond the libraries, which all slots share.
_PROCESS_BYTES = 250_000_000

# Losses, gradients in flight and fragmentation come on top of what the forward pass keeps.
_MEMORY_HEADROOM = 2.5
# Weights, gradients, two moments and DDP's buckets.
_COPIES_OF_WEIGHTS = 5
_SHARE_FOR_A_PROBE = 0.6

# Cautious estimates, so that a run near the line stays eager.
_COMPILE_SECONDS = 300
_COMPILED_SAVING = 0.2
_GPU_FLOPS = 150e12
_LEAST_STEP_SECONDS = 0.03
_LEAST_REPLAY_SECONDS = 0.003
# cuDNN's trial of every kernel takes seconds for each shape, and saves a few percent.
_STEPS_TO_REPAY_TUNING = 5000


@dataclass(frozen=True)
class Tuning:
    device_type: str
    per_slot_batch_size: int
    precision: Precision
    compile: bool
    micro_batch_size: int
    cuda_graphs: bool = False
    compress_gradients: bool = False
    tune_convolutions: bool = False


class Topology(NamedTuple):
    """The slots that a run has."""

    slots: int = 1
    slots_on_node: int = 1
    can_capture: bool = False  # CUDA graphs


@dataclass(frozen=True)
class Workload:
    """A trial's training step, as far as it takes to size it."""

    # Runs the forward pass on small uint8 images [N, H, W, 3]. With none, `auto` splits no batch.
    probe: Callable[[Tensor], object] = lambda _: None
    # Every height and width that training uses.
    shapes: Collection[tuple[int, int]] = ((32, 32),)
    # Batch norm mixes the samples of a batch, so splitting one changes the result.
    splits_exactly: bool = True
    probe_size: tuple[int, int] = (64, 64)
    # What a sample keeps beyond the probe, at the largest shape.
    extra_bytes: int = 0
    # Whether its passes go through `Stepper.backpropagate`, and keep to what that asks.
    can_replay: bool = False
    # Not if `norms` already fuses all that is between its convolutions.
    gains_by_compiling: bool = True


@dataclass(frozen=True)
class Cost:
    state_bytes: int
    # Of one sample: what its forward pass keeps at the largest shape, and a step at the mean shape.
    activation_bytes: float
    step_flops: float


def measure(workload: Workload, network: torch.nn.Module) -> Cost:
    network.eval()  # The probe must not move batch norm's statistics.
    images = next(network.parameters()).new_zeros(2, *workload.probe_size, 3, dtype=torch.uint8)
    with FlopCounterMode(display=False) as counter:
        single = _kept_bytes(workload.probe, images[:1])
    two = _kept_bytes(workload.probe, images)
    network.train()
    scales = [math.prod(shape) / math.prod(workload.probe_size) for shape in workload.shapes]
    return Cost(
        state_bytes=state_bytes(network),
        activation_bytes=(two - single) * max(scales) + workload.extra_bytes,
        step_flops=3 * counter.get_total_flops() * fmean(scales),
    )


def _kept_bytes(probe: Callable[[Tensor], object], images: Tensor) -> int:
    storages: dict[int, torch.UntypedStorage] = {}
    total_bytes, max_bytes = 0, _SHARE_FOR_A_PROBE * hardware.host_memory()

    def keep(tensor: Tensor) -> None:
        nonlocal total_bytes
        if id(storage := tensor.untyped_storage()) not in storages:
            storages[id(storage)] = storage
            total_bytes += storage.nbytes()
        # A GPU raises an error when it is full. On a CPU, the system kills us silently.
        if images.is_cpu and total_bytes > max_bytes:
            raise MemoryError("the input size is too large for even two images")

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
        probe(images)
    return total_bytes


def tune(
    hparams: Hyperparameters,
    workload: Workload,
    cost: Cost,
    device: torch.device,
    topology: Topology,
    steps: int,
    earlier: Tuning | None,
) -> Tuning:
    """`earlier` is what a resumed run used. It stays in force where this hardware allows."""
    per_slot_batch_size = hparams.global_batch_size // topology.slots
    precision = hparams.precision
    if precision == "auto":
        precision = resumed_precision(earlier.precision if earlier else None, device)
    if earlier and earlier.device_type != device.type:
        earlier = None

    compile_ = hparams.compile
    if compile_ == "auto":
        flops = cost.step_flops * hparams.global_batch_size
        wanted = earlier.compile if earlier else _is_worth_compiling(device, flops, steps, workload)
        compile_ = wanted and hardware.can_compile(device)
    elif compile_ and not hardware.can_compile(device):
        raise UserError(
            "hyperparameters.compile needs a C++ compiler and Python's headers, and on a GPU also "
            "Triton. Install them, or set it to auto."
        )

    compress = hparams.compress_gradients
    if compress == "auto":  # Within a node, the exchange is too quick to matter.
        in_16_bits = device.type == "cuda" and precision in ("bf16", "fp16")
        compress = in_16_bits and topology.slots > topology.slots_on_node

    limit = hparams.micro_batch_size
    fitting = _samples_that_fit(cost, precision, device, topology.slots_on_node)
    # Graphs keep their memory, and a plain pass needs as much again.
    fitting_graphs = fitting // 2
    # Batch norm across slots exchanges its statistics in the middle of a pass.
    cuda_graphs = topology.can_capture and (workload.splits_exactly or topology.slots == 1)
    if cuda_graphs and hparams.cuda_graphs is True:
        fitting = max(1, fitting_graphs)
    if limit == "auto":
        limit = fitting if workload.splits_exactly else per_slot_batch_size
        if earlier and earlier.per_slot_batch_size == per_slot_batch_size:
            limit = min(limit, earlier.micro_batch_size)
    # Equal parts keep one shape to compile, and one weight for each part's loss.
    sizes = range(1, min(limit, per_slot_batch_size) + 1)
    micro_batch_size = max(size for size in sizes if per_slot_batch_size % size == 0)
    _require_room(cost, workload, device, precision, per_slot_batch_size, micro_batch_size)
    if hparams.cuda_graphs == "auto":
        cuda_graphs &= workload.can_replay and micro_batch_size <= fitting_graphs
    passes = steps * per_slot_batch_size // micro_batch_size
    return Tuning(
        device.type,
        per_slot_batch_size,
        precision,
        compile_,
        micro_batch_size,
        cuda_graphs,
        compress_gradients=compress and topology.slots > 1,
        tune_convolutions=passes >= _STEPS_TO_REPAY_TUNING * len(workload.shapes),
    )


def _require_room(
    cost: Cost,
    workload: Workload,
    device: torch.device,
    precision: Precision,
    batch: int,
    part: int,
) -> None:
    """By the least that a step can need. The system would end such a run with no message."""
    # The decoded images, and their copy in one tensor.
    needed: float = 2 * 3 * batch * max(map(math.prod, workload.shapes))
    advice = ".global_batch_size"
    if device.type == "cpu" and needed < hardware.host_memory():
        needed += cost.state_bytes + part * _sample_bytes(cost, precision)
        advice = ".micro_batch_size" if part > 1 else ""
    if needed > hardware.host_memory():
        raise UserError(
            f"A step needs at least {needed / 1e9:.0f} GB of memory, and this machine has "
            f"{hardware.host_memory() / 1e9:.0f}. Set a smaller "
            + (f"hyperparameters{advice}, or a smaller " if advice else "")
            + f"input size ({SIZE_KEYS})."
        )


def _sample_bytes(cost: Cost, precision: Precision) -> float:
    # The probe ran without autocast.
    return cost.activation_bytes * (0.7 if precision in ("bf16", "fp16") else 1)


def _samples_that_fit(
    cost: Cost, precision: Precision, device: torch.device, slots_on_node: int
) -> int:
    per_sample = _sample_bytes(cost, precision)
    if device.type == "cuda":
        room = hardware.free_gpu_memory(device) - cost.state_bytes
    else:
        require_host_memory(slots_on_node, cost.state_bytes + per_sample)
        room = hardware.host_memory() // slots_on_node - _PROCESS_BYTES - cost.state_bytes
    return max(1, int(room / max(1, per_sample * _MEMORY_HEADROOM)))


def state_bytes(network: torch.nn.Module) -> int:
    return _COPIES_OF_WEIGHTS * sum(weight.nbytes for weight in network.parameters())


def require_host_memory(slots: int, bytes_each: float) -> None:
    """Refuse several CPU slots that cannot fit. A single one is free to try."""
    needed, memory = slots * (_PROCESS_BYTES + bytes_each), hardware.host_memory()
    if slots > 1 and needed > memory:
        raise UserError(
            f"{slots} CPU slots need at least {needed / 1e9:.0f} GB of memory, and this machine "
            f"has {memory / 1e9:.0f}. Add --slots 1, which trains the same model."
        )


def _is_worth_compiling(
    device: torch.device, step_flops: float, steps: int, workload: Workload
) -> bool:
    """Whether compiling takes less time than it would save if one GPU did all the work.

    More slots do not turn it off: the kernels are cached for every restart, trial and later run.
    """
    # On a CPU, compiled steps measure no faster than eager ones.
    if device.type != "cuda" or not workload.gains_by_compiling:
        return False
    least = _LEAST_REPLAY_SECONDS if workload.can_replay else _LEAST_STEP_SECONDS
    step_seconds = max(step_flops / _GPU_FLOPS, least)
    return _COMPILED_SAVING * step_seconds * steps > _COMPILE_SECONDS
