"""What a saved CycleGAN makes of a photo: at any size, in tiles, and with its content measured."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import detvis
from detvis import UserError
from detvis.images import read_image, resize
from detvis.stock.generator import resampled
from detvis.tasks.export import sample_images
from detvis.tasks.translation import models, projected, tiles
from detvis.tasks.translation.metrics import kept_content, quality
from tests.support import FP64, first_step, flat, relative_error
from tests.translators import PROJECTED, random_model


def photo(height, width):
    """Its top is much darker than its bottom, so tiles differ in their statistics."""
    shade = torch.linspace(0.2, 1, height)[:, None]
    grain = torch.rand(3, height, width, generator=torch.Generator().manual_seed(0))
    pixels = (0.8 * sample_images(1, 3, height, width)[0] + 0.2 * grain) * shade
    return (255 * pixels).byte().permute(1, 2, 0).contiguous().numpy()


def translated(model, image):
    return np.array(model(image)).astype(int)


@pytest.mark.parametrize(
    ("keys", "most_error"),
    [
        ({"networks": "post"}, 3),
        ({"networks": "paper"}, 3),
        ({"networks": "light"}, 0.01),
        (PROJECTED, 0.5),
    ],
)
def test_tiles_leave_no_seam_and_give_the_whole_translation(
    keys, most_error, tmp_path, monkeypatch
):
    model = detvis.load(random_model(tmp_path, **keys), tiles=keys is not PROJECTED)
    image = photo(523, 650)
    whole, made, widths = translated(model, image), [], []
    monkeypatch.setattr(tiles, "_MOST_WHOLE_PIXELS", 0)
    normalise = model.network.normalise
    monkeypatch.setattr(
        model.network, "normalise", lambda x: widths.append(x.shape[2]) or normalise(x)
    )
    for side in (1000, 200):
        monkeypatch.setattr(tiles, "_TILE_SIDE", side)
        widths.clear()
        made.append(translated(model, image))

    assert max(widths) <= 320
    assert np.abs(made[1] - made[0]).max() <= 1
    assert np.abs(made[1] - whole).mean() < most_error < np.abs(whole - image).mean() / 3


@pytest.mark.parametrize("keys", [{"networks": "post"}, PROJECTED])
@pytest.mark.parametrize("size", [(1, 1), (3, 5000), (4101, 2), (90, 61)])
def test_a_picture_of_any_shape_keeps_its_size(keys, size, tmp_path):
    assert detvis.load(random_model(tmp_path, **keys))(photo(*size)).size == size[::-1]


@pytest.mark.parametrize("keys", [{"networks": "post"}, PROJECTED])
def test_tiles_stay_close_in_bfloat16(keys, tmp_path, monkeypatch):
    monkeypatch.setattr("detvis.nn.precision.fastest_precision", lambda _: "bf16")
    monkeypatch.setattr(tiles, "_MOST_WHOLE_PIXELS", 0)
    made = []
    for precision in ("fp32", "bf16"):
        (folder := tmp_path / precision).mkdir()
        made.append(
            translated(detvis.load(random_model(folder, precision, **keys)), photo(150, 170))
        )

    assert 0 < np.abs(made[0] - made[1]).mean() < 2


def test_a_projected_step_stays_close_in_bfloat16(cyclegan, tmp_path):
    (losses, gradient), (expected_losses, expected) = (
        first_step(cyclegan, tmp_path, precision=precision, **PROJECTED)
        for precision in ("bf16", "fp32")
    )

    torch.testing.assert_close(losses, expected_losses, rtol=0.05, atol=0)
    assert torch.cosine_similarity(gradient, expected, dim=0) > 0.9


def test_each_projected_player_learns_from_its_own_loss_alone(cyclegan, tmp_path):
    with cyclegan.trial(tmp_path, FP64, **PROJECTED) as trial:
        losses = trial.compute_losses(next(iter(trial.build_training_data_loader())))
        for player, name, times in (("generators", "loss_G", 1), ("discriminators", "loss_D", 2)):
            weights = [w for w in getattr(trial.network, player).parameters() if w.requires_grad]
            found, expected = (
                flat(torch.autograd.grad(loss, weights, retain_graph=True))
                for loss in (losses["loss"], times * losses[name])
            )

            assert relative_error(found, expected) < 1e-9


def test_a_projected_model_gives_one_picture_at_every_scale(tmp_path):
    model, large = detvis.load(random_model(tmp_path, **PROJECTED)), photo(768, 768)
    small = resize(torch.from_numpy(large), (256, 256), "bicubic", True)
    expected = models.to_uint8(model.network.round_trip(small[None], "A").translated)[0].numpy()
    shrunk = resize(torch.from_numpy(np.array(model(large))), (256, 256), "bicubic", True)

    assert np.abs(translated(model, small.numpy()) - expected).max() <= 1
    change = np.abs(expected.astype(int) - small.numpy()).mean()
    assert np.abs(expected.astype(int) - shrunk.numpy()).mean() < change / 5


@given(st.integers(1, 40), st.integers(2, 40))
def test_resampling_is_pytorchs_antialiased_bicubic(height, width):
    maps = sample_images(1, 2, 13, 17)
    expected = nn.functional.interpolate(maps, (height, width), mode="bicubic", antialias=True)

    found = resampled(maps, torch.tensor([height, width]))

    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_packed_maps_come_apart_again():
    widths = [3, 5, 2, 7]
    maps = [torch.rand(2, width, 16 >> n, 24 >> n) for n, width in enumerate(widths)]

    torch.testing.assert_close(projected.unpacked(projected.packed(maps), widths), maps)


def test_a_view_at_its_widest_is_the_image_or_its_mirror():
    images = torch.rand(2, 3, 8, 12)
    draws = torch.tensor([[1, 0.3, 0.9, flip, 0.5, 0.5] for flip in (0.9, 0.1)])

    expected = torch.stack([images[0], images[1].flip(2)])
    torch.testing.assert_close(projected.viewed(images, draws), expected)


def test_the_backbone_starts_from_its_weights_and_keeps_them(cyclegan, tmp_path):
    weights = timm.create_model("test_efficientnet").state_dict()
    safetensors.torch.save_file(weights, file := tmp_path / "start.safetensors")
    keys, grey = PROJECTED | {"pretrained": str(file)}, {"data.channels": 1}
    cyclegan.train(tmp_path / "run", grey, max_batches=2, **keys)
    file.unlink()  # A checkpoint holds all that a resume needs.
    run = cyclegan.train(tmp_path / "run", grey, **keys)

    saved = safetensors.torch.load_file(run.folder.model / "model.safetensors")
    prefix = "generators.backbone.model."
    kept = {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}
    assert len(kept) > 50
    assert all(value.equal(weights[name]) for name, value in kept.items())
    assert saved["generators.G_AB.last.weight"].any()
    assert detvis.load(run.folder.path)(photo(40, 50)).mode == "L"
    assert detvis.evaluate(run.folder.path).metrics == pytest.approx(
        {name: value for name, value in run.best.items() if name.startswith(("loss", "content"))},
        rel=1e-4,
    )


@pytest.mark.parametrize(
    ("more", "keys", "message"),
    [
        ({"data.img_height": 40}, PROJECTED, "need multiples of 32"),
        ({}, PROJECTED | {"backbone": "test_vit"}, "does not give feature maps"),
        ({}, {"pretrained": "timm/resnet18.a1_in1k"}, "have no pretrained backbone"),
    ],
)
def test_what_cannot_be_projected_is_refused(more, keys, message, cyclegan, tmp_path):
    with pytest.raises(UserError, match=message):
        cyclegan.train(tmp_path, more, **keys)


def test_content_tells_a_recolouring_from_another_picture_and_a_negative(shared):
    files = sorted((shared / "data/apple2orange/testA").iterdir())[:16]
    images = torch.stack([read_image(str(file), 3) for file in files]).permute(0, 3, 1, 2) / 255
    recoloured = images.roll(1, 1) * torch.tensor([0.9, 0.6, 0.4])[:, None, None] + 0.1

    assert kept_content(images, images) == pytest.approx([1] * 16, abs=1e-5)
    assert kept_content(images, recoloured).min() > 0.9
    assert kept_content(images, images.roll(1, 0)).mean().abs() < 0.05
    assert kept_content(images, images * 0).abs().max() < 0.01
    assert kept_content(images, -images).max() < -0.99


@given(st.floats(0, 0.9), st.floats(0.2, 1), st.floats(0.01, 1))
def test_a_translation_outranks_a_copy_and_an_unrelated_picture(share, content, untranslated):
    ours = quality(share * untranslated, untranslated, content)

    assert ours > quality(untranslated, untranslated, 1) == 0
    assert ours > quality(0, untranslated, 0) == 0
    assert quality(3 * untranslated, untranslated, content) < quality(
        2 * untranslated, untranslated, content
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_inverted_colours_are_warned_of_once(sign, cyclegan, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(
        models.Generators, "translate", lambda _, images, way: images * (way == "AB" or sign)
    )
    own_size = {"data.img_height": 72, "data.img_width": 72}
    run = cyclegan.train(tmp_path, own_size, validate_every=1)
    warnings = capsys.readouterr().err
    notes = detvis.evaluate.__wrapped__(tmp_path).notes

    assert (run.best["content_AB"], run.best["content_BA"]) == pytest.approx((1, sign), abs=1e-4)
    assert warnings.count("inverts") == warnings.count("from B to A inverts") == (sign < 0)
    assert any("inverts colours" in note for note in notes) == (sign < 0)
