"""The files of a model directory, and their atomic replacement. This module imports no torch.

Weights and description are staged under other names, and the rename of the weights commits both:
from then on readers take the staged description. A user's files in the directory are untouched.
"""

from pathlib import Path

from detvis.system.files import flush_to_disk, write_atomically

WEIGHTS_FILE = "model.safetensors"
DESCRIPTION_FILE = "model.json"
INDEX_FILE = "image_index.npy"

_STAGED_WEIGHTS, _STAGED_DESCRIPTION = f".{WEIGHTS_FILE}.staged", f".{DESCRIPTION_FILE}.staged"


def find_description(directory: Path) -> Path:
    """Return the file that describes the directory's current weights."""
    staged = directory / _STAGED_DESCRIPTION
    is_committed = staged.exists() and not (directory / _STAGED_WEIGHTS).exists()
    return staged if is_committed else directory / DESCRIPTION_FILE


def replace_model(directory: Path, weights: bytes, description: bytes) -> None:
    recover_model(directory)
    write_atomically(directory / _STAGED_WEIGHTS, weights)
    write_atomically(directory / _STAGED_DESCRIPTION, description)
    flush_to_disk(directory)
    (directory / _STAGED_WEIGHTS).replace(directory / WEIGHTS_FILE)
    recover_model(directory)


def recover_model(directory: Path) -> None:
    """Complete a committed replacement, or roll back one that was interrupted earlier."""
    if (description := find_description(directory)).name == _STAGED_DESCRIPTION:
        description.replace(directory / DESCRIPTION_FILE)
    for name in (_STAGED_DESCRIPTION, _STAGED_WEIGHTS):
        (directory / name).unlink(missing_ok=True)
