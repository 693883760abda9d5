"""The checkpoints in a run folder: which are the run's own, and which are whole."""

import json
import pickletools
import re
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from detvis.system.files import json_object
from detvis.system.model_files import DESCRIPTION_FILE, WEIGHTS_FILE

METADATA_FILE = "metadata.json"
# What every checkpoint has. Its metadata also lists the files of a trial's own callbacks.
_CONTENTS = ("state_dict.pth", "trial_state.pkl", "load_data.json", "code", "model")
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Checkpoint(NamedTuple):
    steps: int
    path: Path


def metadata_of(folder: Path) -> dict[str, Any]:
    """Determined writes this file last."""
    return json_object(folder / METADATA_FILE)


def checkpoint_folders(parent: Path) -> list[Path]:
    """Whole or not. A user's copy has another name."""
    found = sorted(parent.glob("*"))
    return [
        path
        for path in found
        if UUID.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
    ]


def can_resume(folder: Path) -> bool:
    with suppress(OSError, ValueError):
        list(pickletools.genops((folder / "trial_state.pkl").read_bytes()))
        has_description = bool(json_object(folder / "model" / DESCRIPTION_FILE))
        return has_description and zipfile.is_zipfile(folder / "state_dict.pth")
    return False


def has_whole_weights(model: Path) -> bool:
    """A safetensors file starts with the places of its tensors. Its library would import torch."""
    with (
        suppress(OSError, ValueError, LookupError),
        (model / WEIGHTS_FILE).open("rb") as file,
    ):
        size = file.seek(0, 2)
        file.seek(0)
        length = min(int.from_bytes(file.read(8), "little"), size)
        places = json.loads(file.read(length)).values()
        return bool(8 + length + max(entry["data_offsets"][1] for entry in places) == size)
    return False


def remove_checkpoint(folder: Path) -> None:
    """Files that a user has put in it stay."""
    ours = {*_CONTENTS, *metadata_of(folder).get("files", ())}
    (folder / METADATA_FILE).unlink(missing_ok=True)
    for path in folder.iterdir():
        if path.name in ours:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    with suppress(OSError):
        folder.rmdir()
