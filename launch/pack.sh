#!/usr/bin/env bash
# Writes the code that a remote machine needs to standard output, as a tar.gz. Files are chosen by
# kind, so that no key, .env, corpus or run that lies in the checkout travels along.
set -euo pipefail

# The arguments are the command that will run there, whose plugin files must be among those.
for argument in "$@"; do
  [[ ${previous:-} == --plugin ]] && argument=--plugin=$argument
  file=${argument#--plugin=}
  if [[ $argument == --plugin=*.py ]] && ! [[ $file =~ ^(\./)?(plugins|examples|configs)/ &&
    $file != *../* && -f $(dirname "${BASH_SOURCE[0]}")/../$file ]]; then
    echo "The plugin $file would not be shipped. Put it in the checkout's plugins/." >&2
    exit 2
  fi
  previous=$argument
done

cd "$(dirname "${BASH_SOURCE[0]}")/.."
{
  find . -maxdepth 1 \( -name pyproject.toml -o -name requirements.txt -o -name README.md \
    -o -name LICENSE \) -print0
  find langflow_jax configs -type f \( -name '*.py' -o -name py.typed -o -name '*.html' \
    -o -name '*.css' -o -name '*.js' -o -name '*.jinja' \) -print0
  for folder in plugins examples; do
    [[ ! -d $folder ]] || find "$folder" -type f -name '*.py' -print0
  done
  find launch -type f -name '*.sh' -print0
} | tar --null -T - -czf -
