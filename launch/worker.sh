#!/usr/bin/env bash
# What every machine of every route runs: installs what is missing, then becomes `langflow-jax`.
# Running it again is safe, since the environment is reused and `train` resumes.
#
#   [LANGFLOW_JAX_CLUSTER=...] launch/worker.sh COMMAND [ARGUMENT...]
set -euo pipefail

launch=$(dirname "${BASH_SOURCE[0]}")

# Nobody watches a job on a cluster, so there a hang ends it.
if [[ -n ${LANGFLOW_JAX_CLUSTER:-} ]]; then
  export LANGFLOW_JAX_STALL_MINUTES=${LANGFLOW_JAX_STALL_MINUTES:-30}
fi
# shellcheck disable=SC2046 # one word for each extra
python=$("$launch/environment.sh" $("$launch/extras.sh" "$@"))

# Compiled programs go beside a run in a bucket, where they outlive a preempted machine.
previous=
for argument in "$@"; do
  if [[ $argument == --workdir=gs://* || "$previous $argument" == "--workdir gs://"* ]]; then
    workdir=${argument#--workdir=}
    export JAX_COMPILATION_CACHE_DIR=${JAX_COMPILATION_CACHE_DIR:-${workdir%/}/compiled}
  fi
  previous=$argument
done

exec "$python" -m langflow_jax "$@"
