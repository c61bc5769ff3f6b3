#!/bin/bash
#SBATCH --job-name=commbench
#SBATCH --time=30
#SBATCH --requeue
#SBATCH --open-mode=append

# With commbench on your path:
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 commbench.sbatch collectives
# Arguments go to `commbench run`. A job that is requeued goes on where it stopped.
srun commbench run --resume --out "results/job-$SLURM_JOB_ID" "${@:-quick}"
