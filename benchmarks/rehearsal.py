"""Trains a tiny CycleGAN on many real gloo processes and on one, in fp64, and compares weights."""

import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import click
import torch
from torch import Tensor

import detvis
from detvis.nn.model_folder import read_model

CONFIG = Path(__file__).parent.parent / "configs/cyclegan/demo.yaml"
TOLERANCE = 1e-6


def trained_weights(slots: int, batch: int, **more: float) -> Tensor:
    hparams = {
        "global_batch_size": batch,
        "epochs": 2,
        "filters": 4,
        "n_residual_blocks": 1,
        **more,
    }
    keys: dict[str, object] = {f"hyperparameters.{key}": value for key, value in hparams.items()}
    keys |= {"hyperparameters.precision": "fp64", "data.img_height": 32, "data.img_width": 32}
    with tempfile.TemporaryDirectory() as out, redirect_stdout(None):
        latest = detvis.train(CONFIG, keys, slots=slots, out=out).folder.latest()
        assert latest
        weights = read_model(str(latest.path)).weights
        return torch.cat([weights[name].flatten() for name in sorted(weights)])


@click.command(help=__doc__)
@click.option("--slots", default=64, show_default=True)
def main(slots: int) -> None:
    untrained = trained_weights(1, slots, lr=1e-300, max_batches=1)
    result = trained_weights(1, slots)
    began = time.perf_counter()
    many = trained_weights(slots, slots)
    error = ((many - result).norm() / (result - untrained).norm()).item()
    seconds = time.perf_counter() - began
    click.echo(
        f"{slots} slots differ from 1 by {error:.1e} of the distance trained ({seconds:.0f} s)"
    )
    if not error < TOLERANCE:
        raise click.ClickException(f"That is more than {TOLERANCE:g}.")


if __name__ == "__main__":
    main()
