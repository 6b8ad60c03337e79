#!/usr/bin/env bash
# One sweep, with a worker for each element of a job array. Flags go to nmp_jax.sweep:
#
#   sbatch --array=0-7 --gpus=1 --cpus-per-task=4 --time=4:00:00 \
#     launch/slurm_sweep.sh --config=C --workdir=W
#
# The workers share trials through $NMP_JAX_STORAGE if it is set, and otherwise each takes a shard.
# $PYTHON is the interpreter. A worker that is killed, or runs out of time, is queued again.
#SBATCH --job-name=nmp_jax-sweep
#SBATCH --array=0-1
#SBATCH --ntasks=1
#SBATCH --requeue
#SBATCH --signal=TERM@120
#SBATCH --open-mode=append
set -u

refuse() {
  echo "error: $1" >&2
  exit 1
}

if [[ $* == *--shard* ]]; then
  [ "$SLURM_ARRAY_TASK_COUNT" = 1 ] || refuse "every worker would run the same --shard; add --array=0"
  share="--set=sweep.workers=1" # one shard, run again by hand
elif [[ -n ${NMP_JAX_STORAGE:-} || $* == *--storage* ]]; then
  share="--set=sweep.workers=$SLURM_ARRAY_TASK_COUNT"
else
  # Slurm tells a worker only the array's ends and size, so an uneven list gives it no rank.
  step=${SLURM_ARRAY_TASK_STEP:-1} last=$((SLURM_ARRAY_TASK_COUNT - 1))
  if [ $((SLURM_ARRAY_TASK_MIN + last * step)) != "$SLURM_ARRAY_TASK_MAX" ]; then
    refuse "shards need a range, such as --array=0-$last; to run one again, give --array=0 and its --shard=I/N"
  fi
  index=$(((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN) / step))
  share="--shard=$index/$SLURM_ARRAY_TASK_COUNT"
fi

# Slurm 22.05 does not hand the job's CPU count on to srun by itself.
srun ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  "${PYTHON:-python3}" -m nmp_jax.sweep "$share" "$@"
status=$?
if [ "$status" -gt 128 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MOST_RESTARTS:-20}" ]; then
  scontrol requeue "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
fi
exit "$status"
