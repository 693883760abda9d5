"""Weights and description change together, and the threshold is that of the weights."""

import json
import os
from contextlib import suppress

import pytest

from detvis.system.model_files import WEIGHTS_FILE, find_description, recover_model, replace_model


def read_pair(directory):
    return (directory / WEIGHTS_FILE).read_bytes(), find_description(directory).read_bytes()


@pytest.mark.parametrize("rename_count", range(5))
def test_replace_model_is_atomic_when_interrupted_at_any_rename(
    rename_count, tmp_path, monkeypatch
):
    replace_model(tmp_path, b"old", b"old")
    remaining, rename = iter(range(rename_count)), type(tmp_path).replace

    def rename_or_stop(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return rename(*arguments)

    with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
        patch.setattr(type(tmp_path), "replace", rename_or_stop)
        replace_model(tmp_path, b"new", b"new")

    expected = (b"new" if rename_count > 2 else b"old",) * 2
    assert read_pair(tmp_path) == expected
    recover_model(tmp_path)
    assert read_pair(tmp_path) == expected
    assert sorted(os.listdir(tmp_path)) == ["model.json", "model.safetensors"]


def test_final_checkpoint_and_model_have_the_threshold_of_the_final_validation(
    faster_rcnn, tmp_path
):
    result = faster_rcnn.train(tmp_path, epochs=1, checkpoint_every=1, validate_every=5)

    for model in (result.folder.model, result.folder.latest().path / "model"):
        inference = json.loads((model / "model.json").read_text())["inference"]
        assert inference["threshold"] == result.best["threshold"]
