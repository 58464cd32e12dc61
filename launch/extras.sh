#!/usr/bin/env bash
# Prints the extras that a command needs, one on a line: wandb, mauve, both or neither.
#
#   launch/extras.sh COMMAND [ARGUMENT...]
#
# Nothing is installed yet when this runs, so a config and its bases are read as text.
set -euo pipefail

configs=$(dirname "${BASH_SOURCE[0]}")/../configs

sets_wandb() { # CONFIG DEPTH
  local file=$configs/$1.py code base
  [[ -f $file ]] || file=$1
  [[ -f $file && $2 -lt 10 ]] || return 1
  code=$(sed 's/#.*//' "$file")
  grep -qE "wandb[]\"']* *[=:] *([^ =\"']|[\"'][^\"'])" <<<"$code" && return
  while read -r base; do
    sets_wandb "$base" $(($2 + 1)) && return
  done < <(sed -nE "s/.*read_config\([\"']([^\"']+).*/\1/p" <<<"$code")
  return 1
}

wandb='' overridden=false config='' previous=''
for argument in "$@"; do
  [[ $argument == --*=* ]] && pair=$argument || pair=$previous=$argument
  case $pair in
    --config.train.wandb=*) wandb=${pair#*=} overridden=true ;;
    --config=*) config=${pair#*=} ;;
    --metrics=*mauve*) echo mauve ;;
  esac
  [[ $argument == --*=* ]] && previous='' || previous=$argument
done
if [[ ${1:-} == train || ${1:-} == distill ]]; then
  if [[ -n $wandb ]] || { ! $overridden && sets_wandb "${config%:*}" 0; }; then echo wandb; fi
fi
