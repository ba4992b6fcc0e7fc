#!/bin/bash
# Takes Epicycle's flags, and goes back into the queue each time that its time is nearly up:
#   sbatch train.sbatch --gin_file=experiment.gin --model_dir=/shared/runs/one
# Each node has one task, which uses all the GPUs that it is given. With --gpus-per-task, Slurm may
# hide the GPUs of a node's tasks from each other, and NCCL then fails.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --gpus-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    epicycle --gin_bindings="Experiment.strategy = 'slurm'" "$@"
code=$?

# 138 is the SIGUSR1 asked for above, and 75 is Experiment.max_run_secs.
if [ "$code" -eq 138 ] || [ "$code" -eq 75 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
