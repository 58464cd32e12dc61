#!/usr/bin/env bash
# One job on one TPU VM, which outlives the ssh session that starts it. launch/tpu.py calls this.
#
#   detached.sh start COMMAND [ARGUMENT...]   runs worker.sh, unless it has been started before
#   detached.sh status [ID=BYTES...]          prints the job's state, and its output from BYTES on
#   detached.sh stop                          asks the job to save, and waits for it
#   detached.sh cancel                        the same, and tells a watching `run` not to restart it
#
# A state is new, running, lost, cancelled or an exit status. gcloud mixes the workers' output,
# even within lines, so every line of an answer names its job, and shows whether it is whole.
set -euo pipefail

launch=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
job=$HOME/langflow-jax-job
lock=${TMPDIR:-/tmp}/langflow-jax.lock # held while the job lives; watchdog.sh looks at it too
faults=${TMPDIR:-/tmp}/langflow-jax.watchdog

running() { ! flock --shared --nonblock "$lock" true; }

state() {
  if [[ -e $job/cancelled ]]; then
    echo cancelled
  elif running; then
    echo running
  else # with no status, the machine was restarted under it
    cat "$job/status" 2>/dev/null || echo lost
  fi
}

case ${1:-} in
  start)
    exec 9>>"$lock"
    # gcloud repeats a command whose connection dropped. The job exists once it has an id.
    [[ ! -e $job/id ]] && flock --wait 10 9 && [[ ! -e $job/id ]] || exit 0
    mkdir -p "$job"
    echo "$job" >"$lock"
    cd "$launch/.."
    setsid "$launch/detached.sh" attend "${@:2}" </dev/null >>"$job/log" 2>&1 &
    echo "$(date -u +%Y%m%dT%H%M%S)-$HOSTNAME" >"$job/id.new"
    mv "$job/id.new" "$job/id"
    ;;
  attend)
    # A shutdown signals everything. This shell stays, to record how the job ended.
    trap : TERM
    status=0
    LANGFLOW_JAX_CLUSTER=${LANGFLOW_JAX_CLUSTER:-tpu} \
      bash -c 'echo $$ >"$0" && exec "$@" 9>&-' "$job/pid" "$launch/worker.sh" "${@:2}" || status=$?
    echo "$status" >"$job/status"
    ;;
  status)
    if [[ ! -e $job/id || ! -e $job/log ]]; then
      echo "<job $HOSTNAME new 0>"
      exit
    fi
    id=$(cat "$job/id") from=0
    for known in "${@:2}"; do
      if [[ $known == "$id="* ]]; then from=${known#*=}; fi
    done
    echo "<job $id $(state) $(wc -c <"$job/log")>"
    if [[ -s $faults ]]; then echo "<watchdog $(tail -n 1 "$faults")>"; fi
    tail -c "+$((from + 1))" "$job/log" | base64 --wrap=1024 |
      awk -v id="$id" -v at="$from" '{ printf "<log %s %.0f %s %s>\n", id, at, $0, id; at += 768 }'
    ;;
  stop | cancel)
    if [[ $1 == cancel && -d $job ]]; then touch "$job/cancelled"; fi
    if running; then
      kill -TERM "$(cat "$job/pid")" || :
      flock --shared --wait 240 "$lock" true || :
    fi
    ;;
  *)
    echo "Usage: $0 start COMMAND [ARGUMENT...] | status [ID=BYTES...] | stop | cancel" >&2
    exit 2
    ;;
esac
