"""What `predict` accepts as input, and what it leaves in its output directory."""

import json
import os

import numpy as np
import pytest
from PIL import Image

import detvis
from detvis import UserError
from detvis.tasks.inputs import list_inputs
from tests.support import ROOT, contents, run_cli


def write_images(directory, *names):
    for seed, name in enumerate(names):
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path, "PNG")
    return directory


def list_results(directory):
    names = (str(path.relative_to(directory)) for path in contents(directory))
    return sorted(name for name in names if name[0] != "." and name != "provenance.json")


def test_predict_changes_nothing_when_no_image_is_readable(trained, tmp_path):
    inputs, output_directory = write_images(tmp_path / "in", "a.png", "b.png"), tmp_path / "out"
    detvis.predict(trained("retinanet").folder.path, inputs, output_directory)
    expected = contents(output_directory)
    for path in inputs.iterdir():
        path.write_bytes(b"\x89PNG")

    result = detvis.predict(trained("classifier").folder.path, inputs, output_directory)

    assert (result.images, len(result.failed), result.written) == (0, 2, [])
    assert contents(output_directory) == expected


def test_predict_keeps_earlier_pictures_of_other_inputs(trained, tmp_path):
    inputs = write_images(tmp_path / "in", "a.png", "b.png")

    for name in ("a.png", "b.png"):
        detvis.predict(trained("retinanet").folder.path, inputs / name, tmp_path / "out")

    assert list_results(tmp_path / "out") == ["detections.json", "pictures/a.jpg", "pictures/b.jpg"]


def test_predict_writes_every_result_for_names_of_maximum_length(trained, tmp_path):
    stem = "я" * 125 + "x"  # 251 bytes, so the number that separates the two does not fit.
    inputs = write_images(tmp_path / "in", f"{stem}.png", f"{stem}.bmp", f"{stem}yz")

    result = detvis.predict(trained("cyclegan").folder.path, inputs.iterdir(), tmp_path / "out")

    assert result.images == len(os.listdir(tmp_path / "out/A_to_B")) == 3


@pytest.mark.parametrize("name", ["clip.MP4", "night/00012.mts"])
def test_list_inputs_rejects_a_video(name, tmp_path):
    write_images(tmp_path, "a.png", name)

    for given in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match=f"videos.*{name}"):
            list_inputs([given])


def test_predict_scales_each_16_bit_image_independently(trained, tmp_path):
    run = trained("classifier").folder.path
    values = np.random.default_rng(0).integers(4096, size=(40, 40), dtype=np.uint16)
    (tmp_path / "in").mkdir()
    Image.fromarray(values).save(tmp_path / "in/a.tif")
    Image.fromarray(values * 16).save(tmp_path / "in/b.tif")

    alone, together = (
        detvis.predict(run, inputs, tmp_path / f"out-{inputs.name}")
        for inputs in (tmp_path / "in/a.tif", tmp_path / "in")
    )

    row = alone.written[0].read_text().splitlines()[1]
    assert together.written[0].read_text().splitlines()[1:] == [row, row.replace("a.tif", "b.tif")]
    assert float(row.split(",")[2]) == pytest.approx(detvis.load(run)(values).confidence, abs=1e-5)
    assert "--intensity-window" in together.notes[0]


URL = "memory://me:open sesame@host/a.zip?key=sesame"


@pytest.mark.parametrize(
    "command",
    [
        "predict URL IMAGE --out OUT",
        "predict RUN URL --out OUT",
        "predict RUN IMAGE --out URL",
        "predict RUN IMAGE --out OUT --annotations URL",
        "export URL --format torch --out OUT",
        "export RUN --format torch --out URL",
        "evaluate URL",
        "evaluate RUN --source URL",
        "evaluate RUN --report URL",
        "train URL",
        "train CONFIG --out URL",
        "search CONFIG --out URL",
        "check CONFIG --sheet URL",
        "check CONFIG --dump URL",
        "check BATCH --set SOURCE",
        "profile URL",
        "init URL",
    ],
)
def test_command_shows_no_secret_of_a_url(command, trained, retinanet, tmp_path, monkeypatch):
    values = {"URL": URL, "RUN": trained("retinanet").folder.path, "OUT": "out"}
    values |= {"IMAGE": ROOT / "docs/detections.jpg", "CONFIG": retinanet.config}
    values |= {"BATCH": ROOT / "configs/predict.yaml", "SOURCE": f"data.source={URL}"}
    monkeypatch.chdir(tmp_path)

    result = run_cli(*(values.get(word, word) for word in command.split()))

    assert result.exit_code == 1 and "memory://host/a.zip" in result.output
    assert "sesame" not in result.output + json.dumps(os.listdir())


def test_usage_error_shows_no_secret_of_a_url():
    result = run_cli("evaluate", "run", "memory://me:sesame@host/a.zip")

    assert result.exit_code == 2 and "(memory://host/a.zip)" in result.output


def test_user_error_shows_no_secret_of_a_url_that_became_a_path():
    path = os.path.abspath("s3://key:sesame@bucket/a.json?token=sesame")

    assert str(UserError(f"Cannot read {path}.")).endswith("/s3://bucket/a.json.")
