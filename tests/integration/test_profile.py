"""`detvis profile`, on a clock that moves only where the test says."""

import time

import pytest
import torch

import detvis
from detvis.sources.records import BoxedImages
from tests.support import get_cli_output


def test_time_goes_to_the_part_that_took_it(retinanet, monkeypatch):
    now = [0.0]

    def taking(seconds, function):
        return lambda *a, **k: now.append(now.pop() + seconds) or function(*a, **k)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(BoxedImages, "read", taking(1, BoxedImages.read))
    monkeypatch.setattr(torch.Tensor, "backward", taking(0.25, torch.Tensor.backward))
    more = {"resources.slots_per_trial": 2, "data.n_cpu": 0}
    keys = retinanet.overrides(more, min_size=256, max_size=400, micro_batch_size=1)

    result = detvis.profile(retinanet.config, keys, steps=2)

    parts = {"loading": 2, "copying": 0, "forward": 0, "backward": 0.5, "optimizer": 0}
    assert result.timings.seconds == parts
    assert result.epoch_seconds == pytest.approx(3 * 2.5)
    assert 0 < result.timings.padding < 0.6
    assert "enlarged 2.0 times" in result.advice[0]
    assert "80% of a step waits for images: raise data.n_cpu" in result.advice[1]


@pytest.mark.parametrize("model", ["cyclegan", "classifier"])
def test_the_command_prints_each_part_and_leaves_nothing(model, request, tmp_path, monkeypatch):
    arguments = request.getfixturevalue(model).command("")[2:-2]
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")

    printed = get_cli_output("profile", *arguments)

    for word in [
        "loading",
        "copying",
        "forward",
        "backward",
        "optimizer",
        "padding",
        "memory",
        "epoch",
    ]:
        assert word in printed
    assert not list((tmp_path / "here").iterdir())
