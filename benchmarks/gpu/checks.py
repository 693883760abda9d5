"""The tests that are marked `gpu`."""

import importlib.util
import signal
import subprocess
import sys
from collections import Counter
from xml.etree import ElementTree

import click

from benchmarks.gpu.sitting import Sitting
from benchmarks.matches import ROOT, TASKS
from benchmarks.turns import end_with_children
from detvis.system import hardware

_SECONDS_TO_REPORT = 20
_MOST_PROCESSES = 8


def run(sitting: Sitting) -> None:
    report = sitting.scratch / "junit.xml"
    command = [sys.executable, "-m", "pytest", "-m", "gpu", f"--junitxml={report}"]
    if others := [model for model in TASKS if model not in sitting.models]:
        command += ["-k", " and ".join(f"not {model}" for model in others)]
    if importlib.util.find_spec("xdist"):  # Most of their time goes on compiling.
        command += [f"--numprocesses={min(_MOST_PROCESSES, hardware.cores())}", "--dist=worksteal"]
    with sitting.file(".log").open("w") as log:
        pytest = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log)
    try:
        pytest.wait(max(0, sitting.seconds_left - _SECONDS_TO_REPORT))
    except subprocess.TimeoutExpired:
        sitting.failures.append("the tests ran out of time")
        pytest.send_signal(signal.SIGINT)  # It then reports those that have run.
        pytest.wait(_SECONDS_TO_REPORT)
    finally:
        if pytest.poll() is None:
            end_with_children(pytest.pid)

    outcomes = sitting.results["tests"] = {}
    for case in ElementTree.parse(report).iter("testcase"):
        mark = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        outcomes[case.get("name")] = "passed" if mark is None else mark.tag
        if mark is not None and mark.tag != "skipped":
            sitting.failures.append(f"{case.get('name')}: {mark.get('message')}")
    click.echo(", ".join(f"{count} {kind}" for kind, count in Counter(outcomes.values()).items()))
    if pytest.returncode and not sitting.failures:
        sitting.failures.append(f"pytest exited with {pytest.returncode}")
