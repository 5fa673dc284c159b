#!/usr/bin/env bash
# Trains examples/mnist on two nodes. With `halay` and `mnist` on PATH, and in a directory that the
# nodes share:
#
#     sbatch mnist.sbatch --data data --epochs 50
#
# Two minutes before the time limit the job saves a checkpoint and ends. Submit it again to go on.
#
#SBATCH --job-name=mnist
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --time=00:30:00
#SBATCH --signal=B:USR1@120

# `halay run` starts a rank for each task. With `exec`, it gets the signal in place of this shell.
exec halay run --max-restarts 3 mnist --checkpoint checkpoints "$@"
