#!/bin/bash
#SBATCH --job-name=commbench
#SBATCH --time=30
#SBATCH --cpus-per-task=8
#SBATCH --requeue
#SBATCH --open-mode=append

# With commbench on your path:
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 commbench.sbatch collectives
# Arguments go to `commbench run`. A job that is requeued goes on where it stopped.
# Some releases of srun do not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    commbench run --resume --out "results/job-$SLURM_JOB_ID" "${@:-quick}"
