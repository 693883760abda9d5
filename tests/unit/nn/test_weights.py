"""Where pretrained weights are looked up without a network."""

import pytest
import safetensors.torch
import torch
from huggingface_hub import constants

from detvis import UserError
from detvis.errors import TransientError
from detvis.nn.weights import read_pretrained


@pytest.fixture
def offline_hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "hub"


def test_default_hub_cache_is_used_with_downloaded_path(offline_hub_cache, tmp_path):
    repository, revision = offline_hub_cache / "models--owner--name", "0" * 40
    (snapshot := repository / "snapshots" / revision).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    safetensors.torch.save_file({"bias": torch.ones(2)}, snapshot / "model.safetensors")

    assert read_pretrained("owner/name", str(tmp_path))["bias"].tolist() == [1, 1]


def test_offline_cache_miss_is_not_retried(offline_hub_cache, tmp_path):
    with pytest.raises(UserError, match="HF_HUB_OFFLINE") as error:
        read_pretrained("owner/name", str(tmp_path))

    assert not isinstance(error.value, TransientError)
