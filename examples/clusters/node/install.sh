#!/usr/bin/env bash
# Makes ~/ray_ddp_env: one exact Python, with exactly the packages in requirements.txt.
# Once that is done, running it again does nothing until this file or that one changes.
set -euo pipefail

UV_VERSION=0.13.15
PYTHON_VERSION=3.11.17 # Ray refuses a node whose Python differs, even in the last number

script=$(realpath "$0")
requirements=$(dirname "$script")/requirements.txt
environment=~/ray_ddp_env
tools=~/.ray_ddp_uv
mark=$environment/installed

digest=$(cat "$script" "$requirements" | sha256sum)
if [ "$(cat "$mark" 2>/dev/null)" = "$digest" ]; then
  exit 0
fi

# Nothing is kept of a run that was cut short, but for uv's cache. This comes before any use of
# python3, which may be the old environment's.
rm -rf "$mark" "$tools" "$environment"

install_venv_module() {
  local apt=(env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1
    apt-get -qq -o DPkg::Lock::Timeout=600)
  [ "$(id -u)" = 0 ] || apt=(sudo -n "${apt[@]}")
  # A new machine's own update holds a lock for which `update` does not wait.
  for _ in {1..12}; do
    "${apt[@]}" update && break
    sleep 5
  done
  "${apt[@]}" install -y --no-install-recommends python3-venv
}

if ! python3 -c 'import ensurepip' 2>/dev/null; then
  if ! { command -v apt-get >/dev/null && { [ "$(id -u)" = 0 ] || sudo -n true; }; }; then
    echo "error: $(uname -n) needs python3 with its venv module. Install python3-venv there." >&2
    exit 1
  fi
  install_venv_module
fi

python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check "uv==$UV_VERSION"
"$tools/bin/uv" venv --no-project --python "$PYTHON_VERSION" "$environment"
"$tools/bin/uv" pip sync --python "$environment" "$requirements"
"$tools/bin/uv" pip check --python "$environment" # fails if a dependency has no pin
sync --file-system "$environment"                 # a power cut must not leave the mark alone
echo "$digest" >"$mark"
