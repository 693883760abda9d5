"""Training speed beside stock PyTorch: the same files, recipe, input size, batch and cores.

The first turn warms up and compiles. The figure is over the turns after it, from files on disk to
updated weights.
"""

import tempfile
from pathlib import Path

import click

from benchmarks import matches
from benchmarks.meters import convolution_rate
from benchmarks.peers import ON_GPU, machine
from benchmarks.processes import in_new_process
from benchmarks.race import Race, table


def compare(race: Race, turns: int) -> None:
    try:
        for label in list(race.waiting):
            lane = race.start(label)
            lane.warm_up = lane.contender.take(lane.warm_up_turn)
        for _ in range(turns):
            race.time_a_round()
        race.count_arithmetic()
    finally:
        race.stop()
    ceiling = in_new_process(convolution_rate)
    click.echo(f"\n{table(race.figures(ceiling))}\nCeiling: {ceiling / 1e9:.0f} GFLOP/s")


@click.command(help=__doc__)
@click.argument("models", nargs=-1, type=click.Choice(list(matches.TASKS)))
@click.option("--detection", default="shapes", show_default=True, help="A data.source.")
@click.option("--translation", default="shapes", show_default=True, help="Likewise.")
@click.option("--classification", default="shapes", show_default=True, help="A folder of photos.")
@click.option("--epochs", default=4, type=click.IntRange(min=2), show_default=True, help="Turns.")
@click.option("--compiled", is_flag=True, help="Also time compiled steps, on both sides.")
def main(models: tuple[str, ...], epochs: int, compiled: bool, **sources: str) -> None:
    click.echo(machine())
    scale = matches.gpu_scale("distributed") if ON_GPU else matches.CPU_SCALE
    for model in models or matches.TASKS:
        with tempfile.TemporaryDirectory() as folder:
            match = matches.make(model, sources[matches.TASKS[model]], Path(folder), scale)
            compare(Race(match, Path(folder), compiled), epochs - 1)


if __name__ == "__main__":
    main()
