"""What each special case for a CPU gains on a whole training step."""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import click
import torch.nn.functional as F

from benchmarks import matches, race
from benchmarks.turns import Contender, Tick, Turn

_NORM = "tasks.translation.layers.InstanceNorm"
# The model, and the patch that turns the case off.
_CASES = {
    "freed memory is kept": ("classifier", "system.hardware.keep_freed_memory", int),
    "strided depthwise layers": ("classifier", "nn.convolutions._StridedGroups.apply", None),
    "instance norm": ("cyclegan", f"{_NORM}._standardised", staticmethod(F.instance_norm)),
}
_ROUNDS = 4


def _train(match: matches.Match, off: str | None, out: Path, tick: Tick) -> None:
    if off:
        _, name, replacement = _CASES[off]
        mock.patch(f"detvis.{name}", replacement).start()
    race.run_detvis(match, {"compile": False, "precision": "bf16"}, out, tick)


@click.command(help=__doc__)
def main() -> None:
    for case, (model, *_) in _CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            match = matches.make(model, "shapes", Path(folder), matches.CPU_SCALE)
            loops = (partial(_train, match, off, Path(folder, str(off))) for off in (None, case))
            lanes, turn = list(map(Contender, loops)), Turn(match.steps)
            rounds = [[lane.take(turn) or {} for lane in lanes] for _ in range(1 + _ROUNDS)][1:]
            for lane in lanes:
                lane.stop()
        on, off = (sum(turn["seconds"] for turn in turns) for turns in zip(*rounds, strict=True))
        click.echo(f"{case}: {off / on:.2f}x")


if __name__ == "__main__":
    main()
