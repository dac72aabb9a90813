#!/usr/bin/env bash
# sanitize.sh BUILD_FOLDER runs the unit tests, the simulation and the chaos test on a sanitized server,
# agent and guard, and the mutation tests on sanitized readers of files. The CLI and the workers are
# the ordinary ones. Called by ./dev.
set -euo pipefail
cd "$(dirname "$0")/.."

# The CLI starts the daemons that are beside it.
cp "$(command -v ballast)" "$1/bin/ballast"
export PATH=$1/bin:$PATH

# A daemon's output is not the test's, so reports go to files.
reports=$(mktemp -d)
trap 'rm -rf "$reports"' EXIT
# Protobuf's containers are also grown by code that is not instrumented, which leaves their marks stale.
export ASAN_OPTIONS=log_path=$reports/address:detect_container_overflow=0
export UBSAN_OPTIONS=log_path=$reports/undefined:print_stacktrace=1
export TSAN_OPTIONS=log_path=$reports/thread:ignore_noninstrumented_modules=1

status=0
server_test --gtest_brief=1 || status=1
if [[ $1 != *-thread ]]; then
  # Abseil's Cord marks its spare bytes, which its uninstrumented library then copies.
  ASAN_OPTIONS=$ASAN_OPTIONS:allow_user_poisoning=0 client_test --gtest_brief=1 || status=1
fi
SIM_SEEDS=50 simulation --gtest_brief=1 || status=1
CHAOS_FAULTS=10 python -m pytest -q tests/e2e/test_api.py tests/e2e/test_chaos.py || status=1
for report in "$reports"/*; do
  if [[ -f $report ]]; then
    cat "$report"
    status=1
  fi
done
exit "$status"
