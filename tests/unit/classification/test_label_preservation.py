"""Resizing and flipping keep the evidence for a label."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

import detvis
from detvis.tasks.classification.crops import fit_input_size, prepare_for_inference, random_crop
from tests.scenes import generate_scene, save_image, write_class_directories
from tests.support import Tiny

WHOLE = {"size": [32, 64], "crop_share": None, "interpolation": "bilinear"}


def draw_hook(rng, is_mirrored):
    image = Image.fromarray(rng.integers(0, 40, (56, 56, 3), dtype=np.uint8))
    x, y = rng.integers(4, 28, 2).tolist()
    points = [(x, y), (x, y + 22), (x + 14, y + 22)]
    ImageDraw.Draw(image).line(points, fill=tuple(rng.integers(150, 255, 3).tolist()), width=4)
    return ImageOps.mirror(image) if is_mirrored else image


@pytest.mark.parametrize("shape", [(40, 400), (400, 40), (90, 90)])
def test_crops_show_the_corner_of_any_image(shape):
    image = torch.zeros(*shape, 3, dtype=torch.uint8)
    image[: shape[0] // 10, : shape[1] // 10] = 255
    rng = np.random.default_rng(0)

    crops = [random_crop(image, WHOLE, 0.35, rng) for _ in range(100)]

    assert prepare_for_inference(image, WHOLE)[0, 0, 0] == 255
    assert {crop.shape for crop in crops} == {(32, 64, 3)}
    assert 50 <= sum(crop.max() > 128 for crop in crops) < 100


@pytest.mark.parametrize(
    ("ratio", "expected"), [(1, 224), (1.1, 224), (4 / 3, [192, 256]), (1 / 5, [512, 96])]
)
def test_fit_input_size_keeps_the_area_at_the_median_aspect_ratio(ratio, expected):
    assert fit_input_size(224, np.array([ratio, ratio, 9.0])) == expected


def test_classifier_trains_and_predicts_at_the_shape_of_long_images(tmp_path):
    for seed in range(12):
        save_image(generate_scene(seed, (200, 50)), tmp_path / f"data/class{seed % 2}/{seed}.png")
    keys = {"image_size": None, "quarter_turns": True, "max_batches": 2}

    best = Tiny("classifier", tmp_path / "data").train(tmp_path / "run", **keys).best

    height, width = detvis.load(tmp_path / "run").description.preprocessing["size"]
    assert 3 <= width / height <= 7
    assert detvis.evaluate(tmp_path / "run").metrics["loss"] == pytest.approx(
        best["loss"], abs=1e-5
    )


@pytest.mark.parametrize("class_names", [("L", "J"), ("L", "J", "scene")])
def test_flip_is_off_when_classes_are_mirror_images(class_names, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(30):
        for name in class_names:
            image = generate_scene(number) if name == "scene" else draw_hook(rng, name == "J")
            save_image(image, tmp_path / "data" / name / f"{number}.png")
    tiny = Tiny("classifier", tmp_path / "data")

    with tiny.trial(tmp_path / "auto") as trial, tiny.trial(tmp_path / "set", flip=True) as forced:
        assert (trial.hparams.flip, forced.hparams.flip) == (False, True)


@pytest.mark.parametrize(("names", "expected"), [("even odd", True), ("LeftEye RightEye", False)])
def test_flip_follows_the_class_names_when_content_has_no_handedness(names, expected, tmp_path):
    write_class_directories(tmp_path / "data", range(60))
    for old, new in zip(("even", "odd"), names.split(), strict=True):
        (tmp_path / "data" / old).rename(tmp_path / "data" / new)

    with Tiny("classifier", tmp_path / "data").trial(tmp_path / "run") as trial:
        assert trial.hparams.flip is expected


def test_flip_is_off_when_a_detectors_objects_are_mirror_images(tmp_path):
    rng, rows = np.random.default_rng(1), ["file,class,xmin,ymin,xmax,ymax"]
    for number in range(30):
        image = generate_scene(number, (128, 64))
        for left, name in zip((4, 68), rng.permutation(["L", "J"]), strict=True):
            image.paste(draw_hook(rng, name == "J"), (left, 4))
            rows.append(f"{number}.png,{name},{left},4,{left + 56},60")
        save_image(image, tmp_path / f"data/{number}.png")
    (tmp_path / "data/boxes.csv").write_text("\n".join(rows))

    with Tiny("retinanet", tmp_path / "data").trial(tmp_path / "run") as trial:
        assert trial.hparams.flip is False
