"""What a run leaves in its event files."""

import time

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import detvis
from detvis.runtime import callbacks
from detvis.sources.records import Images

OF_A_DETECTOR = {"truth and detections/0", "AP of each class/disc"}
OF_A_DETECTOR |= {"precision and recall/disc", "confusion matrix", "worst images/0"}
OF_A_DETECTOR |= {"cost in map_50/wrong class", "Determined/val_threshold"}
TAGS = {
    "retinanet": OF_A_DETECTOR,
    "faster_rcnn": OF_A_DETECTOR,
    "cyclegan": {"translations", "Determined/loss_D"},
    "classifier": {"guesses", "confusion matrix", "worst mistakes", "precision and recall/disc"},
}
WAITING = "Determined/share_waiting_for_data"


def last_values(run):
    events = EventAccumulator(str(run.folder.tensorboard))
    events.Reload()
    tags = events.Tags()["tensors"]
    return {tag: make_ndarray(events.Tensors(tag)[-1].tensor_proto) for tag in tags}


def test_each_trial_shows_its_figures_and_pictures(tiny, trained):
    common = {"Determined/lr", "Determined/images_per_second", "_hparams_/session_start_info"}

    assert last_values(trained(tiny.model)).keys() >= TAGS[tiny.model] | common | {WAITING}


def test_a_class_has_the_ap_and_curve_that_evaluate_gives(trained):
    run = trained("retinanet")
    shown = last_values(run)

    for row in detvis.evaluate(run.folder.path).classes:
        assert shown[f"AP of each class/{row['name']}"] == pytest.approx(row["map"], abs=1e-5)
        right, _, _, missed, _, _ = shown[f"precision and recall/{row['name']}"]
        assert set(right + missed) == {row["boxes"]}


@pytest.mark.parametrize("percent", [6, 8, 10])
def test_a_curve_has_true_thresholds(percent, trained):
    """TensorBoard takes a curve's points for those of even steps from 0 to 1."""
    run = trained("retinanet")
    *_, precision, recall = last_values(run)["precision and recall of all classes"]

    metrics = detvis.evaluate(run.folder.path, threshold=percent / 100).metrics

    assert len(recall) == 101 and recall[percent] > 0
    assert precision[percent] == pytest.approx(metrics["precision"])
    assert recall[percent] == pytest.approx(metrics["recall"])


def test_waiting_is_the_loaders_time_alone(cyclegan, tmp_path, monkeypatch):
    """On a clock that moves only while an image is read."""
    now, read = [0.0], Images.read
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(Images, "read", lambda *a: now.append(now.pop() + 1) or read(*a))

    run = cyclegan.train(tmp_path / "run", {"data.sample_interval": 0, "data.n_cpu": 0})

    assert last_values(run)[WAITING] == 1


@pytest.mark.parametrize(("limit", "warnings"), [(callbacks._COLLAPSED_LOSS, 0), (100, 1)])
def test_a_discriminator_loss_near_zero_is_warned_of_once(
    limit, warnings, cyclegan, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(callbacks, "_COLLAPSED_LOSS", limit)
    cyclegan.train(tmp_path / "run", {"scheduling_unit": 1})

    assert capsys.readouterr().err.count("loss_D has sunk") == warnings
