# Builds the conda package, then installs it. The context is the repository; see docs/install.md.

# Debian or Ubuntu.
ARG BASE=debian:bookworm-slim
# Any image with /bin/micromamba.
ARG MICROMAMBA=mambaorg/micromamba:2

FROM ${MICROMAMBA} AS micromamba

FROM ${BASE} AS base
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/*
COPY --from=micromamba /bin/micromamba /usr/local/bin/
# The override lets the CUDA packages install where there is no driver.
ENV CONDA_OVERRIDE_CUDA=12.9 CONDA_CHANNELS=conda-forge MAMBA_ROOT_PREFIX=/opt/conda \
    PATH=/opt/conda/bin:$PATH

FROM base AS build
RUN micromamba install --yes --name base rattler-build=0.63 ccache=4
ENV RATTLER_CACHE_DIR=/cache/rattler CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_DIR=/cache/ccache \
    CCACHE_COMPILERCHECK=content \
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
COPY . /src
# cpu or cuda.
ARG FLAVOR=cpu
# With no build id the paths are the same each time, which ccache needs.
RUN --mount=type=cache,target=/cache \
    rattler-build build --recipe /src/deploy/conda --variant flavor=${FLAVOR} \
      --output-dir /cache/output --no-build-id --env-isolation none \
 && mkdir /channel && mv /cache/output/linux-64 /cache/output/noarch /channel

FROM base
RUN --mount=type=bind,from=build,source=/channel,target=/channel \
    --mount=type=cache,target=/cache \
    CONDA_PKGS_DIRS=/cache/mamba micromamba install --yes --name base \
      --channel /channel --channel conda-forge ballast tini \
 && useradd --uid 10001 --user-group --create-home ballast
ENV HOME=/home/ballast
WORKDIR /home/ballast
USER 10001:10001
ENTRYPOINT ["tini", "--"]
CMD ["ballast", "--help"]
