# Shared by the set-up scripts. It changes to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
TOOLS=$PWD/.tools
PATH=$TOOLS/bin:$PATH

say() { echo "set-up: $*" >&2; }
fail() { say "$*"; exit 1; }
have() { command -v "$1" >/dev/null; }

# from_apt PACKAGE...: only as root, since set-up never asks for a password.
from_apt() {
    [ "$(id -u)" = 0 ] && have apt-get || return 1
    say "installing $* with apt"
    apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$@" >/dev/null
}

# from_conda PACKAGE PROGRAM...: installs under .tools/, and links the programs into .tools/bin.
from_conda() {
    have micromamba || return 1
    local package=$1 prefix=$TOOLS/${1%%[=<>]*} program
    shift
    say "installing $package with micromamba"
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$package" >/dev/null || return 1
    mkdir -p "$TOOLS/bin"
    for program in "$@"; do ln -sf "$prefix/bin/$program" "$TOOLS/bin/"; done
}

# These install in $VENV. pip follows the machine's own package settings, so it gets uv and torch. uv is quicker.
pip_install() { "$VENV/bin/python" -m pip install --quiet --disable-pip-version-check "$@"; }
uv_install() {
    UV_NATIVE_TLS=1 .venv/bin/python -m uv pip install --quiet --python "$VENV/bin/python" "$@" ||
        { say "uv failed; trying pip"; pip_install "$@"; } ||
        fail "could not install $*. Set-up needs to reach PyPI or a mirror of it"
}
