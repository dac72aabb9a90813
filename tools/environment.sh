# shellcheck shell=bash disable=SC2154
# Creates and enters the conda environment. Sourced by ./dev, which sets $root, $cache and $flavor.

# Prints the path of micromamba, mamba or conda, fetching micromamba if there is none.
find_installer() {
  local name
  for name in micromamba mamba conda "$cache/bin/micromamba"; do
    command -v "$name" && return
  done
  local release=https://github.com/mamba-org/micromamba-releases/releases/latest/download
  say "fetching micromamba"
  mkdir -p "$cache/bin"
  local file=$cache/bin/micromamba sum
  if ! curl -fsSL --retry 3 -o "$file.part" "$release/micromamba-linux-64" ||
    ! sum=$(curl -fsSL --retry 3 "$release/micromamba-linux-64.sha256"); then
    die "could not download micromamba; install micromamba, mamba or conda and try again"
  fi
  [[ $(sha256sum <"$file.part") == "${sum%% *} "* ]] || die "the micromamba download is damaged"
  chmod +x "$file.part"
  mv "$file.part" "$file"
  echo "$file"
}

# The packages of this flavor, one per line. Not every installer merges several files.
packages() {
  local files=(base compiler)
  [[ $flavor == cpu ]] && files+=(dev cpu)
  [[ $flavor == cuda ]] && files=(base dev cuda)
  (cd "$root/env" && sed -n 's/^  - //p' "${files[@]/%/.yml}")
}

# Makes the environment match the files in env/. One that already does costs nothing.
ensure_environment() {
  local prefix=$cache/env-$flavor installer verb=create wanted
  [[ $(uname -sm) == "Linux x86_64" ]] || die "the LibTorch packages in env/ are for Linux on x86-64"
  mkdir -p "$cache"
  (
    flock 9
    [[ -f $prefix/.packages && $(<"$prefix/.packages") == "$(packages)" ]] && exit
    installer=$(find_installer)
    [[ -d $prefix/conda-meta ]] && verb=install
    mapfile -t wanted < <(packages)
    say "installing the $flavor environment in $prefix"
    # The override lets the CUDA packages install on a machine without a driver.
    CONDA_OVERRIDE_CUDA=12.9 "$installer" "$verb" --yes --quiet --prefix "$prefix" \
      --override-channels --channel conda-forge "${wanted[@]}" >&2
    packages >"$prefix/.packages"
  ) 9>"$cache/env-$flavor.lock"
}

# What the tests need and conda-forge lacks, if the system has not got it either.
ensure_test_tools() {
  command -v chromium google-chrome >/dev/null || playwright install chromium-headless-shell >&2
  command -v promtool >/dev/null && return
  # Debian's package is only unpacked, because installing it would start a server.
  local folder
  folder=$(mktemp -d)
  if (cd "$folder" && apt-get download -qq prometheus && dpkg --extract ./*.deb .) 2>/dev/null; then
    install "$folder/usr/bin/promtool" "$prefix/bin"
  else
    say "one test needs Prometheus' promtool on PATH"
  fi
  rm -rf "$folder"
}

enter_environment() {
  prefix=$cache/env-$flavor
  build=$root/build/$flavor
  export PATH=$build/bin:$prefix/bin:$PATH
  export PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH}
  # Paths under the checkout are hashed as relative ones, so checkouts share the cache.
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1 CCACHE_MAXSIZE=10G
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  export CCACHE_COMPILERCHECK=content
}
