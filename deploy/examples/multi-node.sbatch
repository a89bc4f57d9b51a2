#!/bin/bash
# A job on two nodes, from a registry. The quotes keep sbatch from taking the # for a comment.
#SBATCH --nodes=2
#SBATCH --comment="enroot:main=nvcr.io#nvidia/pytorch:25.01-py3"
set -eu

# This returns at once where the prolog succeeded. Elsewhere it says why not, and makes the container.
srun --overlap --ntasks-per-node=1 enroot-lifecycle ensure 'nvcr.io#nvidia/pytorch:25.01-py3' --label main >/dev/null

# shellcheck disable=SC2016 # expanded inside the container
srun --container-name="main_$SLURM_JOB_ID:no_exec" sh -c 'echo "rank $SLURM_PROCID on $SLURMD_NODENAME"'
