channels: [conda-forge]
dependencies:
  # CUDA 12.9 takes no GCC after 14.
  - gxx=14
  - libtorch 2.10.0.* cuda129_mkl*
  - pytorch 2.10.0.* cuda129_mkl*
  # Exactly the NCCL that this LibTorch was built with: ProcessGroupNCCL embeds its structs.
  - nccl=2.29.3
  - cuda-nvcc
  - cuda-cudart-dev
  - cuda-nvml-dev
  - cuda-libraries-dev
  - cuda-nvtx-dev
