# CPU:  docker build -t conceptserve .
# CUDA: docker build -t conceptserve --build-arg TORCH_INDEX= .
# BASE_IMAGE must be Debian, with Python 3.14 on PATH as `python`.
ARG BASE_IMAGE=python:3.14-slim-trixie

FROM ${BASE_IMAGE} AS build
# If it is empty, PyTorch comes from PyPI, whose Linux build has CUDA.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# For building behind a mirror of PyPI or of the Hugging Face hub.
ARG PIP_INDEX_URL
ARG HF_ENDPOINT
ARG HF_HUB_DISABLE_XET
ARG HF_HUB_DOWNLOAD_TIMEOUT
ARG HF_HUB_ETAG_TIMEOUT
COPY . /source
RUN python -m venv /opt/conceptserve && /source/deploy/image/install /opt/conceptserve

FROM ${BASE_IMAGE}
# The font is for Chinese, Japanese and Korean names in overlays.
RUN apt-get update \
    && apt-get install -y --no-install-recommends default-jre-headless fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/conceptserve /opt/conceptserve
USER 65534:65534
WORKDIR /tmp
ENV CONCEPTSERVE_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8080 50051
ENTRYPOINT ["/opt/conceptserve/bin/entrypoint"]
CMD ["serve"]
