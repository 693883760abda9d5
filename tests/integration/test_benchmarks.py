"""`benchmarks.gpu` ends, and reports, whatever happens to a part of it."""

import json
import os
import subprocess
import sys
import time

import pytest

from benchmarks import projection
from benchmarks.turns import Contender, Turn
from tests.support import ROOT

OPTIONAL = ("optuna", "deltalake", "pytorch_fid", "onnxruntime", "mlflow", "pyspark")


def test_it_rehearses_with_the_optional_packages_hidden(tmp_path):
    for name in OPTIONAL:
        (tmp_path / f"{name}.py").write_text("raise ModuleNotFoundError")
    environment = {key: value for key, value in os.environ.items() if key != "CI"}
    environment |= {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-m", "benchmarks.gpu", "tests", "speed", "learning"]
    command += ["--model=classifier", f"--data={tmp_path}", f"--out={tmp_path}"]

    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    tests, speed, learning = (
        json.loads((tmp_path / f"{part}.json").read_text())
        for part in ("tests", "speed", "learning")
    )
    assert tests["tests"]["test_a_step_matches_the_cpus[classifier-True]"] == "skipped"
    assert all(lane["images_per_second"] > 0 for lane in speed["races"][0]["lanes"].values())
    assert "convolution" in (tmp_path / "speed-kernels.txt").read_text()
    assert learning["classifier"]["validation"]
    assert (tmp_path / "learning.jpg").exists()


def failing_at_step_4(tick):
    for _ in range(3):
        tick()
    raise MemoryError("no room")


def hanging(_tick):
    time.sleep(600)


def test_a_contender_that_fails_or_hangs_is_dropped_with_its_reason():
    failing, slow = Contender(failing_at_step_4), Contender(hanging)

    assert failing.take(Turn(steps=1))["seconds"] > 0
    assert failing.take(Turn(steps=1, lead_in=1))
    assert failing.take(Turn(steps=1)) is failing.take(Turn(steps=1)) is None
    assert slow.take(Turn(steps=1), deadline=time.monotonic()) is None

    assert (failing.error, slow.error) == ("MemoryError: no room", "out of time")
    assert not failing.process.is_alive()
    assert not slow.process.is_alive()


def test_the_projection_by_hand():
    traffic, cluster = projection.Traffic(100, 20), projection.Cluster(64, 10, latency=0.001)
    whole, last = (megabytes / 2 * (2 * 63 / 64) / 10 for megabytes in traffic)  # in ms

    def efficiency(step, overlap):
        return projection.efficiency(traffic, cluster, step / 1000, overlap)

    assert efficiency(40, overlap=False) == pytest.approx(40 / (40 + whole + 1))
    assert efficiency(40, overlap=True) == pytest.approx(40 / (40 + last + 1))
    assert efficiency(10, overlap=True) == pytest.approx(10 / (10 + whole - 5 + 1))
