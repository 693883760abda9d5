# An image for detvis's trials and their TensorBoards. Its containers need no package index.
# The trials' code is not in it: `det experiment create` uploads that.
FROM python:3.11-slim-bookworm

# torch.compile and Triton call g++. NCCL loads the RDMA libraries at run time, and falls back to
# TCP without them. `det shell` starts sshd, with host keys from the master.
# Debian removes old versions, so none is pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        g++ ibverbs-providers libibverbs1 librdmacm1 openssh-server \
    && rm -rf /var/lib/apt/lists/* /etc/ssh/ssh_host_* \
    && mkdir -p /run/sshd

# torch's wheels bring CUDA. No virtual environment: a master runs `pip install --user`.
COPY image-requirements.txt /opt/detvis/image-requirements.txt
RUN pip install --no-cache-dir --no-deps --requirement /opt/detvis/image-requirements.txt \
    && pip check

ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver and nvidia-smi here.
ENV PATH=$PATH:/usr/local/nvidia/bin
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
