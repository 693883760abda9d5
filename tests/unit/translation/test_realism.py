"""KID and FID: the arithmetic, the extractor, and their place in a run."""

import pytest
import safetensors.torch
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st

import detvis
from detvis import UserError
from detvis.sources import shapes
from detvis.tasks.translation import distances
from detvis.tasks.translation.distances import FeatureSet, frechet_distance, kernel_distance
from detvis.tasks.translation.extractor import Extractor
from tests.support import FP64, Tiny, optional, relative_error

inception = optional("pytorch_fid.inception")
fid, kid = (optional(f"torchmetrics.image.{name}") for name in ("fid", "kid"))

CPU = torch.device("cpu")
KID = {"searcher.metric": "kid"}


def features(seed, count, width=12):
    rng = torch.Generator().manual_seed(seed)
    return torch.rand(count, width, generator=rng).double() * (1 + seed % 3)


@given(st.integers(0, 1000), st.integers(2, 40))
def test_kid_is_that_of_torchmetrics(seed, count):
    first, other = features(seed, count), features(seed + 1, count)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "_ROWS_AT_ONCE", 7)
        ours = kernel_distance(FeatureSet(first), FeatureSet(other))

    assert ours == pytest.approx(kid.poly_mmd(first, other).item(), abs=1e-9)


@given(st.integers(0, 1000), st.integers(2, 40), st.integers(2, 40))
def test_fid_is_that_of_torchmetrics_with_fewer_images_than_features_too(seed, m, n):
    first, other = features(seed, m), features(seed + 1, n)
    expected = fid._compute_fid(first.mean(0), first.T.cov(), other.mean(0), other.T.cov())
    ours = frechet_distance(FeatureSet(first), FeatureSet(other))

    assert ours == pytest.approx(expected.item(), rel=1e-5)


def test_kid_has_no_bias_on_small_sets_of_unequal_size():
    same = [
        kernel_distance(FeatureSet(features(3 * n, 2)), FeatureSet(features(3 * n + 3, 5)))
        for n in range(999)
    ]
    figures = torch.tensor(same)

    assert figures.mean().abs() < 3 * figures.std() / len(same) ** 0.5


def test_the_standard_inception_layout_gives_the_features_of_pytorch_fid(tmp_path, monkeypatch):
    torch.manual_seed(0)
    weights = inception._inception_v3(num_classes=1008, aux_logits=False, weights=None).state_dict()
    for value in weights.values():
        if value.dim() == 4:
            torch.nn.init.kaiming_normal_(value)
    torch.save(weights, tmp_path / "pt_inception.pth")
    monkeypatch.setattr(inception, "load_state_dict_from_url", lambda *_, **__: weights)
    images = torch.randint(256, (2, 40, 56, 3), dtype=torch.uint8)

    extractor = Extractor(str(tmp_path / "pt_inception.pth"), None, CPU)
    (expected,) = inception.InceptionV3().eval()(images.permute(0, 3, 1, 2) / 255)

    assert relative_error(extractor(images), expected.flatten(1)) < 1e-4
    assert "not comparable" in extractor.caption()  # The layout alone does not make them standard.


def test_weights_of_another_network_are_refused(tmp_path):
    safetensors.torch.save_file({"weight": torch.ones(1)}, tmp_path / "other.safetensors")
    with pytest.raises(UserError, match="not those of a network that timm has"):
        Extractor(str(tmp_path / "other.safetensors"), None, CPU)


@pytest.fixture(scope="module")
def extractor(tmp_path_factory):
    torch.manual_seed(0)
    file = tmp_path_factory.mktemp("extractor") / "test_efficientnet.safetensors"
    model = timm.create_model("test_efficientnet")
    for _ in range(30):  # So that its norms pass on what differs between images.
        model(torch.randn(4, 3, 32, 32))
    safetensors.torch.save_file(model.state_dict(), file)
    return str(file)


def test_kid_is_the_same_on_any_slots_and_in_evaluate(extractor, tmp_path, monkeypatch):
    shapes.write_translation(tmp_path / "data", train=4, validation=3)
    tiny, seen, extract = Tiny("cyclegan", tmp_path / "data"), [], Extractor.__call__
    monkeypatch.setattr(Extractor, "__call__", lambda *a: seen.append(len(a[1])) or extract(*a))
    runs = [
        tiny.train(tmp_path / f"{n}", KID | FP64, slots=n, extractor=extractor, validate_every=1)
        for n in (1, 4)
    ]

    assert sum(seen) == 6 + 3 * 6  # The real images once, their translations at each validation.
    assert runs[0].best["kid"] == pytest.approx(
        (runs[0].best["kid_AB"] + runs[0].best["kid_BA"]) / 2
    )
    assert abs(runs[0].best["kid"]) > 1e-4
    for name in ("kid_AB", "kid_BA", "kid_untranslated", "content", "quality"):
        assert runs[1].best[name] == pytest.approx(runs[0].best[name], rel=1e-6)
    result = detvis.evaluate(tmp_path / "4")
    assert result.metrics["kid"] == pytest.approx(runs[0].best["kid"], rel=1e-5)
    assert result.metrics["fid"] > 0
    assert extractor in result.notes[0]


def test_a_lone_validation_image_is_joined_by_another(cyclegan, extractor, tmp_path, capsys):
    best = cyclegan.train(tmp_path / "run", KID, extractor=extractor, max_batches=1).best

    assert "a training image moves to validation" in capsys.readouterr().out
    assert detvis.evaluate(tmp_path / "run").metrics["kid"] == pytest.approx(best["kid"], rel=1e-4)
    with pytest.raises(UserError, match="at least two images"):
        detvis.evaluate(tmp_path / "run", cyclegan.source)
