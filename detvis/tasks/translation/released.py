"""Generator files in the layout that the CycleGAN paper's authors released."""

import re
from pathlib import Path

from detvis.errors import UserError
from detvis.nn.weights import Weights, read_pretrained
from detvis.tasks.translation.models import CycleGANArchitecture

# Their training code saves `latest_net_G_A.pth`, from A to B, beside `latest_net_G_B.pth`.
_PAIRED_NAME = re.compile(r"(.*G_)([AB])(\.\w+)")
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def is_generator_file(location: str) -> bool:
    path = Path(location).expanduser()
    return path.is_file() and not path.with_name("model.json").exists()


def get_direction(file: Path) -> str:
    """A file with no `G_B` in its name translates from A to B."""
    paired = _PAIRED_NAME.fullmatch(file.name)
    return "BA" if paired and paired[2] == "B" else "AB"


def read_generators(file: Path) -> tuple[CycleGANArchitecture, Weights]:
    """Read `file`, and the generator of the other direction if it is in the same directory."""
    files = {"AB": file}
    if paired := _PAIRED_NAME.fullmatch(file.name):
        both = {way: file.with_name(paired[1] + way[0] + paired[3]) for way in ("AB", "BA")}
        files = {way: path for way, path in both.items() if path.is_file()}
    weights: Weights = {}
    for way, path in files.items():
        own = _read(path)
        weights |= {f"generators.G_{way}.{name}": value for name, value in own.items()}
    filters, channels = own["model.1.weight"].shape[:2]
    blocks = sum(name.endswith("block.1.weight") for name in own)
    post = any(".block." in name for name in own)
    return CycleGANArchitecture("post" if post else "paper", channels, blocks, filters), weights


def _read(file: Path) -> Weights:
    advice = "Give a run folder, a checkpoint, a model folder or a CycleGAN generator's file."
    weights = {
        # Dropout, where it was trained with, stands before a block's second convolution.
        name.removeprefix("module.").replace("conv_block.6.", "conv_block.5."): value
        for name, value in read_pretrained(str(file), None, advice).items()
        if not name.endswith(_STATISTICS)
    }
    if "model.1.weight" not in weights or weights["model.1.weight"].shape[2:] != (7, 7):
        raise UserError(f"{file} is not a CycleGAN generator with residual blocks. {advice}")
    if "model.2.weight" in weights:
        raise UserError(f"{file} is a generator with learnt norms. Only instance norm can be read.")
    return weights
