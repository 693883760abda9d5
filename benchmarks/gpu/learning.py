"""The full networks learn: all at once, through `detvis train`, each with a stop and a resume.

They start from random weights, so that no download is needed.
"""

import io
import json
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click
from PIL import Image, ImageOps
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.gpu.sitting import Sitting
from benchmarks.matches import ROOT, WITHOUT_KID, as_keys, recipe
from benchmarks.peers import ON_GPU
from benchmarks.turns import end_with_children
from detvis.images.drawing import captioned, sheet
from detvis.runtime.processes import TERMINATED

_FROM_SCRATCH = as_keys(
    pretrained=None,
    optimizer="adamw",
    lr=3e-4,
    weight_decay=0.05,
    global_batch_size=8,
    reference_batch_size=8,
    warmup_epochs=3,
    lr_decay="cosine",
    clip_grad_norm=10,
)
_DETECTOR = _FROM_SCRATCH | as_keys(min_size=480, max_size=640, epochs=80, validate_every=10)
# The data, and what changes in `const.yaml`. Together they take a few minutes of one H100.
_RUNS = {
    "retinanet": ("bccd", _DETECTOR),
    "faster_rcnn": ("bccd", _DETECTOR),
    "cyclegan": (
        "apple2orange",
        WITHOUT_KID | as_keys(epochs=32, decay_epoch=16, validate_every=4),
    ),
    "classifier": ("flower_photos", _FROM_SCRATCH | as_keys(epochs=10, validate_every=1)),
}
# On a CPU the same networks take a few steps on small inputs, to show that all is in place.
_REHEARSAL = as_keys(max_batches=10, global_batch_size=2) | {"scheduling_unit": 2}
_SMALL = {
    "retinanet": as_keys(min_size=96),
    "faster_rcnn": as_keys(min_size=96, proposals=100, regions_per_image=32),
    "cyclegan": {"data.img_height": 32, "data.img_width": 32},
    "classifier": as_keys(image_size=64),
}
_SECONDS_TO_SAVE = 30
_PICTURE_SIDE = 900


def run(sitting: Sitting, overrides: Mapping[str, object]) -> None:
    with ThreadPoolExecutor(len(sitting.models) if ON_GPU else 1) as threads:
        runs = {
            model: threads.submit(_learn, sitting, model, overrides) for model in sitting.models
        }
        pictures = []
        for model, learning in runs.items():
            with sitting.attempt(model):
                result = sitting.results[model] = learning.result()
                click.echo(f"{model}: {result['summary']}")
                if problem := result["problem"]:
                    sitting.failures.append(f"{model}: {problem}")
                pictures.append(captioned(_last_picture(sitting.scratch / model), [model], "black"))
    if pictures:
        sheet(pictures, columns=2).save(sitting.file(".jpg"), quality=90)


def _learn(sitting: Sitting, model: str, overrides: Mapping[str, object]) -> dict[str, Any]:
    data, keys = _RUNS[model]
    keys = {"data.source": sitting.source(data), "data.downloaded_path": None, **keys}
    keys |= as_keys(checkpoint_every=keys["hyperparameters.epochs"], micro_batch_size=8)
    keys |= {**({} if ON_GPU else _REHEARSAL | _SMALL[model]), **overrides}
    out, began = sitting.scratch / model, time.monotonic()
    command = [sys.executable, "-m", "detvis", "train", str(recipe(model, "const")), f"--out={out}"]
    command += [f"--set={key}={json.dumps(value)}" for key, value in keys.items()]
    deadline = sitting.deadline - _SECONDS_TO_SAVE

    stopped = _train(command, deadline, stop_at=out / "metrics.jsonl")
    resumed = _train(command, deadline) if time.monotonic() < deadline else None
    lines = [json.loads(text) for text in _text(out / "metrics.jsonl").splitlines()]
    curves = {
        split: [line for line in lines if line["split"] == split]
        for split in ("train", "validation")
    }
    output = stopped.stdout + (resumed.stdout if resumed else "")
    problems = {
        "it failed": any(
            attempt and attempt.returncode not in (0, TERMINATED) for attempt in (stopped, resumed)
        ),
        "it ran out of time": not resumed or "Stopped and saved" in resumed.stdout,
        "it did not stop and resume": resumed and "resumes" not in resumed.stdout,
    }
    metric = {"cyclegan": "loss_cycle", "classifier": "accuracy"}.get(model, "map")
    figures = ", ".join(f"{line[metric]:.3f}" for line in curves["validation"])
    return {
        "problem": next((text for text, applies in problems.items() if applies), None),
        "summary": f"{metric} {figures or 'was never measured'}",
        "seconds": time.monotonic() - began,
        "settings": keys,
        **curves,
        "output": [line for line in output.splitlines() if "%|" not in line][-60:],
    }


def _train(
    command: list[str], deadline: float, stop_at: Path | None = None
) -> "subprocess.CompletedProcess[str]":
    """It gets SIGTERM at the deadline, or once the file `stop_at` has a line."""
    process = subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    with ThreadPoolExecutor(1) as reader:
        output = reader.submit(process.communicate)
        while not (output.done() or time.monotonic() > deadline or (stop_at and _text(stop_at))):
            time.sleep(0.05)
        process.terminate()
        try:
            process.wait(_SECONDS_TO_SAVE - 10)
        except subprocess.TimeoutExpired:
            end_with_children(process.pid)
        text = output.result()[0]
    return subprocess.CompletedProcess(command, process.returncode, text)


def _text(file: Path) -> str:
    return file.read_text() if file.exists() else ""


def _last_picture(run: Path) -> Image.Image:
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    encoded = events.Images(events.Tags()["images"][0])[-1].encoded_image_string
    return ImageOps.contain(Image.open(io.BytesIO(encoded)), (_PICTURE_SIDE, _PICTURE_SIDE))
