"""Counts what two slots exchange in one step of each full-size model, from PyTorch's profiler."""

import math
import tempfile
from dataclasses import replace
from typing import Any

import click
import torch

import model_def
from benchmarks.matches import ROOT, WITHOUT_KID
from detvis.commands.train import prepare
from detvis.runtime.local.slots import run_slots


class Counting:
    context: Any

    def train_batch(self, batch: Any, epoch_idx: int, batch_idx: int) -> Any:
        with torch.profiler.profile(record_shapes=True) as profile:
            metrics = super().train_batch(batch, epoch_idx, batch_idx)  # type: ignore[misc]
        if batch_idx == 1 and self.context.distributed.rank == 0:
            exchanges = [event for event in profile.events() if event.name.startswith("gloo:")]
            megabytes = sum(4 * math.prod(exchange.input_shapes[0]) for exchange in exchanges) / 1e6
            names = ", ".join(sorted({exchange.name for exchange in exchanges}))
            click.echo(f"RESULT {len(exchanges)} exchanges ({names}), {megabytes:.1f} MB")
        return metrics


class RetinaNet(Counting, model_def.RetinaNetTrial):
    pass


class FasterRCNN(Counting, model_def.FasterRCNNTrial):
    pass


class Classifier(Counting, model_def.ClassifierTrial):
    pass


class CycleGAN(Counting, model_def.CycleGANTrial):
    pass


@click.command(help=__doc__)
@click.option("--detection", default="coco2017", show_default=True, help="It sets the class count.")
def main(detection: str) -> None:
    # Gradients are as large for small images as for large ones.
    small = {"hyperparameters.min_size": 64, "data.source": detection}
    tiny = {"data.img_height": 32, "data.img_width": 32, "data.source": "shapes"}
    common = {"hyperparameters.global_batch_size": 4, "hyperparameters.max_batches": 2}
    common |= {"hyperparameters.micro_batch_size": 1}
    for trial, config, keys in (
        ("RetinaNet", "const.yaml", small),
        ("FasterRCNN", "configs/faster_rcnn/const.yaml", small),
        (
            "CycleGAN",
            "configs/cyclegan/const.yaml",
            tiny | WITHOUT_KID,
        ),
        ("Classifier", "configs/classifier/const.yaml", {"data.source": "shapes"}),
    ):
        with tempfile.TemporaryDirectory() as out:
            job = prepare(ROOT / config, keys | common | {"data.downloaded_path": None}, 2, out)
            with job.folder.claim():
                run_slots(replace(job, spec=f"benchmarks.exchanges:{trial}", use_gpu=False))


if __name__ == "__main__":
    main()
