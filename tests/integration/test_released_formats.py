"""Runs that a release stopped halfway. `format_N/` has those of model format N."""

import re
import shutil
from typing import NamedTuple

import pytest
import timm
import torch

import detvis
from tests.support import ROOT, last_weights, metric_lines, weights

pytestmark = pytest.mark.core


@pytest.fixture(params=["format_1", "format_2", "format_3"])
def release(request, tmp_path, monkeypatch):
    for name in {"format_1", request.param}:  # They share the first one's images.
        shutil.copytree(ROOT / "tests" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / request.param)
    return request.param


def test_its_checkpoint_resumes_to_the_figure_of_that_release(release):
    result = detvis.train("config.yaml", {"hyperparameters.max_batches": 6}, out="run")

    assert result.steps == (3, 6, 6)
    assert result.best["loss_cycle"] == pytest.approx(0.49393, abs=2e-4)


def test_a_key_that_it_never_had_must_keep_its_default(release):
    torch.save(timm.create_model("test_efficientnet").state_dict(), file := "test_efficientnet.pt")
    with pytest.raises(detvis.UserError, match="extractor null, and the config now says"):
        detvis.train("config.yaml", {"hyperparameters.extractor": file}, out="run")


def test_its_model_is_scored_exported_and_started_from(release, monkeypatch):
    monkeypatch.setattr("detvis.nn.precision.fastest_precision", lambda _: "fp32")
    model = "run/checkpoints"

    with pytest.raises(detvis.UserError, match=f"has no model yet.* a checkpoint in {model}"):
        detvis.load("run")
    assert detvis.evaluate(model).metrics["loss_cycle"] == pytest.approx(0.5012755, abs=1e-5)
    assert detvis.export(model, "torch", "g.pt").files[0].exists()
    started = detvis.train("config.yaml", {"hyperparameters.init_from": model}, out="next")
    assert started.best["loss_cycle"] < 0.499


def test_a_run_with_the_hold_out_of_format_2_keeps_it(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/format_2_hold_out", tmp_path / "release"))
    for domain in ("trainA", "trainB"):
        shutil.copytree(ROOT / "tests/format_1/images" / domain, f"images/{domain}")
    monkeypatch.setattr("detvis.nn.precision.fastest_precision", lambda _: "fp32")

    scored = detvis.evaluate("run/checkpoints")
    resumed = [
        detvis.train("config.yaml", {"hyperparameters.max_batches": 4}, out="run") for _ in "ab"
    ]

    assert scored.metrics["loss_cycle"] == pytest.approx(0.5694387, abs=1e-5)
    assert [result.steps.before for result in resumed] == [3, 4]
    assert resumed[1].best["loss_cycle"] == pytest.approx(0.566666, abs=2e-4)
    assert detvis.evaluate("run").images == 2
    assert detvis.evaluate(detvis.train("config.yaml", out="new").folder.path).images == 3


class ReleaseResults(NamedTuple):
    """What commit a61b7ee computed from a stored run."""

    image: str
    top_scores: list
    # After resuming from step 3 to step 6.
    loss: float
    update_norm: float


# RetinaNet has Muon and EMA, Faster R-CNN has SGD, and the classifier has AdamW. Most channels of
# the detectors' heads were zeroed before training, so that the archives are small.
FORMAT_3_RUNS = {
    "retinanet": ReleaseResults(
        "val_00001.jpg", [0.1375879, 0.1365995, 0.1356163], 1.085369, 0.419669
    ),
    "faster_rcnn": ReleaseResults(
        "val_00001.jpg", [0.2569368, 0.2569215, 0.2569211], 2.396868, 0.00718398
    ),
    "classifier": ReleaseResults("disc/val_00000.jpg", [0.9984515], 1.2595, 0.177419),
}


@pytest.fixture(params=FORMAT_3_RUNS)
def release_results(request, tmp_path, monkeypatch):
    """Unpacks the run, its config and its images in the working directory."""
    shutil.unpack_archive(ROOT / f"tests/format_3/{request.param}.tar.xz", tmp_path / "release")
    monkeypatch.chdir(tmp_path / "release")
    return FORMAT_3_RUNS[request.param]


def test_stored_supervised_run_resumes_as_its_release_did(release_results, tmp_path):
    stored_weights = weights(tmp_path / "release/run")
    # A user's config omits the keys whose defaults have changed since.
    config = tmp_path / "release/config.yaml"
    config.write_text(
        re.sub(r"(?m)^ +(flip|max_detections|reader_version):.*$", "", config.read_text())
    )

    result = detvis.train("config.yaml", {"hyperparameters.max_batches": 6}, out="run")

    assert result.steps == (3, 6, 6)
    training_report = metric_lines(result.folder.path)[-2]
    assert training_report["loss"] == pytest.approx(release_results.loss, rel=1e-4)
    update_norm = (last_weights(result) - stored_weights).norm().item()
    assert update_norm == pytest.approx(release_results.update_norm, rel=1e-3)


def test_stored_supervised_model_predicts_as_its_release_did(release_results, tmp_path):
    validation = metric_lines(tmp_path / "release/run")[-1]

    prediction = detvis.load("run")(f"images/val/{release_results.image}")
    metrics = detvis.evaluate("run").metrics

    scores = prediction.scores[:3] if hasattr(prediction, "scores") else [prediction.confidence]
    assert list(scores) == pytest.approx(release_results.top_scores, abs=1e-6)
    name = "map" if "map" in validation else "loss"
    assert metrics[name] == pytest.approx(validation[name], abs=1e-5)
