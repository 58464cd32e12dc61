#!/usr/bin/env bash
# Makes or updates this checkout's Python environment, and prints the path of its interpreter.
#
#   launch/environment.sh [EXTRA...]
#
# LANGFLOW_JAX_PYTHON  an interpreter that has everything already, so that nothing is installed
# LANGFLOW_JAX_VENV    where the environment goes (default: .venv in the checkout)
# LANGFLOW_JAX_EXTRAS  extras such as "cuda wandb", in place of the one that the hardware suggests
#
# With LANGFLOW_JAX_STALL_MINUTES, as on a cluster, the installation is tried three times within
# that many minutes, and a failure has the status 75.
set -euo pipefail

if [[ -n ${LANGFLOW_JAX_PYTHON:-} ]]; then
  echo "$LANGFLOW_JAX_PYTHON"
  exit
fi
if [[ ${LANGFLOW_JAX_STALL_MINUTES:-0} == *[1-9]* ]] && command -v timeout >/dev/null; then
  # shellcheck disable=SC2016 # the inner shell expands these
  timeout --kill-after=10 "${LANGFLOW_JAX_STALL_MINUTES}m" env LANGFLOW_JAX_STALL_MINUTES=0 \
    bash -c 'for pause in 0 10 60; do sleep "$pause" && "$0" "$@" && exit; done' \
    "${BASH_SOURCE[0]}" "$@" && exit
  echo "The installation failed, or took over $LANGFLOW_JAX_STALL_MINUTES minutes." >&2
  exit 75
fi
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=${LANGFLOW_JAX_VENV:-$root/.venv}

hardware_extra() {
  local device
  for device in /sys/bus/pci/devices/*; do
    # Google's vendor id, with a TPU's device id: its network cards share the first.
    if grep -qsx 0x1ae0 "$device/vendor" && grep -qsxE '0x00(27|5e|62|63|6f|76)' "$device/device"; then
      echo tpu
      return
    fi
  done
  if [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; then echo cuda; fi
}

create() {
  local python suitable='import ensurepip, sys; sys.exit(sys.version_info < (3, 11))'
  for python in python3 python3.13 python3.12 python3.11 python; do
    if "$python" -c "$suitable" 2>/dev/null; then
      "$python" -m venv "$venv"
      return
    fi
  done
  # Cloud TPU images have Python 3.10, so uv fetches a newer one.
  if python3 -m pip install --quiet --target "$venv/uv" uv &&
    "$venv/uv/bin/uv" venv --allow-existing --python 3.12 "$venv"; then
    return
  fi
  echo "Found no Python 3.11 or later with its venv module. Install one, and run this again."
  exit 2
}

install() {
  local requirements=()
  if [[ -f $root/requirements.txt ]]; then requirements=(--requirement "$root/requirements.txt"); fi
  echo "Installing langflow-jax${extras:+[$extras]} in $venv. This happens once."
  [[ -x $venv/bin/python ]] || create
  "$venv/bin/python" -c 'import pip' 2>/dev/null || "$venv/bin/python" -m ensurepip >/dev/null
  "$venv/bin/python" -m pip install --quiet --disable-pip-version-check \
    ${requirements[@]+"${requirements[@]}"} --editable "$root${extras:+[$extras]}"
}

extras=
for name in ${LANGFLOW_JAX_EXTRAS-$(hardware_extra)} "$@"; do
  [[ ,$extras, == *,$name,* ]] || extras+=${extras:+,}$name
done
wanted=$({ echo "$root" && cat "$root"/pyproject.toml "$root"/requirements.txt 2>/dev/null || :; } | cksum)
stamp=$venv/installed-${extras:-cpu}

mkdir -p "$venv"
exec 9>>"$venv/install.lock"
flock 9 2>/dev/null || : # workers that share a disk take turns; macOS has no flock
if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
  install >&2
  echo "$wanted" >"$stamp" # last, so that an interrupted installation is repeated
fi
echo "$venv/bin/python"
