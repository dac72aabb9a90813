#!/usr/bin/env bash
# check.sh CACHE [image|conda]... installs the last commit in each of those ways, and
# runs jobs.sh with the result once the sources and the build folder are gone. Called by ./dev.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd -P)
cache=$1/packages
data=$1/fashion-mnist
certificates=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}
shift
(($#)) || set -- image conda

# The path is the same each time, which ccache needs.
scratch=$cache/scratch
mkdir -p "$cache"
exec 9>"$cache/lock"
flock 9

# Buildah keeps the Dockerfile's cache mounts under TMPDIR.
buildah() {
  TMPDIR=$cache BUILDAH_ISOLATION=chroot command buildah --root "$cache/images" --runroot "$cache/run" "$@"
}

# Debian and this machine's certificates, so that no image is pulled.
import_base() {
  buildah inspect --type image base &>/dev/null && return
  local container folder
  container=$(buildah from scratch)
  folder=$(buildah mount "$container")
  debootstrap --variant=minbase bookworm "$folder"
  install -D -m 644 "$certificates" "$folder/usr/local/share/ca-certificates/host.crt"
  buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  buildah commit --rm "$container" base
}

check_image() {
  import_base
  buildah build --layers --pull-never --build-arg BASE=base --tag ballast \
    --file "$scratch/source/deploy/Dockerfile" "$scratch/source"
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
  "$root/tools/conda_install.sh" "$cache/tools" micromamba rattler-build=0.63 ccache=4
  # With no build id the paths are the same each time, which ccache needs.
  env -u CCACHE_BASEDIR -u PYTHONPATH PATH="$cache/tools/bin:/usr/bin:/bin" \
    CMAKE_CXX_COMPILER_LAUNCHER=ccache RATTLER_CACHE_DIR="$cache/rattler" \
    rattler-build build --recipe "$scratch/source/deploy/conda" --variant flavor=cpu \
    --output-dir "$scratch/channel" --no-build-id --env-isolation none
  # Inside an environment, micromamba would trust that one's certificates and not the machine's.
  "$cache/tools/bin/micromamba" create --yes --ssl-verify "$certificates" --prefix "$scratch/env" \
    --override-channels --channel "$scratch/channel" --channel conda-forge ballast
  rm -rf "$scratch/source"
  env -i HOME="$scratch/home" PATH="$scratch/env/bin:/usr/bin:/bin" "$scratch/jobs/jobs.sh"
}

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
