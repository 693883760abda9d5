"""Run the PARTS, by default all. Each ends in time, and writes its results after any failure.

\b
tests     the tests that need a GPU
speed     training speed against stock loops, at the per-slot batches of distributed.yaml
speed-64  the same at those of 64-gpus.yaml
learning  the full networks learn, with a stop and a resume

With no GPU it rehearses on the CPU, at small sizes.
"""

import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import click

from benchmarks.gpu import checks, learning, speed
from benchmarks.gpu.sitting import Sitting
from benchmarks.matches import ROOT, TASKS
from benchmarks.peers import ON_GPU, machine
from detvis.config.files import parse_overrides

_PARTS = ("tests", "speed", "speed-64", "learning")
_DATA = (ROOT / ".kit" / "data", ROOT.parent / "shared" / "data")


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(_PARTS))
@click.option("--model", "models", multiple=True, type=click.Choice(list(TASKS)), help="Or all.")
@click.option("--data", type=Path, help="Data sets by name. Generated shapes replace missing ones.")
@click.option("--out", type=Path, default="runs/gpu", show_default=True)
@click.option("--minutes", default=7.5, show_default=True, help="For each part.")
@click.option(
    "--compiled/--eager", default=ON_GPU, help="With compiled lanes.  [default: on a GPU]"
)
@click.option("--set", "assignments", multiple=True, metavar="KEY=VALUE", help="For `learning`.")
def main(
    parts: tuple[str, ...],
    models: tuple[str, ...],
    data: Path | None,
    out: Path,
    minutes: float,
    compiled: bool,
    assignments: tuple[str, ...],
) -> None:
    runs = {
        "tests": checks.run,
        "speed": partial(speed.run, recipe="distributed", compiled=compiled),
        "speed-64": partial(speed.run, recipe="64-gpus", compiled=compiled),
        "learning": partial(learning.run, overrides=parse_overrides(assignments)),
    }
    data = data or next(filter(Path.is_dir, _DATA), _DATA[0])
    out.mkdir(parents=True, exist_ok=True)
    failed = False
    for part in parts or _PARTS:
        click.echo(f"\n== {part} on {machine()}")
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            deadline = began + 60 * minutes
            sitting = Sitting(part, models or list(TASKS), data, out, Path(scratch), deadline)
            with sitting.attempt(part):
                runs[part](sitting)  # type: ignore[operator]
        for failure in sitting.failures:
            click.echo(f"FAILED {failure[-1000:]}")
        click.echo(f"{time.monotonic() - began:.0f} s. Wrote {sitting.file('.json')}")
        failed |= bool(sitting.failures)
    sys.exit(failed)


if __name__ == "__main__":
    main()
