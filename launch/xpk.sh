#!/usr/bin/env bash
# Submits a command to TPUs on GKE. Flags before -- go to `xpk workload create`:
#
#   launch/xpk.sh --cluster C --workload owt --tpu-type v5litepod-256 --zone Z \
#     -- train --config owt --workdir gs://BUCKET/owt
#
# XPK restarts a workload on status 42 or 127 to 255: a preemption, a stall or a lost peer. Secrets
# go in a file that the pods can read, named by LANGFLOW_JAX_SECRETS. XPK's --env and --env-file
# would write them into the workload's manifest.
set -euo pipefail

launch=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)

flags=()
while [[ $# -gt 0 && $1 != -- ]]; do
  flags+=("$1")
  shift
done
if [[ $# -lt 2 || ${#flags[@]} == 0 ]]; then
  echo "Usage: $0 XPK_FLAG... -- COMMAND [ARGUMENT...]" >&2
  exit 2
fi
shift
for argument in "$@"; do
  if [[ ${previous:-} == --workdir || $argument == --workdir=* ]] &&
    [[ ${argument#--workdir=} != gs://* && "${flags[*]}" != *--storage* ]]; then
    echo "The workdir would be lost with its pod. Put it on gs://, or mount one with --storage." >&2
    exit 2
  fi
  previous=$argument
done

secrets=${LANGFLOW_JAX_SECRETS:-}
if [[ -n $secrets && $secrets != gs://* && "${flags[*]}" != *--storage* ]]; then
  echo "The pods cannot read LANGFLOW_JAX_SECRETS. Put it on gs://, or on a --storage." >&2
  exit 2
elif [[ -z $secrets && "${flags[*]}" != *WANDB_* && "${flags[*]}" != *--env-file* ]]; then
  how="Put it in a file on gs://, as NAME=VALUE, and name that file in LANGFLOW_JAX_SECRETS."
  if [[ $(cd "$launch/.." && launch/extras.sh "$@") == *wandb* ]]; then
    echo "train.wandb needs WANDB_API_KEY in the pods. $how" >&2
    exit 2
  fi
  [[ -z ${HF_TOKEN:-} ]] || echo "HF_TOKEN does not reach the pods. If they need it: $how" >&2
fi

# A trainer ends a series of fruitless restarts itself. Other commands begin again from nothing.
[[ $1 == train || $1 == distill ]] && retries=100 || retries=3

code=$(mktemp -d)
trap 'rm -rf "$code"' EXIT
"$launch/pack.sh" "$@" >"$code/code.tar.gz"
tar -xzf "$code/code.tar.gz" -C "$code"
rm "$code/code.tar.gz"

# XPK pastes its --command into YAML and a shell, so the arguments travel in a file instead.
{
  for name in LANGFLOW_JAX_SECRETS LANGFLOW_JAX_STALL_MINUTES; do
    [[ -z ${!name:-} ]] || printf 'export %s=%q\n' "$name" "${!name}"
  done
  printf 'export LANGFLOW_JAX_CLUSTER=gke\nexec launch/worker.sh'
  printf ' %q' "$@"
  echo
} >"$code/job.sh"

# The user's flags come last, and so replace these.
xpk workload create --base-docker-image python:3.12 --script-dir "$code" \
  --command 'exec bash job.sh' --max-restarts "${LANGFLOW_JAX_RETRIES:-$retries}" \
  --termination-grace-period-seconds 120 "${flags[@]}"
