#!/usr/bin/env bash
# Trains under SLURM, saves before the time limit or a preemption, and goes back into the queue.
# From a folder that all nodes mount, with ray_ddp's Python environment active:
#   sbatch train.sbatch --recipe mnist-cnn --epochs 100
# The run is runs/job-ID unless you give --name. Ask for well over four minutes, since the signal
# to save comes three to four minutes before the time limit.
# Arguments go to ray_ddp.train. Edit the next five lines, or give them to sbatch.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --time=4:00:00
#SBATCH --job-name=ray-ddp
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -u

SAVE_SECONDS=120 # for the last save; keep it below the 180 above
MAX_RESTARTS=20  # ends a job that never gets anywhere within its time limit

# torchrun kills its ranks this long after a SIGTERM. Before torch 2.12 it is always 30 s.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=$SAVE_SECONDS

out_of_time=false
# Not to srun, which answers SIGTERM by killing its tasks.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# SLURM tells the ranks itself. If this script ended, it would kill them in the middle of the save.
trap : TERM

# The job's number stays the same after a requeue, and so the run's name does.
# shellcheck disable=SC2016  # SLURM_NODEID is each task's own
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0 --wait="$SAVE_SECONDS" \
  bash -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu \
  --master-addr "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)" \
  --master-port $((20000 + SLURM_JOB_ID % 10000)) \
  -m ray_ddp.train --use-gpu --name "job-$SLURM_JOB_ID" "$@" &
step=$!

# A signal ends `wait` early. The last `wait` gives srun's own exit code.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
code=$?

# torchrun exits 1 after a stop as after a failure, so SLURM is asked why. A cancelled job is no
# longer RUNNING, nor is one that SLURM is requeueing by itself.
job=$(scontrol show job "$SLURM_JOB_ID")
if ((code != 0)) && [[ $job == *JobState=RUNNING* ]]; then
  if $out_of_time || [[ $job =~ PreemptTime=[0-9] ]]; then
    if ((${SLURM_RESTART_COUNT:-0} < MAX_RESTARTS)); then
      scontrol requeue "$SLURM_JOB_ID"
    else
      echo "Not requeued after $MAX_RESTARTS restarts. A new job with the run's --name resumes." >&2
    fi
  fi
fi
exit "$code"
