# What every build needs. cpu.yml or cuda.yml adds LibTorch.
channels: [conda-forge]
dependencies:
  # Build
  - cmake=4
  - ninja=1
  - ccache=4
  - mold=2
  # Libraries
  - libgrpc=1.80
  - libprotobuf=6.33.5
  - libabseil=20260107
  - libsqlite=3
  - cli11=2
  - yaml-cpp=0.8
  - nlohmann_json=3
  - xxhash=0.8
  - zlib=1
  - libjpeg-turbo=3
  - libpng=1.6
  - libarchive=3.8
  - libgit2=1.9
  - libzip=1
  - aws-sdk-cpp=1.11
  - openssl=3
  - cpp-httplib=0.43
  - prometheus-cpp=1
  # For its plotly.min.js, which the dashboard embeds.
  - plotly=6
  # The Python package
  - python=3.13
  - pybind11=3.0
  - numpy=2
  - grpcio=1.80
  - protobuf=6.33.5
  # Tests
  - gtest=1
  - pytest=9
  - safetensors=0.7
  - packaging
  # Linters
  - clang-tools=22
  # For its built-in headers, which clang-tidy needs.
  - clang-22
  - buf=1.66
  - shellcheck=0.11
  - ruff=0.16
  - mypy=1.20
  - types-protobuf
