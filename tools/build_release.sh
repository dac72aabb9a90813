#!/usr/bin/env bash
# build_release.sh COMMIT FOLDER builds the programs of an earlier release into FOLDER/build/bin, with
# the environment that ./dev has entered. The test of upgrades runs them.
set -euo pipefail
commit=$1
folder=$2
prefix=$(dirname "$(dirname "$(command -v cmake)")")

if [[ ! -d $folder ]]; then
  rm -rf "$folder.draft"
  mkdir -p "$folder.draft"
  git -C "$(dirname "$0")/.." archive "$commit" | tar -x -C "$folder.draft"
  mv "$folder.draft" "$folder"
fi
export CCACHE_BASEDIR=$folder
# 0.2 was built for a glibc that has getaddrinfo_a in its main library.
cmake -S "$folder" -B "$folder/build" -G Ninja --log-level=WARNING \
  -DCMAKE_PREFIX_PATH="$prefix" -DOPENSSL_ROOT_DIR="$prefix" -DCMAKE_CXX_COMPILER="$prefix/bin/g++" \
  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_LINKER_TYPE=MOLD -DBALLAST_PYTHON=OFF \
  -DBALLAST_WERROR=OFF -DCMAKE_CXX_STANDARD_LIBRARIES=-lanl
cmake --build "$folder/build" --parallel "$(nproc)" \
  --target ballast ballast-agent ballast-guard ballast-server probe-worker
