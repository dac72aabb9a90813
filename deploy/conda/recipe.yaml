# The versions are those of env/, which the tests run against.
context:
  version: 0.3.0
  torch: 2.10.0.* ${{ "cuda129" if flavor == "cuda" else "cpu" }}_mkl*
  # Exactly the NCCL that this LibTorch was built with: ProcessGroupNCCL embeds its structs.
  nccl: 2.29.3.*

package:
  name: ballast
  version: ${{ version }}

source:
  path: ../..

build:
  string: ${{ flavor }}_h${{ hash }}_0
  script:
    # Only CUDA reads the architecture. Ballast has no kernels, but Torch's CMake files want one.
    - >-
      cmake -S . -B build -G Ninja $CMAKE_ARGS -DBALLAST_TESTS=OFF -DTORCH_CUDA_ARCH_LIST=8.0
      -DCMAKE_PREFIX_PATH="$PREFIX" -DOPENSSL_ROOT_DIR="$PREFIX" -DPython_EXECUTABLE="$PYTHON"
    - cmake --build build --parallel "$CPU_COUNT"
    - cmake --install build

requirements:
  build:
    - ${{ compiler("cxx") }}
    - ${{ stdlib("c") }}
    - cmake 4.*
    - ninja
    - if: flavor == "cuda"
      then: cuda-nvcc_linux-64 12.9.*
  host:
    - python 3.13.*
    - libtorch ${{ torch }}
    - pytorch ${{ torch }}
    - aws-sdk-cpp 1.11.*
    - cli11 2.*
    - cpp-httplib 0.43.*
    - libabseil 20260107.*
    - libarchive 3.8.*
    - libgit2 1.9.*
    - libgrpc 1.80.*
    - libjpeg-turbo 3.*
    - libpng 1.6.*
    - libprotobuf 6.33.5.*
    - libsqlite 3.*
    - libzip 1.*
    - nlohmann_json 3.*
    - openssl 3.*
    - plotly 6.*
    - prometheus-cpp 1.*
    - pybind11 3.0.*
    - xxhash 0.8.*
    - yaml-cpp 0.8.*
    - zlib 1.*
    - zstd 1.*
    - if: flavor == "cuda"
      then:
        - cuda-version 12.9.*
        - nccl ${{ nccl }}
        - cuda-cudart-dev
        - cuda-libraries-dev
        - cuda-nvml-dev
        - cuda-nvtx-dev
  # The libraries above add themselves, through their run exports.
  run:
    - python
    - pytorch ${{ torch }}
    - grpcio
    - numpy 2.*
    - protobuf
    - if: flavor == "cuda"
      then: nccl ${{ nccl }}

tests:
  - script:
      - ballast --version | grep -F ${{ version }}
      - python -c "from ballast import Client, fit"

about:
  summary: Data-parallel training whose result does not depend on the number of GPUs
  license: Apache-2.0
  license_file: LICENSE
