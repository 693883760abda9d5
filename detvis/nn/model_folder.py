"""The model folder: `model.safetensors`, and `model.json` to say what the weights are."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch

from detvis.errors import UserError
from detvis.images.windows import FULL_WINDOW, Windows
from detvis.nn.weights import Weights
from detvis.system.files import json_object
from detvis.system.model_files import DESCRIPTION_FILE, WEIGHTS_FILE, find_description

FORMAT_VERSION = 4


@dataclass(frozen=True)
class Description:
    task: str
    architecture: dict[str, Any]
    classes: list[dict[str, Any]]
    preprocessing: dict[str, Any]
    # How validation ran the model, for prediction to do the same. Version 1 lacks it.
    inference: dict[str, Any] = field(default_factory=dict)
    # `reader_version`, and a digest of the `validation` data. Versions 1 and 2 lack it.
    data: dict[str, Any] = field(default_factory=dict)

    def with_window(self, window: Windows) -> "Description":
        """Prediction reads 16-bit images as training did."""
        return replace(self, preprocessing=self.preprocessing | {"intensity_window": window})

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of the network's architecture class."""
        return {key: value for key, value in self.architecture.items() if key != "name"}

    @property
    def class_names(self) -> list[str]:
        return [category["name"] for category in self.classes]


class Saved(NamedTuple):
    description: Description
    weights: Weights
    origin: str


def write_model(folder: Path, description: Description, weights: Weights) -> None:
    folder.mkdir()
    weights = {name: value.cpu().contiguous() for name, value in weights.items()}
    (folder / WEIGHTS_FILE).write_bytes(safetensors.torch.save(weights))
    text = json.dumps({"format_version": FORMAT_VERSION, **vars(description)}, indent=2)
    (folder / DESCRIPTION_FILE).write_text(text + "\n")


def find_model(location: str) -> Path:
    """A model folder, from one of its files, or from a run folder or checkpoint that holds it."""
    path = Path(location).expanduser()
    if path.name in (WEIGHTS_FILE, DESCRIPTION_FILE):
        return path.parent
    if (path / "model").is_dir():
        return path / "model"
    # `det checkpoint download` puts a checkpoint in a folder of its own.
    inside = [file.parent for file in path.glob(f"*/model/{DESCRIPTION_FILE}")]
    return inside[0] if len(inside) == 1 else path


def reading_keys(model: Path) -> dict[str, Any]:
    """The `data` keys under which the data is read as it was for this model's run."""
    fields = json_object(model / DESCRIPTION_FILE)
    if not fields:
        return {}
    if (version := fields.get("data", {}).get("reader_version", 1)) > 1:
        return {"reader_version": version}
    window = fields.get("preprocessing", {}).get("intensity_window")
    return {"reader_version": 1, "intensity_window": window or list(FULL_WINDOW)}


def read_model(location: str) -> Saved:
    folder = find_model(location)
    if (folder / "checkpoints").is_dir() and not (folder / DESCRIPTION_FILE).exists():
        raise UserError(
            f"The run {location} has no model yet: it gets one at its first validation. "
            f"Resume it, or give a checkpoint in {folder / 'checkpoints'}."
        )
    try:
        fields = json.loads(find_description(folder).read_bytes())
        if fields.pop("format_version") > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer detvis. Upgrade to open it.")
        weights = safetensors.torch.load_file(folder / WEIGHTS_FILE)
        return Saved(Description(**fields), weights, location)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        safetensors.SafetensorError,
    ) as error:
        raise UserError(
            f"Cannot read a model from {location}: {error}. "
            "Give a run folder, a checkpoint or a model folder."
        ) from None
