"""One match between detvis and the stock loops, and the figures that come of it."""

import re
import statistics
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

import detvis
from benchmarks import meters
from benchmarks.matches import Match, as_keys
from benchmarks.meters import Reading
from benchmarks.peers import DEVICE, ON_GPU, Tricks
from benchmarks.turns import Contender, Loop, Tick, Turn
from detvis.nn import compiler
from detvis.nn.precision import fastest_precision
from detvis.runtime.stepper import Stepper

TUTORIAL, TUNED = "tutorial", "stock"
# About a full recipe's length, by which `auto` goes.
_STEPS = 100_000
# A graph is trusted from a shape's third pass, and a detector has dozens of shapes.
_STEPS_TO_CAPTURE = 400
# A detector's graphs keep their memory between turns, and all lanes share 80 GB.
_MOST_BATCH_OF_TWO_LANES = 4


def is_ours(label: str) -> bool:
    return label.startswith("detvis")


def warm_up_steps(match: Match, ours: bool) -> int:
    captures = ours and ON_GPU and not match.has_one_shape
    return max(match.warm_up, _STEPS_TO_CAPTURE) if captures else match.warm_up


def run_peer(match: Match, tricks: Tricks, tick: Tick) -> None:
    torch.manual_seed(0)
    if tricks.compile:
        compiler.keep_kernels(None)
    optimizers: list[object] = []

    def on_step(optimizer: object, *_: Any) -> None:
        optimizers[:] = optimizers or [optimizer]
        if optimizer is optimizers[0]:
            tick()

    register_optimizer_step_post_hook(on_step)
    match.peer(tricks._replace(first_step=warm_up_steps(match, True) - match.warm_up))


def run_detvis(match: Match, options: dict[str, object], out: Path, tick: Tick) -> None:
    epochs = _STEPS * match.batch / match.images
    keys = match.overrides | {"data.sample_interval": 0, "data.downloaded_path": None}
    keys |= as_keys(epochs=epochs, validate_every=epochs, checkpoint_every=epochs, **options)
    # The other contenders take memory too, which must not split the batch or turn graphs off.
    keys |= as_keys(global_batch_size=match.batch, micro_batch_size=match.batch, cuda_graphs=ON_GPU)

    def step(*arguments: Any, plain: Any = Stepper.step) -> None:
        plain(*arguments)
        tick()

    with mock.patch.object(Stepper, "step", step):
        detvis.train(match.config, keys, out=out)


def entrants(match: Match, folder: Path, compiled: bool) -> dict[str, Loop]:
    # Emulated bfloat16 is several times slower than float32, so nobody would keep it on.
    plain = Tricks(practised=True, bf16=fastest_precision(DEVICE) == "bf16")
    tuned = plain._replace(channels_last=True)
    stock = {TUTORIAL: Tricks(), TUNED: tuned}
    if not ON_GPU or match.model == "cyclegan":  # Instance norm copies channels_last maps.
        stock["stock, NCHW"] = plain
    ours: dict[str, dict[str, object]] = {"detvis": {"compile": False}}
    if compiled:
        graphs = ON_GPU and match.has_one_shape
        label = "stock, compiled" + ", graphs" * graphs
        stock[label] = tuned._replace(compile=True, cuda_graphs=graphs)
    if compiled and not (ON_GPU and match.has_one_shape):  # Where `auto` compiles a full recipe.
        ours["detvis, compiled"] = {"compile": "auto" if ON_GPU else True}
        if ON_GPU and match.batch > _MOST_BATCH_OF_TWO_LANES:
            del ours["detvis"]
    loops: dict[str, Loop]
    loops = {label: partial(run_peer, match, tricks) for label, tricks in stock.items()}
    return loops | {
        label: partial(run_detvis, match, options, folder / label)
        for label, options in ours.items()
    }


@dataclass
class Lane:
    """A contender, and what has been read of it."""

    contender: Contender
    warm_up_turn: Turn
    warm_up: Reading | None = None
    turns: list[Reading] = field(default_factory=list)
    kernels: Reading | None = None


