# shellcheck shell=bash disable=SC2154
# Creates and enters the conda environment. Sourced by ./dev, which sets $root, $cache and $flavor.

# The packages of this flavor, one per line. Not every installer merges several files.
packages() {
  local files=(base compiler)
  [[ $flavor == cpu ]] && files+=(dev cpu)
  [[ $flavor == cuda ]] && files=(base dev cuda)
  (cd "$root/env" && sed -n 's/^  - //p' "${files[@]/%/.yml}")
}

ensure_environment() {
  [[ $(uname -sm) == "Linux x86_64" ]] || die "the packages in env/ are for Linux on x86-64"
  local wanted
  mapfile -t wanted < <(packages)
  "$root/tools/conda_install.sh" "$cache/env-$flavor" "${wanted[@]}"
}

ensure_javascript_linter() {
  local wanted
  mapfile -t wanted < <(sed -n 's/^  - //p' "$root/env/javascript.yml")
  "$root/tools/conda_install.sh" "$cache/env-javascript" "${wanted[@]}"
  PATH+=:$cache/env-javascript/bin
}

ensure_test_tools() { "$root/tools/test_tools.sh" "$cache/test-tools" "$prefix" >&2; }

enter_environment() {
  prefix=$cache/env-$flavor
  build=$root/build/$flavor
  export PATH=$build/bin:$prefix/bin:$PATH:$cache/test-tools/bin
  export BALLAST_TEST_CACHE=$cache
  export PYTHONPATH=$build/python${PYTHONPATH:+:$PYTHONPATH}
  # Paths under the checkout are hashed as relative ones, so checkouts share the cache.
  export CCACHE_DIR=$cache/ccache CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1 CCACHE_MAXSIZE=10G
  export CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  export CCACHE_COMPILERCHECK=content
}
