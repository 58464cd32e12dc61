#!/usr/bin/env bash
# A slice's startup script, which stands in for launch/tpu.py if that is gone. It keeps a copy of
# this machine's output in a bucket, and deletes the slice once there has been no job for a while.
#
#   watchdog.sh SECONDS PROJECT ZONE NAME [gs://FOLDER]     PROJECT may be empty
#
# It calls Google's APIs itself, since an image's gcloud may be too old to delete a queued resource.
set -euo pipefail

limit=$1 project=$2 zone=$3 name=$4 folder=${5:-}
lock=${TMPDIR:-/tmp}/langflow-jax.lock       # held by the job, and names its folder
faults=${TMPDIR:-/tmp}/langflow-jax.watchdog # detached.sh reports its last line
metadata=http://${GCE_METADATA_HOST:-metadata.google.internal}/computeMetadata/v1
tpu=${CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU:-https://tpu.googleapis.com/}v2
storage=${STORAGE_EMULATOR_HOST:-https://storage.googleapis.com}

request() { curl --silent --show-error --fail --max-time 120 "$@"; }
ask() { request --noproxy '*' --header 'Metadata-Flavor: Google' "$metadata/$1"; }

call() { # The token goes through a pipe, since other users can read a command line.
  ask instance/service-accounts/default/token |
    sed -nE 's/.*"access_token" *: *"([^"]+)".*/Authorization: Bearer \1/p' |
    request --header @- --output /dev/null "$@"
}

resource() {
  local owner=$project
  [[ -n $owner ]] || owner=$(ask project/project-id) || return
  call --request "$1" "$tpu/projects/$owner/locations/$zone/queuedResources/$name${2:-}"
}

upload() { # FILE NAME. A copy is sent, since the job may be writing.
  cp "$1" "$faults.copy" &&
    call --upload-file "$faults.copy" --header 'Content-Type: text/plain; charset=utf-8' \
      "$storage/${folder#gs://}/$2"
}

try() { # WHAT COMMAND... A failure is recorded, with its cause.
  local said
  said=$("${@:2}" 2>&1) && return
  echo "Cannot $1: ${said//$'\n'/ }" >>"$faults"
  return 1
}

copy_output() {
  local job size
  job=$(cat "$lock" 2>/dev/null) || job=
  [[ -n $folder && -f $job/log ]] || return 0
  size=$(wc -c <"$job/log")
  if [[ $size != "$copied" ]]; then
    try "copy the output to $folder" upload "$job/log" "$(cat "$job/id").log" && copied=$size
  fi
}

watch() {
  local busy_at=$SECONDS copied='' checked=false idle
  while sleep $((limit / 60 + 1)); do
    $checked || try "see this slice, and so probably cannot delete it" resource GET || :
    checked=true
    if [[ -e $lock ]] && ! flock --shared --nonblock 9 9<"$lock"; then
      busy_at=$SECONDS idle=false
    else
      ((SECONDS - busy_at >= limit)) && idle=true || idle=false
    fi
    copy_output || : # after that look at the job, so that its last words are in the copy
    $idle || continue
    if try "delete this idle slice, which IS STILL BILLING" resource DELETE '?force=true'; then
      busy_at=$SECONDS # That only began the deletion. If it fails, this machine asks again.
    elif [[ -n $folder ]]; then
      upload "$faults" "STILL-BILLING-$HOSTNAME.log" || :
    fi
  done
}

watch </dev/null >/dev/null 2>&1 & # in the background, so that the boot can finish
