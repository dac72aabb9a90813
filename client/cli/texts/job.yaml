# A Ballast job. Check it with `ballast submit --dry-run FILE`, and start it with `ballast run FILE`.
# For help in an editor, run `ballast schema > job.schema.json` and take one # off the next line.
## yaml-language-server: $schema=job.schema.json

# What each worker runs: the stock models, or your own script that calls ballast.fit.
command: [ballast-train, --model=cnn, --data=data/fashion-mnist]
# command: [python, train.py]
# workdir: .                  # Sends this folder to each node, and runs the command in it.
# launch: torchrun            # For a script that knows nothing of Ballast. Leave `training` out.

workers: {min: 1, max: 4}     # It starts with min, and grows as slots come free.
# device: gpu                 # auto, cpu or gpu.
# priority: 0                 # Higher wins.
# env: {HF_HOME: /data/cache}

training:
  global_batch: 128           # Samples per optimizer step, whatever the number of workers.
  replicas: 4                 # The logical GPU count. It defines the result; the workers do not.
  steps: 500                  # Or epochs.
  seed: 1
  optimizer: {kind: sgd, lr: 0.02, momentum: 0.9}
  schedule: {kind: cosine, warmup_steps: 20}
  # precision: bfloat16
  # clip_grad_norm: 1.0
  # eval_every_steps: 100
  # sharding: optimizer       # Spreads the optimizer's state over the workers. Same result.
  # state_copies: 2           # On how many workers each shard is kept.

checkpoint:
  every_steps: 100
  keep: 3
  # store: s3://bucket/prefix # Unset: the coordinator's.
