channels: [conda-forge]
dependencies:
  - libtorch 2.10.0.* cpu_mkl*
  - pytorch 2.10.0.* cpu_mkl*
  # For the end-to-end tests, which run in this environment only.
  - torchvision=0.25
  - timm=1
  - lightning=2
  - minio-server
  - tensorboard=2
  - jsonschema=4
  - etcd
  - kubernetes-server
  - kubernetes-client
  - kubernetes-helm
  # libFuzzer
  - compiler-rt=22
