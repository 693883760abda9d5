"""In Pythons like those of Determined's stock image and of our Dockerfile."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name

import detvis
from detvis.config.files import read_config
from tests.cluster.master import EXPERIMENT_ID, Master
from tests.cluster.scenario import CREDENTIALS, DET
from tests.cluster.submit import ISOLATED, submit
from tests.mlflow_server import server_command
from tests.support import (
    FP64,
    ROOT,
    TINY,
    last_weights,
    relative_error,
    unavailable,
    weights,
)

MASTER_CONFIG = ROOT / "cluster/master.yaml"
MLFLOW_PORT, S3_PORT = 5000, 9000
VARIABLES = {
    "MLFLOW_TRACKING_URI": f"http://127.0.0.1:{MLFLOW_PORT}",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{S3_PORT}",
    "AWS_ACCESS_KEY_ID": "a-key",
    "AWS_SECRET_ACCESS_KEY": "a-secret",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def run(*command, **variables):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def image_in(variable):
    if not (folder := os.environ.get(variable)):
        unavailable(f"needs {variable}: see docs/development.md")
    return Path(folder)


def container_of(image, folder):
    """A Python with the image's packages and pip. What it installs is its own."""
    if not (image / "pyvenv.cfg").exists():
        run(image / "bin/python", "-m", "venv", "--system-site-packages", "--without-pip", folder)
    else:
        venv.create(folder, symlinks=True)
        (ours,), (theirs,) = (at.glob("lib/python*/site-packages") for at in (folder, image))
        (ours / "image.pth").write_text(str(theirs))
    # The image's own script would name the image's Python.
    script = (image / "bin/tensorboard").read_text().partition("\n")[2]
    (folder / "bin/tensorboard").write_text(f"#!{folder}/bin/python3\n{script}")
    (folder / "bin/tensorboard").chmod(0o755)
    return folder


def run_hook(container, config=None, **variables):
    """Here, and not in the stand-in's containers, which have no way to a package index."""
    variables |= {"PATH": f"{container}/bin:{os.environ['PATH']}"}
    variables |= {"DET_EXPERIMENT_CONFIG": json.dumps(config or {})}
    return run("bash", "-e", "startup-hook.sh", **variables)


def installed_in(container):
    (folder,) = container.glob("lib/python3.??/site-packages")
    return {
        canonicalize_name(package.name) for package in metadata.distributions(path=[str(folder)])
    }


def test_the_stock_image_trains_and_resumes_every_trial(request, tmp_path):
    container = container_of(image_in("DETVIS_STOCK_IMAGE"), tmp_path / "container")
    versions = "import tensorboard, torch; print(torch.__version__[:5], tensorboard.__version__)"

    assert "installing" in run_hook(container)
    assert run_hook(container) == ""
    assert run(container / "bin/python", "-c", versions) == "2.3.1 2.9.0\n"

    for model in TINY:
        tiny, out = request.getfixturevalue(model), tmp_path / model
        keys = tiny.overrides(FP64 | {"scheduling_unit": 4})
        resumed = submit(out, tiny.config, keys, allocations=[[2], [1]], image=container)
        assert resumed.saved_steps == [4, 9]
        assert "Grad strides" not in resumed.log
        last = resumed.reported("validation")[-1]
        scored = detvis.evaluate(resumed.last_checkpoint).metrics
        assert scored == pytest.approx({name: last[name] for name in scored}, abs=1e-4)
        if model == "retinanet":
            keys = {"data.model": resumed.last_checkpoint.name, "data.tile_size": 64}
            keys |= {"data.source": str(tiny.source / "val"), "data.downloaded_path": str(out)}
            config, storage = ROOT / "configs/predict.yaml", resumed.storage
            predicted = submit(out / "predict", config, keys, storage=storage, image=container)
            assert len(list(predicted.last_checkpoint.glob("pictures/*"))) == 3


