"""A detector's `finetune.yaml` beside stock torchvision, given the same seconds of training.

The peer has a ResNet-18 from ImageNet, with torchvision's own anchors, heads and losses,
at 288 px, AdamW at 0.0002 and batch 2. It stops when the time is up.
"""

import json
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from torchvision.models.detection import FasterRCNN, RetinaNet
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

import detvis
from benchmarks import peers
from benchmarks.matches import ROOT, write_coco
from benchmarks.processes import in_new_process
from detvis.config.files import read_config
from detvis.nn.weights import read_pretrained
from detvis.settings import DetectionData
from detvis.sources import shapes
from detvis.sources.detection import load_detection
from detvis.tasks.detection.metrics import match, metrics_of

_MIXED_SIZES = ((320, 240), (640, 480), (400, 600), (900, 500), (512, 512))


class _TimeIsUp(Exception):
    pass


def stock_map(model: str, source: str, split: str, seconds: float) -> float:
    torch.manual_seed(0)
    splits = load_detection(DetectionData(source=source, validation_split=split))
    first_label = int(model == "faster_rcnn")
    top = (
        {}
        if first_label
        else {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(256, 256)}
    )
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, **top)
    backbone.body.load_state_dict(read_pretrained("timm/resnet18.a1_in1k", None), strict=False)
    kind = FasterRCNN if first_label else RetinaNet
    network = kind(backbone, len(splits.classes) + first_label, min_size=288).to(peers.DEVICE)
    optimizer: Any = torch.optim.AdamW([w for w in network.parameters() if w.requires_grad], 2e-4)
    deadline = time.perf_counter() + seconds

    def stop_in_time(*_: object) -> None:
        if time.perf_counter() > deadline:
            raise _TimeIsUp

    optimizer.register_step_post_hook(stop_in_time)
    with tempfile.TemporaryDirectory() as folder, suppress(_TimeIsUp), redirect_stdout(None):
        file = write_coco(splits.train, list(range(len(splits))), Path(folder, "train"))
        dataset = peers.Boxes(file, peers.Tricks(), first_label)
        peers.train_detector(network, optimizer, dataset, 2, peers.Tricks())
    truth, found = splits.validation, []
    with torch.no_grad():
        for item in range(len(truth)):
            (output,) = network.eval()([truth.read(item).permute(2, 0, 1).to(peers.DEVICE) / 255])
            columns = [output["boxes"], output["scores"], output["labels"] - first_label]
            found.append(np.column_stack([column.cpu() for column in columns]))
    return metrics_of(match(truth, found))["map"]


def our_maps(model: str, source: str, split: str, out: Path) -> tuple[float, float, float]:
    """On validation and on `split`, with the seconds of training alone."""
    result = detvis.train(ROOT / f"configs/{model}/finetune.yaml", {"data.source": source}, out=out)
    lines = [json.loads(text) for text in result.folder.metrics.read_text().splitlines()]
    training = [line for line in lines if line["split"] == "train"]
    steps = np.diff([0, *(line["batches"] for line in training)])
    batch = read_config(out / "config.yaml")["hyperparameters"]["global_batch_size"]
    seconds = float((batch * steps / [line["images_per_second"] for line in training]).sum())
    assert result.best
    return result.best["map"], detvis.evaluate(out, split=split).metrics["map"], seconds


@click.command(help=__doc__)
@click.argument("model", type=click.Choice(["retinanet", "faster_rcnn"]))
@click.option("--source", help="[default: generated large shapes in images of mixed sizes]")
@click.option("--split", default="validation", show_default=True, help="To compare on.")
@click.option("--out", type=Path, help="A run folder to keep, or one that has finished.")
def main(model: str, source: str | None, split: str, out: Path | None) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not source:
            source = f"{folder}/shapes"
            shapes.write_detection(Path(source), 60, 60, _MIXED_SIZES, sides=(0.35, 0.9))
        run = out or Path(folder, "run")
        validation, ours, seconds = in_new_process(our_maps, model, source, split, run)
        stock = in_new_process(stock_map, model, source, split, seconds)
    click.echo(
        f"RESULT {model}: validation map {validation:.3f}. After {seconds:.0f} s of training, "
        f"on {split}: detvis {ours:.3f}, stock {stock:.3f}"
    )


if __name__ == "__main__":
    main()
