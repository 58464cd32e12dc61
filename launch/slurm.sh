#!/usr/bin/env bash
# A Slurm job that queues itself again when its time runs out, it stalls, or a task is lost. Submit
# it from the checkout, which every node must see, with one task for each GPU:
#
#   sbatch --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --time=24:00:00 \
#     launch/slurm.sh train --config owt --workdir /shared/runs/owt
#
#SBATCH --job-name=langflow-jax
#SBATCH --requeue
#SBATCH --signal=TERM@300
#SBATCH --open-mode=append
set -euo pipefail

# sbatch runs a copy of this file, so its own path says nothing.
launch=${SLURM_SUBMIT_DIR:?Submit this with sbatch}/launch
if [[ ! -x $launch/worker.sh ]]; then
  echo "There is no $launch/worker.sh. Submit the job from the root of the checkout." >&2
  exit 2
fi
extras=$("$launch/extras.sh" "$@")
server=${WANDB_BASE_URL:-wandb}
server=${server#*://}
if [[ $extras == *wandb* && -z ${WANDB_API_KEY:-}${LANGFLOW_JAX_SECRETS:-} ]] &&
  [[ ${WANDB_MODE:-online} == online ]] && ! grep -qsF "${server%%[:/]*}" "${NETRC:-$HOME/.netrc}"; then
  echo "train.wandb needs a key. Run 'wandb login', or export WANDB_API_KEY or WANDB_MODE." >&2
  exit 2
fi
export LANGFLOW_JAX_STALL_MINUTES=${LANGFLOW_JAX_STALL_MINUTES:-30}
# shellcheck disable=SC2086 # one word for each extra
LANGFLOW_JAX_PYTHON=$("$launch/environment.sh" $extras)
export LANGFLOW_JAX_PYTHON LANGFLOW_JAX_CLUSTER=slurm

# The time limit's warning reaches only the tasks. A SIGTERM that reaches this shell as well is
# scancel, or a preemption that Slurm requeues by itself. Either way the tasks get to save.
ended=false
trap 'ended=true' TERM

# Tasks that outlive another by ten minutes are hung, and srun kills them.
status=0
srun --export=ALL --kill-on-bad-exit=0 --wait=600 "$launch/worker.sh" "$@" || status=$?

# A trainer ends a series of fruitless restarts itself. Other commands begin again from nothing.
retries=${LANGFLOW_JAX_RETRIES:-100}
if [[ $status != 143 && ${1:-} != train && ${1:-} != distill ]] && ((retries > 3)); then
  retries=3
fi
# Above 128 is a signal: 143 the time limit, 142 a stall, 134 a lost peer. 130 is an interruption.
if ((status > 128 && status != 130)) && [[ $ended == false ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < retries)); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "Not queued again after ${SLURM_RESTART_COUNT:-0} restarts. Submit it again to go on." >&2
  fi
fi
exit "$status"