@pytest.mark.parametrize("name", ["STOCK", "OWN"])
def test_a_trial_with_mlflow_and_s3_and_then_its_tensorboard(name, classifier, tmp_path):
    from mlflow import MlflowClient

    image, is_stock = image_in(f"DETVIS_{name}_IMAGE"), name == "STOCK"
    index = {} if is_stock else {"PIP_NO_INDEX": "1"}
    container = container_of(image, tmp_path / "trial")
    data = {"source": f"s3://data/{classifier.source.name}"}
    with_gcs = {"data": data | {"validation_source": "gs://data"}}
    printed = run_hook(container, with_gcs, **VARIABLES, **index)
    assert bool(printed) == bool(installed_in(container)) == is_stock
    assert "failed" not in printed
    assert not installed_in(container) & {"numpy", "protobuf", "fsspec", "requests", "pillow"}
    run(container / "bin/python", "-m", "pip", "check")
    run(container / "bin/python", "-c", "import boto3, deltalake, gcsfs")

    keys = FP64 | {"data.source": data["source"]}
    keys["environment.environment_variables"] = [f"{k}={v}" for k, v in VARIABLES.items()]
    s3_server = [sys.executable, "-m", "tests.cluster.s3_server", str(S3_PORT), classifier.source]
    services = {MLFLOW_PORT: server_command(tmp_path, MLFLOW_PORT), S3_PORT: s3_server}
    overrides = classifier.overrides(keys)
    experiment = submit(tmp_path, classifier.config, overrides, image=container, services=services)

    assert "3 classes" in experiment.log
    client = MlflowClient(f"sqlite:///{tmp_path}/db")
    (logged,) = client.search_runs([client.get_experiment_by_name("classifier-demo").experiment_id])
    assert logged.info.status == "FINISHED"
    assert logged.data.metrics["val_loss"] == experiment.reported("validation")[-1]["loss"]
    best = max(report["accuracy"] for report in experiment.reported("validation"))
    assert float(logged.data.tags["detvis.model"]) == best
    assert len(list(tmp_path.glob("a/*/*/artifacts/model/model.*"))) == 2
    if not is_stock:  # The same torch as here.
        local = last_weights(classifier.train(tmp_path / "local", FP64))
        assert relative_error(weights(experiment.last_checkpoint), local) < 1e-9

    (command,) = re.findall(r"to watch +det (.*)", experiment.log)
    assert ("--config" in command) == is_stock
    board = container_of(image, tmp_path / "board")
    variables = install_profile_plugin(board, tensorboard_variables(command, tmp_path) | index)
    assert_tensorboard_serves_an_image(board, experiment.storage, variables)


def test_master_hook_repairs_the_web_ui_tensorboard_on_the_stock_image(classifier, tmp_path):
    board = container_of(image_in("DETVIS_STOCK_IMAGE"), tmp_path / "board")
    events = tmp_path / "storage/cluster/tensorboard/experiment/7/trial/1"
    shutil.copytree(classifier.train(tmp_path / "run", max_batches=1).folder.tensorboard, events)
    variables = install_profile_plugin(board, {})
    hook = read_config(MASTER_CONFIG)["task_container_defaults"]["startup_hook"]
    run("bash", "-ec", hook, DET_TASK_TYPE="TRIAL", **variables)
    with pytest.raises(AssertionError, match="protobuf"):
        run("python3", "-c", "import tensorboard.main", **variables)

    run("bash", "-ec", hook, DET_TASK_TYPE="TENSORBOARD", **variables)

    assert_tensorboard_serves_an_image(board, tmp_path / "storage", variables)


def install_profile_plugin(container, variables):
    """As a master's TensorBoard entrypoint does. Returns the container's environment variables."""
    variables = variables | {"PATH": f"{container}/bin:{os.environ['PATH']}"}
    packages = ["tensorboard", "tensorboard-plugin-profile"]
    run("python3", "-m", "pip", "install", "--no-compile", *packages, **variables)
    return variables


def assert_tensorboard_serves_an_image(container, storage, variables):
    serve = [sys.executable, "-m", "tests.cluster.tensorboard", container / "bin", storage]
    width, height = run("timeout", "-s", "KILL", "200", *ISOLATED, *serve, **variables).split()
    assert min(int(width), int(height)) > 32


def tensorboard_variables(command, home):
    """What the real CLI asks a master to give the TensorBoard's container."""
    master = Master(home)
    own = {"HOME": str(home), "XDG_CONFIG_HOME": str(home)}
    try:
        run(DET, "-m", master.url, *shlex.split(command), "--detach", **CREDENTIALS, **own)
    finally:
        master.shutdown()
    assert master.tensorboard["experimentIds"] == [EXPERIMENT_ID]
    asked = master.tensorboard["config"].get("environment", {}).get("environment_variables", [])
    return dict(variable.split("=", 1) for variable in asked)
