"""A projection, not a measurement: the share of one GPU's speed that each of many would keep.

It takes the step times in FILES, which `benchmarks.gpu` wrote.
"""

import json
from pathlib import Path
from typing import NamedTuple

import click


class Traffic(NamedTuple):
    """In float32, as `benchmarks.exchanges` counts it."""

    megabytes: float
    # What is ready only when the backward pass ends, so that nothing hides its exchange.
    last_megabytes: float


class Cluster(NamedTuple):
    gpus: int
    gigabytes_a_second: float  # out of a node, or within it if there is one
    latency: float  # of an all-reduce, in seconds


TRAFFIC = {
    "retinanet": Traffic(150.8, 26),
    "faster_rcnn": Traffic(165.9, 26),
    "cyclegan": Traffic(113.1, 46),
    "classifier": Traffic(8.8, 8.8),
}
CLUSTERS = {
    "8 GPUs, NVLink": Cluster(8, 100, 0.0001),
    "64, 400 Gb/s RDMA": Cluster(64, 50, 0.0005),
    "64, 100 Gb/s RDMA": Cluster(64, 12.5, 0.0005),
    "64, 25 Gb/s TCP": Cluster(64, 3, 0.003),
}
_GPUS_A_NODE = 8
# From the first full bucket to the end of the backward pass.
_SHARE_THAT_HIDES = 0.5


def efficiency(traffic: Traffic, cluster: Cluster, step_seconds: float, overlap: bool) -> float:
    halved = 0.5 if cluster.gpus > _GPUS_A_NODE else 1  # `compress_gradients: auto`
    ring = 2 * (cluster.gpus - 1) / cluster.gpus
    whole, last = (
        halved * ring * megabytes / 1000 / cluster.gigabytes_a_second for megabytes in traffic
    )
    exposed = max(last, whole - _SHARE_THAT_HIDES * step_seconds) if overlap else whole
    return step_seconds / (step_seconds + exposed + cluster.latency)


def efficiencies(model: str, step_seconds: float, overlap: bool = True) -> dict[str, float]:
    return {
        name: efficiency(TRAFFIC[model], cluster, step_seconds, overlap)
        for name, cluster in CLUSTERS.items()
    }


@click.command(help=__doc__)
@click.argument("files", nargs=-1, type=Path, required=True)
@click.option("--overlap/--no-overlap", default=True, help="Graphs overlap from torch 2.8 on.")
def main(files: tuple[Path, ...], overlap: bool) -> None:
    rows = [
        (race["model"], label, race["batch"], lane["images_per_second"])
        for file in files
        for race in json.loads(file.read_text())["races"]
        for label, lane in race["lanes"].items()
        if label.startswith("detvis") and lane["images_per_second"]
    ]
    click.echo(" | ".join(["Model", "Images a GPU", "Step", *CLUSTERS]))
    for model, label, batch, rate in rows:
        shares = efficiencies(model, batch / rate, overlap).values()
        cells = [f"{model} ({label})", str(batch), f"{1000 * batch / rate:.0f} ms"]
        click.echo(" | ".join(cells + [f"{share:.0%}" for share in shares]))


if __name__ == "__main__":
    main()
