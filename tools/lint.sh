#!/usr/bin/env bash
# lint.sh BUILD_FOLDER CUDA_BUILD_FOLDER TIDY_CACHE runs every linter. lint.sh --fix reformats. Called
# by ./dev.
set -euo pipefail
cd "$(dirname "$0")/.."

files() {
  git ls-files -z --cached --others --exclude-standard -- "$@" |
    while IFS= read -r -d '' file; do
      if [[ -f $file ]]; then printf '%s\0' "$file"; fi
    done
}

if [[ $1 == --fix ]]; then
  files '*.cc' '*.h' | xargs -0 -P "$(nproc)" -n 40 clang-format -i
  buf format --write proto
  ruff check --quiet --fix-only .
  ruff format --quiet .
  biome check --write --reporter=summary server/web/static
  exit
fi

failed=()
check() {
  echo "lint: $1" >&2
  "${@:2}" || failed+=("$1")
}
format_cpp() { files '*.cc' '*.h' | xargs -0 clang-format --dry-run --Werror; }
check_shell() { files '*.sh' '*.sbatch' dev .ci/run | xargs -0 shellcheck --external-sources; }

check clang-format format_cpp
check "buf lint" buf lint proto
check "buf format" buf format --diff --exit-code proto
check shellcheck check_shell
check biome biome check --error-on-warnings server/web/static
check "ruff check" ruff check --quiet .
check "ruff format" ruff format --quiet --check .
check mypy mypy --no-error-summary tools examples deploy/wheel
# The package as it is built, with its gRPC stubs.
check "mypy of the package" env MYPYPATH="$1/python" mypy --no-error-summary -p ballast
check clang-tidy python tools/tidy.py "$1" "$3"
check "clang-tidy of the CUDA part" python tools/tidy.py "$2" "$3" worker/engine/cuda/*.cc

((${#failed[@]} == 0)) || {
  echo "lint: failed: ${failed[*]}" >&2
  exit 1
}
