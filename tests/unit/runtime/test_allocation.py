"""What a container checks and sets up before it starts its ranks."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from detvis import UserError
from detvis.errors import TransientError
from detvis.runtime import allocation, container
from detvis.system import hardware


def make_cluster_info(slot_count, gpu_count):
    return SimpleNamespace(slot_ids=list(range(slot_count)), gpu_uuids=["GPU"] * gpu_count)


def test_driver_without_nvidia_smi_is_rejected_if_the_trial_has_slots(tmp_path, monkeypatch):
    monkeypatch.setattr(allocation, "_NVIDIA_DEVICE_FILE", tmp_path / "nvidiactl")
    allocation.require_usable_gpus(make_cluster_info(slot_count=2, gpu_count=0))  # CPU slots.
    (tmp_path / "nvidiactl").touch()
    allocation.require_usable_gpus(make_cluster_info(slot_count=0, gpu_count=0))

    with pytest.raises(UserError, match="nvidia-smi is missing"):
        allocation.require_usable_gpus(make_cluster_info(slot_count=2, gpu_count=0))


def test_gpu_older_than_the_torch_build_is_rejected_without_retry(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    allocation.require_usable_gpus(make_cluster_info(slot_count=1, gpu_count=1))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))

    with pytest.raises(UserError, match=r"capability 7\.0, and torch .* needs 7\.5") as error:
        allocation.require_usable_gpus(make_cluster_info(slot_count=1, gpu_count=1))
    assert not isinstance(error.value, TransientError)
    with pytest.raises(UserError, match=r"capability 7\.0"):
        hardware.choose_device(None)


def test_masters_network_interface_is_the_default_for_nccl_and_gloo():
    variables = {"DET_INTER_NODE_NETWORK_INTERFACE": "ib0", "GLOO_SOCKET_IFNAME": "eth1"}
    info = SimpleNamespace(container_rank=0, container_addrs=["127.0.0.1"])

    with mock.patch.dict(os.environ, variables, clear=True):
        container._describe_group(info, [2])
        actual = os.environ["NCCL_SOCKET_IFNAME"], os.environ["GLOO_SOCKET_IFNAME"]

    assert actual == ("ib0", "eth1")
