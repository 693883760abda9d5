"""Where the package is, and the files that make a folder a project."""

import os
import re
from contextlib import suppress
from pathlib import Path

from detvis.errors import UserError
from detvis.system.cache import private_cache

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the project's files inside the package. In a checkout they are beside it.
OWN_PROJECT = PACKAGE / "project" if (PACKAGE / "project").is_dir() else PACKAGE.parent

_TOP_FILES = (
    *("model_def.py", "data.py", "const.yaml", "distributed.yaml"),
    *("pyproject.toml", "startup-hook.sh", ".detignore"),
    *("Dockerfile", ".dockerignore", "image-requirements.txt", "cluster/master.yaml"),
)


def project_files() -> dict[Path, Path]:
    """By their place in a project. The package is among them: a cluster cannot install it."""
    files = [*map(OWN_PROJECT.joinpath, _TOP_FILES), *OWN_PROJECT.glob("configs/**/*.yaml")]
    own = {file.relative_to(OWN_PROJECT): file for file in files}
    return own | {file.relative_to(PACKAGE.parent): file for file in _code_of(PACKAGE)}


def _code_of(package: Path) -> list[Path]:
    return [file for file in package.rglob("*.py") if package / "project" not in file.parents]


def has_other_copy(project: Path | None) -> bool:
    """Whether it holds a copy of the package whose code differs from the one that is running."""
    if (
        not project
        or not (project / "detvis/cli.py").is_file()
        or PACKAGE.samefile(project / "detvis")
    ):
        return False
    ours, theirs = (
        {file.relative_to(package): file.read_bytes() for file in _code_of(package)}
        for package in (PACKAGE, project / "detvis")
    )
    return ours != theirs


def project_of_config(config: Path) -> Path | None:
    return next((at for at in config.resolve().parents if (at / "model_def.py").is_file()), None)


def project_of_model(model: Path) -> Path | None:
    """The project in which this user trained it, or else the one that the command is run in.

    Nothing in or above a model's folder is trusted to name code: it may be a download.
    """
    noted = _noted_for(model)
    return Path(noted[0]) if noted else project_of_config(Path("config"))


def trial_module_of(model: Path) -> str:
    return [*_noted_for(model)[1:], "model_def"][0]


def remember_project(run: str, project: Path, trial_module: str) -> None:
    with suppress(OSError, UserError):
        (note := private_cache(None, "projects") / run).parent.mkdir(exist_ok=True)
        note.write_text(f"{project}\0{trial_module}")


def _noted_for(model: Path) -> list[str]:
    for run in (model.expanduser(), *model.expanduser().resolve().parents[:3]):
        with suppress(OSError, ValueError, UserError):
            if re.fullmatch("[0-9a-f]{32}", identity := (run / "id").read_text()):
                noted = (private_cache(None, "projects") / identity).read_text().split("\0")
                return noted if os.path.isdir(noted[0]) else []
    return []
