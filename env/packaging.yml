# What `pip install` builds against, on the CPU. docs/install.md has the changes for CUDA.
channels: [conda-forge]
dependencies:
  - python=3.13
  - pytorch=2.10=cpu*
  - pip
  - cxx-compiler
  - cmake
  - ninja
  - aws-sdk-cpp
  - cli11
  - cpp-httplib
  - libarchive
  - libgit2
  - libgrpc
  - libiconv
  - libjpeg-turbo
  - libpng
  - libsqlite
  - libzip
  - nlohmann_json
  - openssl
  - plotly=6
  - prometheus-cpp
  - pybind11
  - xxhash
  - yaml-cpp
  - zlib
