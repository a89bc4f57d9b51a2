#!/bin/bash
# A job array. Each task gets its own container; the tasks on a node share one copy of the image.
#SBATCH --array=1-4
#SBATCH --comment="enroot:main=./image.sqsh"
set -eu

# $SLURM_JOB_ID differs between the tasks, so they do not join each other's containers.
# shellcheck disable=SC2016 # expanded inside the container
srun --container-name="main_$SLURM_JOB_ID:no_exec" sh -c 'echo "task $SLURM_ARRAY_TASK_ID"'
