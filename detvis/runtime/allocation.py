"""Checks the slots that a master has allocated to this container."""

import os
import uuid

import determined as det
from determined.common import api, util
from determined.common.api import authentication, bindings, certs

from detvis.errors import UserError

_NVIDIA_DEVICE_FILE = "/dev/nvidiactl"


def create_task_session(info: det.ClusterInfo) -> api.Session:
    """Authenticate with the allocation's token. DET_USER_TOKEN expires 7 days after submission."""
    session = authentication.login_from_task(info.master_url, certs.default_load(info.master_url))
    return session.with_retry(util.get_max_retries_config())


def get_slot_counts(info: det.ClusterInfo) -> list[int]:
    """Return each container's slot count, indexed by container rank.

    `container_slot_counts` lists the chief first and then sorts by container ID, not by rank.
    """
    counts = info.container_slot_counts
    if len(set(counts[1:])) <= 1:
        return counts
    request = bindings.v1AllocationAllGatherRequest(
        allocationId=info.allocation_id,
        requestUuid=str(uuid.uuid4()),
        numPeers=len(counts),
        data={"rank": info.container_rank, "slots": len(info.slot_ids)},
    )
    response = bindings.post_AllocationAllGather(
        create_task_session(info), allocationId=info.allocation_id, body=request
    )
    return [int(node["slots"]) for node in sorted(response.data, key=lambda node: node["rank"])]


def require_usable_gpus(info: det.ClusterInfo) -> None:
    """Fail if the container holds GPUs that PyTorch cannot use, and would run on the CPU."""
    import torch

    from detvis.system.hardware import require_supported_device

    if not info.slot_ids:
        return
    if not info.gpu_uuids:
        if os.path.exists(_NVIDIA_DEVICE_FILE):
            raise UserError(
                f"This container has {_NVIDIA_DEVICE_FILE}, but nvidia-smi is missing or lists no "
                "GPU. Add the driver's directories to the image's PATH and LD_LIBRARY_PATH (on "
                "GKE, /usr/local/nvidia/bin and /usr/local/nvidia/lib64). To run on the CPU, set "
                "resources.slots_per_trial to 0."
            )
        return
    if not torch.cuda.is_available():
        raise UserError(
            f"This container has {len(info.gpu_uuids)} GPUs, but torch {torch.__version__} (CUDA "
            f"{torch.version.cuda}) cannot use them. CUDA 13 needs NVIDIA driver 580 or later. "
            "Update the driver, or set environment.image to an image that supports it."
        )
    require_supported_device(torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
