"""Forward and backward passes as CUDA graphs: one launch in place of a thousand.

Each shape of batch is captured after its first pass. At its second, on other images, the replay is
compared with the plain pass. From the third on it is replayed, with a check now and then. The
exchange of gradients stays outside, so a slot that falls back is still in step with the rest.
"""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from detvis.errors import first_line, warn
from detvis.nn.streams import second_stream
from detvis.runtime.parity import Outcome, Tolerance, difference, restoring
from detvis.training.batches import Batch

B = TypeVar("B", bound=Batch)
Losses = dict[str, Tensor]

# The kernels are the same. Some of the backward pass add in any order, and in 16 bits.
_TOLERANCE = Tolerance(loss=1e-3, gradient=0.05)
# A Python value that a graph holds constant may change late in a run. The interval counts passes,
# which are equal on all ranks: a check on one rank blocks the others in the all-reduce.
PASSES_BETWEEN_CHECKS = 2000


class Recorder:
    """All calls to CUDA, so that tests can replace them."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.second = torch.cuda.Stream(device), torch.cuda.Stream(device)
        # Graphs run one at a time, and their results are copied at once, so they share memory.
        self.pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def on_stream(self) -> Iterator[None]:
        """The default stream cannot be captured, and autograd returns to where a node was made."""
        outer = torch.cuda.current_stream(self.stream.device)
        self.stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            outer.wait_stream(self.stream)

    def with_second_stream(self) -> AbstractContextManager[None]:
        return second_stream(self.second)

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """The same kernels on one stream, where they cannot race."""
        second, self.second = self.second, self.stream
        try:
            yield
        finally:
            self.second = second

    def record(self, work: Callable[[], Losses]) -> tuple[Callable[[], None], Losses]:
        """Runs nothing. Returns the way to replay `work`, and the tensors that a replay fills."""
        graph, mode = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            # A wait then raises before it reaches CUDA, where it would spoil the stream.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # That it is a prototype.
                torch.cuda.set_sync_debug_mode("error")
            try:
                return graph.replay, work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)


def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


@dataclass
class _Graph:
    replay: Callable[[], None]
    losses: Losses
    is_trusted: bool = False


class Graphs:
    def __init__(self, recorder: Recorder, gradient: Tensor) -> None:
        """`gradient` is the flat buffer that passes add to."""
        self.recorder = recorder
        self.gradient = gradient
        self.graphs: dict[Hashable, _Graph] = {}
        self.inputs: dict[Hashable, Tensor] = {}
        self.pass_count = 0
        self.replays = 0
        self.is_off = False

    def run(
        self,
        name: Hashable,
        work: Callable[[B], Losses],
        batch: B,
        state: Callable[[], Sequence[Tensor]],
    ) -> Losses:
        """`work` changes nothing but the gradient and `state`, and reads only `batch`'s tensors."""
        self.pass_count += 1
        with self.recorder.on_stream():
            if self.is_off:
                return work(batch)
            batch, shapes = self._in_place(batch)
            graph = self.graphs.get((name, shapes))
            if graph is None:
                losses = work(batch)  # It also builds and tunes the kernels.
                try:
                    self.graphs[name, shapes] = _Graph(*self.recorder.record(lambda: work(batch)))
                except RuntimeError as error:
                    self._turn_off(f"a pass cannot be captured: {first_line(error)}")
                return losses
            if not graph.is_trusted or self.pass_count % PASSES_BETWEEN_CHECKS == 0:
                return self._check(graph, lambda: work(batch), state())
            graph.replay()
            self.replays += 1
            return {key: loss.clone() for key, loss in graph.losses.items()}

    def _in_place(self, batch: B) -> tuple[B, Hashable]:
        """The batch, copied to where graphs of its shapes read."""
        shapes = []

        def placed(name: Hashable, tensor: Tensor) -> Tensor:
            shapes.append(tensor.shape)
            if (key := (name, tensor.shape)) not in self.inputs:
                self.inputs[key] = torch.empty_like(tensor)
            return self.inputs[key].copy_(tensor)

        return batch.map(placed), tuple(shapes)

    def _check(self, graph: _Graph, work: Callable[[], Losses], state: Sequence[Tensor]) -> Losses:
        before = self.gradient.clone()
        with restoring([self.gradient, *state]):
            graph.replay()
            replayed = Outcome(graph.losses["loss"].clone(), self.gradient - before)
        with self.recorder.in_order():
            losses = work()
        expected = Outcome(losses["loss"], self.gradient - before)
        if expected.is_finite():  # fp16 overflows until its scale has come down.
            if reason := difference(replayed, expected, _TOLERANCE):
                self._turn_off(f"a replay differs from the plain pass: {reason}")
            graph.is_trusted = not reason
        return losses

    def _turn_off(self, reason: str) -> None:
        warn(f"training goes on without CUDA graphs, because {reason}.")
        self.is_off = True
        self.graphs.clear()
        self.inputs.clear()
