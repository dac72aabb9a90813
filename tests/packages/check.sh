#!/usr/bin/env bash
# check.sh INSTALLER CACHE [image|conda|pip]... installs the last commit in each of those ways, and
# runs jobs.sh with the result once the sources and the build folder are gone. Called by ./dev.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd -P)
installer=$1
cache=$2/packages
data=$2/fashion-mnist
shift 2
(($#)) || set -- image conda pip

# The path is the same each time, which ccache needs.
scratch=$cache/scratch
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9

create() { "$installer" create --yes --quiet --override-channels --channel conda-forge --prefix "$@"; }

# Buildah keeps the Dockerfile's cache mounts under TMPDIR.
buildah() {
  TMPDIR=$cache BUILDAH_ISOLATION=chroot command buildah --root "$cache/images" --runroot "$cache/run" "$@"
}

# Debian, micromamba and this machine's certificates, so that no image is pulled.
import_base() {
  buildah inspect --type image base &>/dev/null && return
  local container folder
  container=$(buildah from scratch)
  folder=$(buildah mount "$container")
  debootstrap --variant=minbase bookworm "$folder"
  create "$scratch/micromamba" micromamba
  install "$scratch/micromamba/bin/micromamba" "$folder/usr/bin"
  install -D -m 644 "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}" \
    "$folder/usr/local/share/ca-certificates/host.crt"
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --rm "$container" base
}

# build_image TAG [FLAG...]
build_image() {
  import_base
  buildah build --layers --pull-never --build-arg BASE=base --build-arg MICROMAMBA=base \
    --file "$scratch/source/deploy/Dockerfile" --tag "$@" "$scratch/source"
}

run_jobs_in() {
  rm -rf "$scratch/source" "$scratch/tmp"
  env -i HOME="$scratch/home" PATH="$1/bin:/usr/bin:/bin" "$scratch/jobs/jobs.sh"
}

check_image() {
  build_image ballast
  rm -rf "$scratch/source"
  local container
  container=$(buildah from --pull-never ballast)
  # Buildah cannot run on a read-only root, so this leaves the user nothing to write to but the volumes.
  find "$(buildah mount "$container")" ! -type l -perm -o+w -exec chmod o-w {} +
  install -d -o 10001 "$scratch/home" "$scratch/tmp"
  local run=(buildah run --volume "$scratch/home:/home/ballast" --volume "$scratch/tmp:/tmp"
    --volume "$scratch/jobs:/mnt:ro" "$container" tini --)
  [[ $("${run[@]}" id -u) == 10001 ]]
  "${run[@]}" /mnt/jobs.sh
}

check_conda() {
  build_image ballast-build --target build
  local container
  container=$(buildah from --pull-never ballast-build)
  cp -r "$(buildah mount "$container")/channel" "$scratch"
  create "$scratch/env" --channel "$scratch/channel" ballast
  run_jobs_in "$scratch/env"
}

check_pip() {
  local packages
  mapfile -t packages < <(sed -n 's/^  - //p' "$scratch/source/env/packaging.yml")
  create "$scratch/env" "${packages[@]/#pytorch=*/pytorch=${PYTORCH_VERSION:-2.10}=cpu*}" ccache
  mkdir "$scratch/tmp"
  # Pip clones under TMPDIR. With the build folder in that clone, ccache sees only relative paths.
  TMPDIR=$scratch/tmp SKBUILD_BUILD_DIR=build CCACHE_BASEDIR=$scratch/tmp CCACHE_DIR=$cache/ccache \
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime \
    CCACHE_COMPILERCHECK=content \
    CMAKE_CXX_COMPILER_LAUNCHER=ccache CMAKE_BUILD_PARALLEL_LEVEL=$(nproc) \
    "$installer" run --prefix "$scratch/env" pip install --verbose "git+file://$scratch/source"
  run_jobs_in "$scratch/env"
}

python3 "$root/tools/fashion_mnist.py" "$data"
for way; do
  rm -rf "$scratch"
  mkdir -p "$scratch/home" "$scratch/jobs/data"
  git clone --quiet "$root" "$scratch/source"
  cp "$scratch"/source/{examples/fashion.yaml,tests/packages/{fit.py,jobs.sh}} "$scratch/jobs"
  cp -r "$data" "$scratch/jobs/data"
  "check_$way"
  echo "check-packages: $way passed" >&2
done

rm -rf "$scratch"
if [[ -d $cache/images ]]; then
  buildah rm --all >/dev/null
  buildah rmi --prune >/dev/null
fi
