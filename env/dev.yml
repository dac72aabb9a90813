# What a checkout needs besides, whichever LibTorch it builds against.
channels: [conda-forge]
dependencies:
  # The Python package
  - numpy=2
  - grpcio=1.80
  - protobuf=6.33.5
  # Tests
  - gtest=1
  - pytest=9
  - safetensors=0.7
  # Linters
  - clang-tools=22
  # For its built-in headers, which clang-tidy needs.
  - clang-22
  - buf=1.66
  - shellcheck=0.11
  - ruff=0.16
  - mypy=1.20
  - types-protobuf
