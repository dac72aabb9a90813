#!/usr/bin/env bash
# fuzz.sh BUILD_FOLDER SECONDS [TARGET...] runs libFuzzer on the readers of outside input, under
# AddressSanitizer and UBSan. Called by ./dev. The corpus stays in the build folder.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$1 seconds=$2 out=$1/fuzz
prefix=$(dirname "$(dirname "$(command -v g++)")")
targets=("${@:3}")
((${#targets[@]})) || targets=(pickle weights_file dcp_folder manifest job_spec)

# Only the readers are built with clang. The rest comes from the ordinary build, whose names it must match.
clang=(clang-22 --driver-mode=g++ "--gcc-install-dir=$(dirname "$(g++ -print-libgcc-file-name)")"
  "--sysroot=$(g++ -print-sysroot)" -std=c++20 -O1 -g1 -DNDEBUG -DNDEBUG_SANITIZER -fclang-abi-compat=17
  "-fsanitize=address,undefined" -fno-sanitize-recover=undefined)
mkdir -p "$out"
for source in tests/fuzz/{main,targets}.cc checkpoint/import/*.cc spec/validate.cc \
  checkpoint/{extra_state,json,manifest,modules,pickle_writer,safetensors,torch_state}.cc \
  client/{job_file,scalars,spec_reader,yaml_text}.cc; do
  printf '%s\0' "$source" -o "$out/${source//\//_}.o"
done | xargs -0 -n 3 -P "$(nproc)" ccache "${clang[@]}" \
  -fsanitize=fuzzer-no-link -I. -isystem "$build/proto" -isystem "$prefix/include" -c
"${clang[@]}" -fsanitize=fuzzer --ld-path="$prefix/bin/mold" -o "$out/fuzzer" "$out"/*.o \
  "$build"/{checkpoint/libballast_checkpoint,spec/libballast_spec,common/libballast_common}.a \
  -L"$build/lib" -L"$prefix/lib" "-Wl,-rpath,$build/lib:$prefix/lib" -Wl,--as-needed \
  -lballast_proto -lprotobuf -lyaml-cpp -lzip -lxxhash -laws-cpp-sdk-{s3,core} -lcrypto -lutf8_validity \
  "$prefix"/lib/libabsl_*.so

# Protobuf's and Abseil's types mark their spare bytes, which their uninstrumented libraries do not unmark.
export ASAN_OPTIONS=detect_container_overflow=0:allow_user_poisoning=0
for target in "${targets[@]}"; do
  mkdir -p "$out/$target"
  FUZZ_TARGET=$target "$out/fuzzer" -max_total_time="$seconds" -timeout=60 -rss_limit_mb=4096 \
    -artifact_prefix="$out/$target-" "$out/$target" "tests/fuzz/seeds/$target"
done
