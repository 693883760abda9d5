"""What startup-hook.sh runs: it installs what the image lacks, and leaves the image's own alone.

It runs before detvis can be imported, so it imports nothing of it.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

# These stay as the image has them, with all that they need.
_FOUNDATION = ("torch", "torchvision", "tensorboard")
_TYPING_EXTENSIONS_FOR_PYDANTIC = Version("4.12.2")
_EXTRA_OF_SCHEME = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_SOURCE_KEYS = ("source", "dataset_name", "validation_source")
_DELTA_LOGS = ("_delta_log", "*/_delta_log", "*/*/_delta_log")


def main() -> None:
    project = Path("pyproject.toml").read_text()
    needed = _lacking(_listed(project, "dependencies"))
    extras = _lacking(text for name in sorted(set(_extras())) for text in _listed(project, name))
    if needed and not _install(needed):
        sys.exit("startup-hook.sh: pip failed. With no package index, put these in the image.")
    for extra in extras:
        if not _install([extra]):  # If the trial does need it, it will say so.
            print(f"startup-hook.sh: pip failed. The trial starts without {extra}.", flush=True)


def _listed(project: str, name: str) -> list[str]:
    """Python 3.10 has no tomllib."""
    found = re.search(rf"^{name} = (\[.*?\])$", project, re.MULTILINE | re.DOTALL)
    return ast.literal_eval(found[1]) if found else []


def _extras() -> Iterator[str]:
    if os.environ.get("MLFLOW_TRACKING_URI"):
        yield "mlflow"
    config = json.loads(os.environ.get("DET_EXPERIMENT_CONFIG", "{}"))
    data = config.get("data") or {}
    values = [data.get(key) for key in _SOURCE_KEYS]
    sources = [
        entry for value in values for entry in (value if isinstance(value, list) else [value])
    ]
    for source in (entry for entry in sources if isinstance(entry, str)):
        scheme, is_url, _ = source.partition("://")
        if is_url and scheme in _EXTRA_OF_SCHEME:
            yield _EXTRA_OF_SCHEME[scheme]
        reads_no_tables = re.search(
            "RetinaNet|FasterRCNN|CycleGAN| predict$", str(config.get("entrypoint"))
        )
        if not reads_no_tables and (is_url or _may_hold_delta(source)):
            yield "delta"


def _may_hold_delta(source: str) -> bool:
    """What an archive holds is not known before it is unpacked."""
    path = Path(source).expanduser()
    if os.path.isfile(path):
        return path.suffix.lower() not in (".parquet", ".csv", ".tsv")
    return os.path.isdir(path) and any(any(path.glob(pattern)) for pattern in _DELTA_LOGS)


def _installed(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _lacking(requirements: Iterable[str]) -> list[str]:
    fixed = {*_held(), "determined"}  # A master installs its own.

    def is_met(wanted: Requirement) -> bool:
        version = _installed(wanted.name)
        is_fixed = canonicalize_name(wanted.name) in fixed
        return bool(version and (is_fixed or wanted.specifier.contains(version, prereleases=True)))

    return [text for text in requirements if not is_met(Requirement(text))]


def _held() -> dict[str, str]:
    """The installed versions of the foundation and of all that it needs."""
    versions, waiting = {}, list(_FOUNDATION)
    while waiting:
        name = str(canonicalize_name(waiting.pop()))
        if name not in versions and (version := _installed(name)):
            versions[name] = version
            needs = map(Requirement, metadata.requires(name) or [])
            waiting += [
                need.name
                for need in needs
                if not need.marker or need.marker.evaluate({"extra": ""})
            ]
    return versions


def _install(requirements: list[str]) -> bool:
    print("startup-hook.sh: installing", *requirements, flush=True)
    held = _held()
    if not _pip(requirements, held):
        # The one exception, for an image so old that pydantic needs it. Releases only add to it.
        is_old = Version(held.pop("typing-extensions", "99")) < _TYPING_EXTENSIONS_FOR_PYDANTIC
        if not (is_old and _pip(requirements, held)):
            return False
    # s3fs chooses its own botocore. Determined's boto3 must have the same version number.
    wants_s3 = any(text.startswith("s3fs") for text in requirements)
    return not wants_s3 or _pip([f"boto3=={_installed('botocore')}"], held)


def _pip(requirements: list[str], held: dict[str, str]) -> bool:
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        constraints.writelines(f"{name}==={version}\n" for name, version in held.items())
        constraints.flush()
        options = ["--quiet", "--no-warn-conflicts", "--constraint", constraints.name]
        return not subprocess.call(
            [sys.executable, "-m", "pip", "install", *options, *requirements]
        )


if __name__ == "__main__":
    main()
