# Fashion-MNIST in one epoch. Fetch the data with:
#   python -m ballast.fashion_mnist data/fashion-mnist
name: fashion
command: [ballast-train, --model=cnn, --data=data/fashion-mnist]
workers: {min: 1, max: 4}
training:
  global_batch: 128
  replicas: 4
  steps: 500
  seed: 1
  optimizer: {kind: sgd, lr: 0.02, momentum: 0.9}
  schedule: {kind: cosine, warmup_steps: 20}
checkpoint: {every_steps: 100, keep: 3}
