#!/usr/bin/env bash
# conda_install.sh PREFIX PACKAGE... makes PREFIX an environment of those conda-forge packages. One
# that already is costs nothing. It uses micromamba, mamba or conda, or else a library from PyPI.
set -euo pipefail
prefix=$1
shift
mkdir -p "$(dirname "$prefix")"
exec 9>"$prefix.lock"
flock 9
wanted=$(printf '%s\n' "$@")
[[ -f $prefix/.packages && $(<"$prefix/.packages") == "$wanted" ]] && exit

echo "dev: installing $prefix" >&2
# A package that is no longer wanted could stand in the way of one that is.
rm -rf "$prefix"
# It lets the CUDA packages install on a machine without a driver.
export CONDA_OVERRIDE_CUDA=12.9
if installer=$(command -v micromamba || command -v mamba || command -v conda); then
  install=("$installer" create --yes --override-channels --channel conda-forge --prefix)
else
  rattler=$(dirname "$prefix")/rattler
  [[ -x $rattler/bin/pip ]] || "${BALLAST_PYTHON:-python3}" -m venv "$rattler" >&2
  "$rattler/bin/pip" install --quiet 'py-rattler==0.30.*' >&2
  install=("$rattler/bin/python" "$(dirname "$0")/rattler_install.py")
fi
said=$("${install[@]}" "$prefix" "$@" 2>&1) || {
  echo "$said" >&2
  exit 1
}
echo "$wanted" >"$prefix/.packages"
