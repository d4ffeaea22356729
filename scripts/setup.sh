#!/usr/bin/env bash
# Fills .venv. A step runs again only when pyproject.toml or these scripts have changed.
#
#   setup.sh project                 kvroute and the development tools
#   setup.sh vllm                    those, and vLLM: whichever build is there already, else for the CPU
#   setup.sh vllm-for-this-machine   those, and all of vLLM if there are GPUs
source "$(dirname "$0")/lib.sh"

VLLM=vllm==0.36.0
# The CPU engine uses none of vLLM's compiled code, so it need not have the torch that the wheel names.
CPU_TORCH=torch==2.13.0
MODEL=HuggingFaceTB/SmolLM2-135M-Instruct

VERSION=$(cat .python-version)
VENV=$PWD/.venv
WANTED=$(cat .python-version pyproject.toml scripts/setup.sh scripts/cpu_requirements.py | cksum; echo "$VENV")

step() {
    [ "$(cat "$VENV/.done-$1" 2>/dev/null)" = "$WANTED" ] && return
    "install_$1"
    echo "$WANTED" >"$VENV/.done-$1"
}

is_wanted() { [[ $("$1" -V 2>/dev/null) == "Python $VERSION."* ]]; }

find_python() {
    local python
    for python in ${PYTHON:-python$VERSION python3}; do
        is_wanted "$python" && echo "$python" && return
    done
    fail "set-up needs Python $VERSION, the latest that vLLM runs on. Install it, or name it: make PYTHON=/path/to/python"
}

install_project() {
    say "installing kvroute and its development tools in .venv"
    if ! is_wanted "$VENV/bin/python" || ! "$VENV/bin/python" -c 'import ensurepip' 2>/dev/null; then
        local python
        python=$(PATH=${PATH//$VENV\/bin:/} find_python)
        "$python" -m venv --clear "$VENV" ||
            fail "$python cannot make a virtual environment. On Debian or Ubuntu, install python3-venv"
    fi
    "$VENV/bin/python" -c 'import pip' 2>/dev/null || "$VENV/bin/python" -m ensurepip >/dev/null
    pip_install uv || fail "could not install uv. Set-up needs to reach PyPI or a mirror of it"
    uv_install --editable '.[dev]'
}

install_cpu() {
    say "installing vLLM for the CPU; the first time takes a few minutes"
    pip_install "$CPU_TORCH" || fail "could not install $CPU_TORCH"
    uv_install --no-deps "$VLLM"
    "$VENV/bin/python" scripts/cpu_requirements.py >"$VENV/vllm-requirements.txt"
    uv_install --editable '.[dev]' --requirement "$VENV/vllm-requirements.txt"
    # One of those brings it along, and vLLM then tries to use it.
    "$VENV/bin/python" -m pip uninstall --quiet --yes triton 2>/dev/null
    # Compiles its bytecode, which each of the first replicas would do at once. They report any fault.
    "$VENV/bin/python" -c 'import vllm.entrypoints.cli.serve, vllm.v1.engine.core' >/dev/null 2>&1 || true
}

install_gpu() {
    say "installing vLLM for GPUs; the first time takes several minutes and about 10 GB"
    uv_install --editable '.[dev]' "$VLLM"
}

install_model() {
    say "fetching $MODEL (270 MB)"
    "$VENV/bin/hf" download --quiet "$MODEL" --include '*.json' --include '*.txt' --include '*.safetensors' \
        --exclude '*/*' >/dev/null || fail "the tests need $MODEL from huggingface.co, and it could not be fetched"
}

has_gpus() { have nvidia-smi && [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }

step project
[ "$1" = project ] && exit
[ "$(uname -s)" = Linux ] || fail "vLLM's wheels are for Linux. The router alone runs here: make unit"
if [ -e "$VENV/.done-gpu" ] || { [ "$1" = vllm-for-this-machine ] && has_gpus; }; then step gpu; else step cpu; fi
# `kvroute up` fetches its own model.
if [ "$1" = vllm ]; then step model; fi
