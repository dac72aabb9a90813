# Builds the wheel, then installs it beside PyPI's PyTorch. The context is the repository; see
# docs/install.md.

# Debian or Ubuntu, whose python3 is 3.11 or later.
ARG BASE=debian:bookworm-slim
# The version whose CUDA side has run on a GPU.
ARG TORCH=2.11

FROM ${BASE} AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3-venv tini \
 && rm -rf /var/lib/apt/lists/*
# So that pip and the build trust the certificates that BASE has added.
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt PIP_CERT=/etc/ssl/certs/ca-certificates.crt

FROM base AS build
COPY . /src
ARG TORCH
RUN --mount=type=cache,target=/cache \
    BALLAST_CACHE=/cache/ballast RATTLER_CACHE_DIR=/cache/rattler /src/dev wheel --torch ${TORCH} \
      --python "$(python3 -c 'import sysconfig; print(sysconfig.get_python_version())')"

FROM base
ENV PATH=/opt/venv/bin:$PATH
ARG TORCH
RUN python3 -m venv /opt/venv \
 && pip install --no-cache-dir "torch==${TORCH}.*" \
 && useradd --uid 10001 --user-group --create-home ballast
RUN --mount=type=bind,from=build,source=/src/dist,target=/dist \
    pip install --no-cache-dir /dist/ballast-*.whl
# GKE mounts the driver here, and tells neither the loader nor the shell.
ENV LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
ENV HOME=/home/ballast
WORKDIR /home/ballast
USER 10001:10001
ENTRYPOINT ["tini", "--"]
CMD ["ballast", "--help"]
