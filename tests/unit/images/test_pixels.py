"""Deep, many-banded and oddly tagged images look the same in training and in prediction."""

import json
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import detvis
from detvis import UserError
from detvis.images import examine, read_image
from detvis.images.windows import to_levels
from detvis.settings import ClassifierData, CycleGANData
from detvis.sources.classification import load_classification, survey_classification
from detvis.sources.unpaired import load_unpaired
from detvis.tasks.translation import crops
from tests import exports
from tests.exports import counted, noise
from tests.support import optional

imagecodecs = optional("imagecodecs")

ENCODERS = {
    "png": imagecodecs.png_encode,
    "tif": lambda values: imagecodecs.tiff_encode(values, compression="lzw"),
    "planes.tif": lambda values: imagecodecs.tiff_encode(
        np.moveaxis(values, 2, 0).copy(),
        planarconfig="separate",
        photometric="minisblack",
        extrasample="unspecified",
    ),
}


def write_classes(folder, make, suffix="png"):
    for n in range(10):
        (file := folder / "ab"[n % 2] / f"{n}.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(ENCODERS[suffix](make(np.random.default_rng(n))))
    return folder


def load(source, **keys):
    return load_classification(ClassifierData(source=str(source), **keys))


@pytest.mark.parametrize("bits", [10, 12, 16])
@pytest.mark.parametrize("suffix", ENCODERS)
def test_deep_colour_spans_all_levels(bits, suffix, tmp_path):
    def make(rng):
        levels = rng.integers(256, size=(40, 30, 3))
        levels[0, :2] = [(0, 0, 0), (255, 100, 7)]
        return (levels * (2**bits - 1) // 255).astype("u2")

    pixels = load(write_classes(tmp_path / "set", make, suffix)).train.read(0)

    assert pixels.shape == (40, 30, 3)
    assert pixels[0, 1].tolist() == pytest.approx([255, 100, 7], abs=1)


def test_rare_bright_objects_stay_apart_from_each_other_and_from_the_ground(tmp_path):
    def make(rng):
        values = rng.integers(90, 120, size=(200, 200)).astype("u2")
        values[:2, :2], values[9:11, :2] = 900, 40_000
        return values

    pixels = load(write_classes(tmp_path / "set", make)).train.read(0, 1)

    assert pixels[20:].max() + 15 < pixels[0, 0] < pixels[9, 0] - 15
    assert pixels[20:].max() - pixels[20:].min() > 128


def test_a_stray_8_bit_image_leaves_the_window_alone(tmp_path):
    source = write_classes(
        tmp_path / "set", lambda rng: rng.integers(32_000, 33_000, (99, 99), "u2")
    )
    noise(source / "a" / "screenshot.png")

    assert load(source).window == (32_000, 32_999)


@given(st.lists(st.integers(0, 65535), min_size=4, max_size=4, unique=True).map(sorted))
def test_a_window_keeps_the_order_of_values(window):
    levels = to_levels(np.arange(65536, dtype="u2"), window)

    assert (np.diff(levels.astype(int)) >= 0).all()
    assert (levels == to_levels(np.arange(65536, dtype="i4"), window)).all()
    assert levels[window[0]] == 0


def test_each_domain_has_its_window_in_training_and_in_prediction(cyclegan, tmp_path):
    for n in range(6):
        for domain, low, high in (("A", 32_000, 33_000), ("B", 0, 400)):
            values = np.random.default_rng(n).integers(low, high, (32, 32)).astype("u2")
            (file := tmp_path / f"set/train{domain}/{n}.png").parent.mkdir(
                exist_ok=True, parents=True
            )
            Image.fromarray(values).save(file)
    splits = load_unpaired(CycleGANData(source=str(tmp_path / "set")))
    run = cyclegan.train(tmp_path / "run", {"data.source": tmp_path / "set"}, max_batches=1)

    for images, direction in zip(splits.validation, ("AB", "BA"), strict=True):
        assert len(images.read(0).unique()) > 200
        model = detvis.load(run.folder.path, direction=direction)
        assert model.read(images.path(0)).equal(images.read(0))
    scored = detvis.evaluate(run.folder.path).metrics
    assert scored["loss_cycle"] == pytest.approx(run.best["loss_cycle"], abs=1e-5)


def test_an_8_bit_model_gets_12_bit_images_at_their_brightness(trained, classifier, tmp_path):
    run, plain, deep = trained("classifier").folder.path, tmp_path / "plain", tmp_path / "deep"
    for n, file in enumerate(classifier.source.glob("val/*/*.jpg")):
        levels = np.array(Image.open(file)) // (8 if n else 1)  # All but one are dark.
        for folder, values in ((plain, levels), (deep, levels.astype("u2") * 16)):
            (folder / file.parent.name).mkdir(parents=True)
            (folder / file.parent.name / "a.png").write_bytes(imagecodecs.png_encode(values))

    tables = [
        detvis.predict(run, folder, f"{folder}-out", intensity_window=(0, 4095))
        .written[0]
        .read_text()
        for folder in (plain, deep)
    ]

    assert tables[0] == tables[1]
    scored = detvis.evaluate(run, deep, overrides={"data.intensity_window": [0, 4095]})
    assert scored.metrics == detvis.evaluate(run, plain).metrics


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_a_fourth_band_is_counted_and_does_not_tint_the_colours(suffix, tmp_path):
    def make(rng):
        values = rng.integers(256, size=(20, 20, 4)).astype("u1")
        values[0, 0] = 10, 120, 200, 30
        return values

    survey = survey_classification(
        ClassifierData(source=str(write_classes(tmp_path / "a", make, suffix)))
    )

    assert survey.used["train"].read(0)[0, 0].tolist() == [10, 120, 200]
    assert counted(survey) == {("unused", "fourth band"): 10}


def test_pages_and_many_bands_are_named(trained, tmp_path):
    source = write_classes(tmp_path / "set", lambda rng: rng.integers(256, size=(9, 9), dtype="u1"))
    stack = noise(source / "a/stack.tif", save_all=True, append_images=[Image.new("RGB", (24, 16))])

    with pytest.raises(
        UserError, match=r"stack\.tif has several pages.*`pages` to data\.leave_out"
    ):
        load(source)
    assert len(load(source, leave_out="pages").train) == 9
    with pytest.raises(UserError, match="has 2 pages"):
        detvis.load(trained("classifier").folder.path)(stack)
    stack.write_bytes(ENCODERS["planes.tif"](np.zeros((9, 9, 7), "u2")))
    with pytest.raises(UserError, match="has 7 bands"):
        load(source)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}])
