#!/usr/bin/env bash
# Every GPU check and timing, most important first. No case starts after the ninth minute.
#
#   benchmarks/gpu.sh LANGFLOW_CHECKOUT BD3LMS_CHECKOUT [FLAG of peers/compare.py...]
#
# `python` must have this package, and PyTorch too unless --python names another interpreter.
set -uo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
export PYTHONPATH=$here/..${PYTHONPATH:+:$PYTHONPATH}

status=0
# The published run as a user starts it, in JAX's default share of the card.
python "$here/overhead.py" --config owt || status=1
export XLA_PYTHON_CLIENT_MEM_FRACTION=0.95
python "$here/precision.py" || status=1
python "$here/peers/compare.py" --langflow "$1" --bd3lms "$2" --together \
  --seconds $((540 - SECONDS)) "${@:3}" || status=1
exit $status
