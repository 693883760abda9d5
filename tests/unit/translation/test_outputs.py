"""A translation's scale, bit depth and alpha."""

import imagecodecs
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import detvis
from detvis.config.files import read_config
from detvis.images import as_pixels
from detvis.images.windows import compute_level_values, compute_thresholds, to_levels
from detvis.tasks.export import sample_images
from detvis.tasks.translation import models, tiles
from tests.support import ROOT
from tests.translators import random_model

SIZE = {"height": 32, "width": 32}


def make_image(height, width):
    pixels = (255 * sample_images(1, 3, 64, 64)[0]).byte().permute(1, 2, 0).numpy()
    return Image.fromarray(pixels).resize((width, height), Image.BICUBIC)


@pytest.fixture
def identity_generator(monkeypatch):
    monkeypatch.setattr(models.Generators, "translate", lambda _, images, way: images)


@pytest.mark.parametrize("networks", ["post", "paper", "light"])
@pytest.mark.parametrize("is_tiled", [False, True])
def test_load_translates_at_the_training_scale(networks, is_tiled, tmp_path, monkeypatch):
    model = detvis.load(random_model(tmp_path, preprocessing=SIZE, networks=networks))
    monkeypatch.setattr(tiles, "_MOST_WHOLE_PIXELS", 20_000 if is_tiled else 10**6)

    for height, width in [(256, 256), (96, 1152)]:
        image = make_image(height, width)
        scaled = image.resize((32 * width // height, 32), Image.BICUBIC)
        expected, output = np.array(model(scaled), float), model(image)

        assert output.size == image.size
        error = np.abs(np.array(output.resize(scaled.size, Image.BICUBIC)) - expected).mean()
        assert error < np.abs(np.array(scaled) - expected).mean() / 4


@given(st.lists(st.integers(0, 65535), min_size=4, max_size=4, unique=True), st.booleans())
def test_level_tables_agree_with_the_window(ends, has_tails):
    window = tuple(sorted(ends if has_tails else ends[:2]))
    values = np.arange(65536, dtype=np.uint16)
    levels = to_levels(values, window)
    inside = slice(window[0], window[-1] + 1)

    assert np.array_equal(np.searchsorted(compute_thresholds(window), values, "right"), levels)
    restored = compute_level_values(window)[levels[inside]].round().astype(np.uint16)
    assert np.array_equal(to_levels(restored, window), levels[inside])


@pytest.mark.parametrize("channel_count", [1, 3])
def test_predict_writes_the_depth_and_range_of_the_target_domain(channel_count, cyclegan, tmp_path):
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        for domain, low, high, dtype in (("A", 0, 256, "u1"), ("B", 30_000, 42_000, "u2")):
            (directory := tmp_path / "data" / f"{split}{domain}").mkdir(parents=True)
            for index in range(2):
                values = rng.integers(low, high, (40, 48, channel_count), dtype)
                (directory / f"{index}.png").write_bytes(imagecodecs.png_encode(values))
    keys = {"data.source": tmp_path / "data", "data.intensity_window": [30_000, 42_000]}
    run = cyclegan.train(tmp_path / "run", keys, max_batches=1).folder.path

    detvis.predict(run, tmp_path / "data/testA", tmp_path / "out", intensity_window=(0, 255))
    detvis.predict(run, tmp_path / "data/testB", tmp_path / "out", direction="BA")

    to_B, to_A = (
        np.atleast_3d(imagecodecs.png_decode((tmp_path / "out" / name / "0.png").read_bytes()))
        for name in ("A_to_B", "B_to_A")
    )
    assert (to_B.dtype, to_B.shape, to_A.dtype) == (np.uint16, (40, 48, channel_count), np.uint8)
    assert 30_000 <= to_B.min() < to_B.max() <= 42_000
    assert len(np.unique(to_B)) > 256


def test_predict_writes_a_tiff_for_a_signed_range(identity_generator, tmp_path):
    model = random_model(tmp_path, preprocessing=SIZE | {"intensity_window": [-1000, 1000]})
    values = np.random.default_rng(0).integers(-1000, 1000, (32, 32), np.int32)
    Image.fromarray(values).save(tmp_path / "ct.tif")

    detvis.predict(model, tmp_path / "ct.tif", tmp_path / "out")

    output = imagecodecs.tiff_decode((tmp_path / "out/A_to_B/ct.tif").read_bytes())
    assert np.abs(output - values[..., None]).max() <= 2000 / 256


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_load_keeps_alpha_and_translucent_colours(mode, identity_generator, tmp_path):
    alpha = np.zeros((50, 70), np.uint8)
    alpha[5:30, 10:], alpha[30:35] = 255, 128
    image = Image.fromarray(np.dstack([make_image(50, 70), alpha]))
    image = image.quantize() if mode == "P" else image.convert(mode)
    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation: a quarter turn clockwise.
    image.save(path := tmp_path / "a.png", exif=exif)
    expected = np.rot90(np.array(Image.open(path).convert("RGBA"), int), -1)

    output = np.array(detvis.load(random_model(tmp_path, preprocessing=SIZE))(path))

    assert np.array_equal(output[..., 3], expected[..., 3])
    assert np.abs(output - expected)[expected[..., 3] > 100].max() <= 2


def test_load_keeps_a_16_bit_alpha(identity_generator, tmp_path):
    values = np.random.default_rng(0).integers(4096, size=(32, 32, 4), dtype=np.uint16)
    values[..., 3], values[:9, :, 3], values[9, :, 3] = 65535, 0, 40_001
    model = random_model(tmp_path, preprocessing=SIZE | {"intensity_window": [0, 4095]})

    output = detvis.load(model)(values)

    assert np.array_equal(output[..., 3], values[..., 3])
    torch.testing.assert_close(
        *(as_pixels(x, 3, (0, 4095)) for x in (output, values)), atol=1, rtol=0
    )


def test_shipped_configs_select_by_quality_when_they_have_an_extractor():
    configs = [read_config(path) for path in ROOT.glob("configs/cyclegan/*.yaml")]
    metrics = [c["searcher"]["metric"] for c in configs if "extractor" in c["hyperparameters"]]

    assert metrics == ["quality"] * (len(configs) - 1)