def test_a_grey_tiff_turns_as_a_png_does(orientation, options, tmp_path):
    image, exif = Image.open(noise(tmp_path / "a.png")).convert("L"), Image.Exif()
    exif[0x0112] = orientation
    image.save(png := str(tmp_path / "a.png"), exif=exif)
    image.save(tiff := str(tmp_path / "a.tif"), exif=exif, **options)

    for upright in (True, False):
        assert read_image(tiff, upright=upright).equal(read_image(png, upright=upright))
    assert examine(tiff)[:3] == examine(png)[:3] == (16, 24, orientation)


@pytest.mark.parametrize(
    "entry", [(0x011A, 2, 4, 0x61626300), (0x8769, 4, 1, 9999), (0x0132, 11, 1, 1)]
)
def test_a_tag_of_the_wrong_type_does_not_keep_a_photo_from_turning(entry, tmp_path):
    tags = struct.pack(">HHHIHH", 2, 0x0112, 3, 1, 6, 0) + struct.pack(">HHII", *entry)
    file = noise(tmp_path / "a.jpg", exif=b"Exif\0\0MM\0*\0\0\0\x08" + tags + bytes(4))

    assert examine(str(file)).orientation == 6
    assert read_image(str(file)).shape == (24, 16, 3)


def test_photos_that_are_upside_down_follow_those_on_their_side(tmp_path):
    def upright_with(size_of_turned, **keys):
        photos = exports.row_of_photos(3) + exports.row_of_photos(1, "val")
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        exports.write_voc(folder, photos)
        sizes = [*size_of_turned, (80, 60), (80, 60)]
        for photo, size, orientation in zip(photos, sizes, (6, 8, 1, 3), strict=True):
            exif = Image.Exif()
            exif[0x0112] = orientation
            noise(folder / photo.split / photo.name, size, exif=exif)
        return bool(exports.load(folder, **keys).validation.upright[0])

    assert not upright_with([(80, 60), (80, 60)])
    assert upright_with([(60, 80), (60, 80)])
    with pytest.raises(UserError, match=r"data\.exif"):
        upright_with([(80, 60), (60, 80)])
    assert not upright_with([(80, 60), (60, 80)], exif="stored")


def test_a_thin_image_is_never_scaled_whole(monkeypatch):
    sizes, resize = [], crops.resize
    monkeypatch.setattr(
        crops, "resize", lambda *given, **named: sizes.append(given[1]) or resize(*given, **named)
    )
    line = torch.arange(20_000).div(80).byte()[None, :, None].expand(1, -1, 3)

    for place, level in ((0.0, 0), (0.5, 125), (0.999999, 249)):
        assert crops.crop(line, (64, 64), 1.12, (place, place)).unique().tolist() in (
            [level],
            [level - 1],
            [level - 1, level],
        )
    assert set(sizes) == {(64, 64)}


def test_the_shared_cases_about_pixels(shared):
    def case(name):
        folder = shared / "cases" / name
        return str(folder / "data"), json.loads((folder / "expected.json").read_text())

    source, wanted = case("colour_12_bit")
    assert load(source).train.read(0).max() >= wanted["brightest_at_least"]
    source, wanted = case("fourth_band_as_alpha")
    first = read_image(f"{source}/field/{wanted['first_image']}")
    assert first[0, 0].tolist() == wanted["first_pixel_rgb"]
    source, wanted = case("cyclegan_domains_differ_in_range")
    for images in load_unpaired(CycleGANData(source=source)).train:
        pixels = torch.stack([images.read(n, 1) for n in range(len(images))])
        assert pixels.max() - pixels.min() >= wanted["levels_spanned_in_each_domain_at_least"]
