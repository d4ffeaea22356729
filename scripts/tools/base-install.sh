#!/usr/bin/env bash
# kvroute with no extras. With no vLLM to hold them back, it gets later libraries than .venv has.
source "$(dirname "$0")/../lib.sh"

VENV=$TOOLS/base
[ "$VENV/.done" -nt pyproject.toml ] && exit
say "installing kvroute alone in .tools/base"
.venv/bin/python -m venv "$VENV"
uv_install --editable .
touch "$VENV/.done"
