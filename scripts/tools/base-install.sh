#!/usr/bin/env bash
# kvroute with no extras. With no vLLM to hold them back, it gets a later Python and libraries than .venv has.
source "$(dirname "$0")/../lib.sh"

VENV=$TOOLS/base
[ "$VENV/.done" -nt pyproject.toml ] && exit
say "installing kvroute alone in .tools/base"
python=.venv/bin/python
if python3.15 -V >/dev/null 2>&1; then python=python3.15; fi
"$python" -m venv --clear "$VENV"
uv_install --editable .
touch "$VENV/.done"
