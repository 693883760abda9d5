"""`detvis export`: a saved model as a stock module's state dict, or as ONNX."""

import hashlib
import inspect
import io
import json
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detvis.commands.in_project import in_project
from detvis.errors import UserError, reject_urls
from detvis.runtime.saved_model import Location, open_model
from detvis.system.files import (
    checksum,
    in_the_way,
    join_file_name,
    json_object,
    replacing,
    write_atomically,
)
from detvis.system.project_files import project_of_model

FORMATS = ("onnx", "torch")
# The SHA-256 of each builder script of the releases whose descriptions have no checksums.
_EARLY_BUILDER_CHECKSUMS = {
    "c01c514db334976c7873cc7ae31b76c67e09af059ae216fdb410e1048c3f41bd",  # classifier
    "16ad55944e9af50f596faefb2a53bdaccc4cf79887562df269d2666f3d60fd6e",  # detectors
    "139465e73b6cff151d15c2547760bc8b0dbf5bc9afbe408dcb0086b140904d12",
    "c6167672f0c8fe53ce59825640505d8f878dbda2c05d2cd13c1e6b056b175c74",  # generator
    "22e6a4804caf0656c6ecbc0148cca830c1cdb73715fbab195784ea2fe298d5fe",
}
_DESCRIPTION_CHECKSUM = "description_sha256"


@dataclass(frozen=True)
class ExportResult:
    # The model, its description, and for `torch` the code that builds it.
    files: list[Path]
    description: dict[str, Any]


@in_project(project_of_model)
def export(
    model: Location,
    format: str,
    out: Location,
    *,
    master: str | None = None,
    direction: str | None = None,
) -> ExportResult:
    """A CycleGAN gives the generator of one `direction`: AB, the default, or BA."""
    if format not in FORMATS:
        raise UserError(f"The format is {format}. Give one of: {', '.join(FORMATS)}.")
    reject_urls(out)
    opened, file = open_model(model, master), Path(out).expanduser()
    if os.path.isdir(file):
        raise UserError(f"{file} is a folder. Give --out a file's name.")
    from detvis.tasks.export import describe_decoding

    predictor = opened.predictor("cpu", direction=direction)
    stock = opened.task.export(opened.saved, predictor)
    decoding, tables = describe_decoding(predictor.window)
    facts = {
        key: vars(opened.saved.description)[key] for key in ("task", "classes", "preprocessing")
    }
    facts |= {"left_to_you": f"{decoding} {stock.left_to_user}", "format": format}
    facts |= {**stock.facts, **tables}
    facts["model"] = opened.identify()._asdict()
    if format == "torch":
        contents = {file: _state_dict(stock.module, file)}
    elif stock.onnx:
        contents = {file: stock.onnx.checked_bytes()}
    else:
        raise UserError(f"{model} has a network of your own with no ONNX form. Use --format torch.")
    if format == "torch" and stock.builder:
        code = _get_script_path(file, "build_")
        facts |= {"builder": code.name, "arguments": stock.arguments, "same_as": stock.equivalent}
        contents[code] = inspect.getsource(stock.builder).encode()
    if stock.tiling:
        script = _get_script_path(file, "tile_")
        facts["tiling_script"] = script.name
        contents[script] = inspect.getsource(stock.tiling).encode()
    facts["sha256"] = {at.name: hashlib.sha256(new).hexdigest() for at, new in contents.items()}
    facts[_DESCRIPTION_CHECKSUM] = _hash_description(facts)
    description = file.with_name(f"{file.name}.json")
    try:
        _refuse_to_overwrite(contents, description)
        file.parent.mkdir(parents=True, exist_ok=True)
        # Wherever a kill falls, each file is missing or is the one that the description names.
        with ExitStack() as renames:
            for path, content in contents.items():
                renames.enter_context(replacing(path)).write_bytes(content)
            for path in contents:
                path.unlink(missing_ok=True)
            write_atomically(description, f"{json.dumps(facts, indent=2)}\n".encode())
    except OSError as error:
        raise UserError(f"Cannot write {file}: {error.strerror}. Change --out.") from None
    return ExportResult([*contents, description], facts)


def _get_script_path(file: Path, prefix: str) -> Path:
    return file.with_name(join_file_name(prefix + re.sub("[^0-9A-Za-z]", "_", file.stem), ".py"))


def _hash_description(facts: dict[str, Any]) -> str:
    fields = {key: value for key, value in facts.items() if key != _DESCRIPTION_CHECKSUM}
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()


def _refuse_to_overwrite(contents: dict[Path, bytes], description: Path) -> None:
    earlier = json_object(description)
    is_edited = earlier.get(_DESCRIPTION_CHECKSUM) not in (None, _hash_description(earlier))
    if os.path.lexists(description) and ("left_to_you" not in earlier or is_edited):
        raise in_the_way(description)
    for path, content in contents.items():
        if os.path.lexists(path) and not (
            path.is_file() and (path.read_bytes() == content or _is_unedited(path, description))
        ):
            raise in_the_way(path)


def _is_unedited(path: Path, description: Path) -> bool:
    """Return whether `path` is as the export that wrote `description` left it."""
    earlier = json_object(description)
    if "sha256" in earlier:
        return bool(earlier["sha256"].get(path.name) == checksum(path))
    if path.name != description.stem:
        return checksum(path) in _EARLY_BUILDER_CHECKSUMS
    # The releases with no checksums wrote the description after the model.
    return bool(earlier) and path.stat().st_mtime_ns <= description.stat().st_mtime_ns


def _state_dict(module: Any, file: Path) -> bytes:
    import safetensors.torch
    import torch

    if file.suffix == ".safetensors":
        return safetensors.torch.save(module.state_dict())
    torch.save(module.state_dict(), content := io.BytesIO())
    return content.getvalue()