class Race:
    def __init__(self, match: Match, folder: Path, compiled: bool) -> None:
        self.match = match
        self.waiting = entrants(match, folder, compiled)
        self.lanes: dict[str, Lane] = {}
        self.flops: float | None = None  # of an image

    def start(self, label: str) -> Lane:
        steps = warm_up_steps(self.match, is_ours(label))
        self.lanes[label] = Lane(Contender(self.waiting.pop(label)), Turn(steps))
        return self.lanes[label]

    def time_a_round(self, deadline: float | None = None) -> None:
        for lane in self.lanes.values():
            if reading := lane.contender.take(Turn(self.match.steps, self.match.lead_in), deadline):
                lane.turns.append(reading)

    def count_arithmetic(self, deadline: float | None = None) -> None:
        """The stock network's. It takes a few epochs of a detector to meet every scale."""
        steps = 1 if self.match.has_one_shape else min(16, 2 * self.match.steps)
        turn = Turn(steps, meter=meters.arithmetic)
        if reading := self.lanes[TUNED].contender.take(turn, deadline):
            self.flops = reading["flops"] / steps / self.match.batch

    def profile(self, steps: int, deadline: float | None = None) -> None:
        """The fastest on each side."""
        for label in filter(None, (self.fastest(ours=True), self.fastest(ours=False))):
            turn = Turn(steps, self.match.lead_in, meters.kernels)
            if reading := self.lanes[label].contender.take(turn, deadline):
                self.lanes[label].kernels = reading | {"steps": steps}

    def stop(self) -> None:
        for lane in self.lanes.values():
            lane.contender.stop()

    def rate(self, label: str | None) -> float | None:
        """Images a second, over all turns: turns differ in their scales, alike for all lanes."""
        turns = self.lanes[label].turns if label in self.lanes else []
        images = self.match.steps * self.match.batch
        return images / statistics.fmean(turn["seconds"] for turn in turns) if turns else None

    def fastest(self, ours: bool) -> str | None:
        side = [label for label in self.lanes if is_ours(label) == ours]
        return max(filter(self.rate, side), key=lambda label: self.rate(label) or 0, default=None)

    def figures(self, ceiling: float | None) -> dict[str, Any]:
        best = self.fastest(ours=False)
        return {
            "model": self.match.model,
            "name": self.match.name,
            "batch": self.match.batch,
            "best_stock": best,
            "flops_an_image": self.flops,
            "lanes": {label: self._of_lane(label, best, ceiling) for label in self.lanes},
        }

    def _of_lane(self, label: str, best: str | None, ceiling: float | None) -> dict[str, Any]:
        lane, rate = self.lanes[label], self.rate(label)
        output = lane.contender.output().splitlines()

        def ratio(other: float | None) -> float | None:
            return rate / other if rate and other else None

        return {
            "images_per_second": rate,
            "over_tutorial": ratio(self.rate(TUTORIAL)),
            "over_best_stock": ratio(self.rate(best)),
            "share_of_ceiling": ratio(ceiling / self.flops if ceiling and self.flops else None),
            "peak_gigabytes": lane.turns[-1]["peak_bytes"] / 1e9 if lane.turns else None,
            "warm_up_seconds": lane.warm_up and lane.warm_up["seconds"],
            "turn_seconds": [turn["seconds"] for turn in lane.turns],
            # A lane that fell back is not what its label says.
            "warnings": [found[0] for line in output if (found := _FELL_BACK.search(line))],
            "error": lane.contender.error,
            "last_output": output[-30:] if lane.contender.error else [],
        }


_FELL_BACK = re.compile("Warning: (training goes on without|the fast).*")
_COLUMNS = {
    "images_per_second": ("images/s", "{:.4g}"),
    "over_tutorial": ("/ tutorial", "{:.2f}x"),
    "over_best_stock": ("/ best stock", "{:.2f}x"),
    "share_of_ceiling": ("of ceiling", "{:.0%}"),
    "peak_gigabytes": ("peak GB", "{:.1f}"),
    "warm_up_seconds": ("warm-up s", "{:.0f}"),
}


def table(figures: dict[str, Any]) -> str:
    lines = [figures["name"], " " * 26 + "".join(f"{title:>13}" for title, _ in _COLUMNS.values())]
    for label, lane in figures["lanes"].items():
        cells = (
            form.format(lane[key]) if lane[key] else "-" for key, (_, form) in _COLUMNS.items()
        )
        remarks = filter(None, [lane["error"], *lane["warnings"]])
        lines.append(
            "  ".join([f"{label:<26}" + "".join(f"{cell:>13}" for cell in cells), *remarks])
        )
    return "\n".join(lines)
