"""Outside the checkout: from a wheel or a git URL."""

import shutil
import subprocess

import pytest

import detvis
from detvis.system.project_files import project_files
from tests.cluster.containers import make_image
from tests.cluster.submit import submit
from tests.support import ROOT

EDITED = "an edit to the project"


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def edit(file, note):
    file.write_text(file.read_text() + f"print({note!r})\n")


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_writes_a_project_that_trains_here_and_on_a_cluster(origin, cyclegan, tmp_path):
    source, project = detvis.init(tmp_path / "source"), tmp_path / "a project"
    shutil.copy(ROOT / "README.md", source)
    bin_ = make_image(tmp_path / "environment")
    pip = [bin_ / "python", "-m", "pip", "--quiet"]
    options = ["--no-deps", "--no-build-isolation", "--no-index"]
    if origin == "wheel":
        run(*pip, "wheel", *options, source, cwd=tmp_path)
        (wanted,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for words in ("init", "add .", "commit -m files"):
            run(*git, *words.split(), cwd=source)
        wanted = f"git+{source.as_uri()}"
    run(*pip, "install", "--ignore-installed", *options, wanted, cwd=tmp_path)
    shutil.rmtree(source)

    run(bin_ / "detvis", "init", project, cwd=tmp_path)

    assert {
        file.relative_to(project) for file in project.rglob("*") if file.is_file()
    } == project_files().keys()
    for module in ("data", "model_def"):
        assert subprocess.run([bin_ / "python", "-c", f"import {module}"], cwd="/").returncode
    edit(project / "model_def.py", EDITED)
    edit(project / "detvis/training/schedule.py", "its own copy")
    config = "configs/cyclegan/demo.yaml"
    if origin == "wheel":
        arguments = cyclegan.command("run", slots=2, epochs=1)[3:]
        printed = run(bin_ / "detvis", "train", config, *arguments, cwd=project)
        assert printed.count(EDITED) == printed.count("its own copy") == 3
    else:
        keys = cyclegan.overrides(epochs=1)
        assert EDITED in submit(tmp_path / "cluster", project / config, keys, context=project).log
    # With no project, a config runs the installed trials.
    alone = shutil.copy(project / config, tmp_path)
    arguments = cyclegan.command("alone", max_batches=1)[3:]
    assert EDITED not in run(bin_ / "detvis", "train", alone, *arguments, cwd=tmp_path)


def test_init_overwrites_nothing(tmp_path):
    for _ in range(2):
        detvis.init(tmp_path)
    edit(tmp_path / "data.py", EDITED)
    with pytest.raises(detvis.UserError, match=r"would overwrite .*data\.py"):
        detvis.init(tmp_path)
