# What every build needs. tools/environment.sh says which other files each environment adds.
channels: [conda-forge]
dependencies:
  # Build
  - cmake=4
  - ninja=1
  - ccache=4
  - mold=2
  - binutils
  # The oldest glibc that PyTorch's wheels serve.
  - sysroot_linux-64=2.28
  # Libraries
  - libgrpc=1.80
  - libprotobuf=6.33.5
  - libabseil=20260107
  - cli11=2
  - yaml-cpp=0.8
  - nlohmann_json=3
  - xxhash=0.8
  - zlib=1
  - libjpeg-turbo=3
  - libpng=1.6
  - libgit2=1.9
  - libzip=1
  - aws-sdk-cpp=1.11
  - openssl=3
  - cpp-httplib=0.43
  - prometheus-cpp=1
  # The wheel carries these. Other builds of them load ICU, which is 40 MB, or LZO, which is GPL.
  - libarchive 3.8.* lgpl*
  - libcurl 8.* hcf29cc6*
  - libsqlite 3.* h0737f62*
  - libxml2-16 2.* hbdfff7e*
  # For its plotly.min.js, which the dashboard embeds.
  - plotly=6
  # The Python package and its wheel
  - python=3.13
  - pybind11=3.0
  - packaging
  - patchelf=0.19
  - pyproject-metadata
  - uv
  - wheel
