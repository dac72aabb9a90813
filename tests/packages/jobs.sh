#!/usr/bin/env bash
# Uses the Ballast on PATH as a new user would. Its folder holds fashion.yaml, fit.py and data/.
set -euo pipefail
cd "$(dirname "$0")"
export AWS_EC2_METADATA_DISABLED=true BALLAST_HOME=$HOME/.ballast

ballast up --cpu-slots 2
trap 'ballast down' EXIT
for workers in 1 2; do
  ballast run fashion.yaml --workers $workers --set name=fashion-$workers --set training.steps=50
  ballast run --workers $workers --set name=fit-$workers -- python fit.py
done

python - <<'EOF'
import ballast
import torch

with ballast.Client() as client:
    for job in "fashion", "fit":
        one, two = (client.status(f"{job}-{n}").latest_checkpoint.digest for n in (1, 2))
        assert one and one == two, (job, one, two)
        print(f"{job}: {one} on 1 and 2 workers, PyTorch {torch.__version__}")
EOF
