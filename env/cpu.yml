channels: [conda-forge]
dependencies:
  - cxx-compiler=2.0
  - libtorch=2.10.0=cpu_mkl*
  - pytorch=2.10.0=cpu_mkl*
  # The end-to-end tests always run on this environment's Python.
  - torchvision=0.25
  - transformers=5
  - timm=1
  - lightning=2
  - minio-server
  # libFuzzer
  - compiler-rt=22
