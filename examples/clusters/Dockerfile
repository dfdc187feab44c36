# The image for rayjob.yaml. From the repository's root:
#   docker build --platform linux/amd64 -f examples/clusters/Dockerfile -t YOUR-REGISTRY/ray-ddp:1 .
# torch's wheels bring CUDA, cuDNN and NCCL, and the node brings the driver.
FROM debian:12-slim

# g++ is for --compile, procps for the head's preStop hook, and wget for KubeRay's probes.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        ca-certificates g++ procps python3-venv wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray \
    && echo 'PATH=/home/ray/ray_ddp_env/bin:$PATH' > /etc/profile.d/ray_ddp.sh

USER 1000
WORKDIR /home/ray
# Some clusters, such as GKE's, mount the driver in /usr/local/nvidia.
ENV HOME=/home/ray \
    PATH=/home/ray/ray_ddp_env/bin:/usr/local/nvidia/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PYTHONPATH=/home/ray/ray_ddp_source \
    PYTHONUNBUFFERED=1 \
    RAY_USAGE_STATS_ENABLED=0

COPY --chown=1000:1000 examples/clusters/node ray_ddp_source/node
RUN UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 PIP_NO_CACHE_DIR=1 bash ray_ddp_source/node/install.sh

# Last, so that a change to the code does not install torch again.
COPY --chown=1000:1000 ray_ddp ray_ddp_source/ray_ddp
