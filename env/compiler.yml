# For all but the CUDA environment, which needs an older one.
channels: [conda-forge]
dependencies:
  - gxx=15
