"""The real hook, in an image that lacks a dependency. pip is offered a folder of wheels alone."""

import json
import os
import subprocess
import zipfile

import pytest

from tests.cluster.containers import make_image
from tests.support import ROOT


def wheel(folder, name, version, requires=""):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        info = f"{name}-{version}.dist-info"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        archive.writestr(
            f"{info}/METADATA", metadata + (requires and f"Requires-Dist: {requires}\n")
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/RECORD", "")


@pytest.fixture
def run_hook(tmp_path):
    image = make_image(tmp_path / "image")

    def run(*dependencies, **variables):
        listed = "".join(f'    "{requirement}",\n' for requirement in dependencies)
        extras = "".join(f'{name} = ["for_{name}"]\n' for name in ("delta", "gcs", "mlflow", "s3"))
        (tmp_path / "pyproject.toml").write_text(f"dependencies = [\n{listed}]\n{extras}")
        pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
        done = subprocess.run(
            ["bash", "-e", "-c", 'source "$0"', ROOT / "startup-hook.sh"],
            cwd=tmp_path,
            env=os.environ | pip | variables | {"PATH": f"{image}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        return done, sorted(path.stem for path in (tmp_path / "image").rglob("*.dist-info"))

    return run


def test_it_installs_what_is_lacking_once_and_leaves_torch_alone(run_hook, tmp_path):
    wheel(tmp_path, "lacking", "1.0")
    wheel(tmp_path, "torch", "99.0")
    wanted = ("torch>=99", "click>=8", "lacking>=1")

    done, installed = run_hook(*wanted)
    assert (done.returncode, installed) == (0, ["lacking-1.0"])
    done, _ = run_hook(*wanted)
    assert (done.returncode, done.stdout) == (0, "")


@pytest.mark.parametrize("needed", ["numpy", "protobuf", "sympy", "mpmath"])
def test_it_fails_sooner_than_move_what_torch_or_tensorboard_needs(needed, run_hook, tmp_path):
    wheel(tmp_path, "lacking", "1.0", requires=f"{needed}>=99")
    wheel(tmp_path, needed, "99.0")

    done, installed = run_hook("lacking")

    assert (done.returncode, installed) == (1, [])
    assert "pip failed" in done.stderr


@pytest.mark.parametrize(
    ("trial", "data", "extras"),
    [
        ("RetinaNet", {"source": "s3://a/b", "validation_source": "gs://a/c"}, ["gcs", "s3"]),
        ("Classifier", {"source": "tables"}, ["delta"]),
        ("Classifier", {"source": ["folders", "tables"]}, ["delta"]),
        ("Classifier", {"dataset_name": "https://127.0.0.1/tables.zip"}, ["delta"]),
        ("Classifier", {"source": "folders"}, []),
    ],
)
def test_it_installs_the_extras_of_the_config(trial, data, extras, run_hook, tmp_path):
    for folder in ("tables/train/_delta_log", "folders/train/cats"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("delta", "gcs", "mlflow", "s3"):
        wheel(tmp_path, f"for_{name}", "1.0")
    config = json.dumps({"entrypoint": f"model_def:{trial}Trial", "data": data})

    done, installed = run_hook(DET_EXPERIMENT_CONFIG=config)

    assert (done.returncode, installed) == (0, [f"for_{name}-1.0" for name in extras])


def test_a_trial_starts_without_an_extra_that_cannot_be_installed(run_hook):
    done, installed = run_hook(MLFLOW_TRACKING_URI="http://127.0.0.1:1")

    assert (done.returncode, installed) == (0, [])
    assert "starts without for_mlflow" in done.stdout
