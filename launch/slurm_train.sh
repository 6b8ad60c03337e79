#!/usr/bin/env bash
# One run, with each batch split over the devices of several nodes. Flags go to nmp_jax.train:
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=32 --time=4:00:00 \
#     launch/slurm_train.sh --config=C --workdir=W
#
# $PYTHON is the interpreter. A run that is killed, or runs out of time, is queued again.
#SBATCH --job-name=nmp_jax-train
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append
set -u

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(sinfo --noheader --nodes="$first" --format=%o | head -n 1)

# The quotes keep $SLURM_PROCID for each task's own shell.
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c 'exec "$@" --host_index="$SLURM_PROCID"' - \
  "${PYTHON:-python3}" -m nmp_jax.train "$@" \
  --coordinator="$address:$((20000 + SLURM_JOB_ID % 10000))" --hosts="$SLURM_JOB_NUM_NODES"
status=$?
if [ "$status" -gt 128 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MOST_RESTARTS:-20}" ]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
