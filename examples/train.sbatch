#!/bin/bash
# Trains in as many allocations as it takes, on however many nodes each of them has:
#   sbatch examples/train.sbatch runs/first --set training.replicas=64 -- python train.py
# The first word is the run's directory, and the rest goes to `ballast launch`.
#SBATCH --nodes=2-8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=4:00:00
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append

# Given to sbatch, --ntasks-per-node would get the least of the range of nodes from Slurm 22.05.
# With --no-kill in both places, and the two flags after it, a node that fails takes no other along.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  --no-kill --kill-on-bad-exit=0 --wait=0 \
  ballast launch --requeue --dir "$@" ||
  # To srun a lost node is a failure, although the job may have succeeded.
  ballast launch --result --dir "$@"
