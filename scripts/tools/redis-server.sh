#!/usr/bin/env bash
source "$(dirname "$0")/../lib.sh"

have redis-server || from_apt redis-server || from_conda redis-server redis-server ||
    fail "the tests need redis-server on PATH. Install it, for example with: sudo apt-get install redis-server"
