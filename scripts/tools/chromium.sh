#!/usr/bin/env bash
source "$(dirname "$0")/../lib.sh"

have chromium || have chromium-browser || have google-chrome || from_apt chromium ||
    fail "the dashboard's test needs chromium on PATH. Install it, for example with: sudo apt-get install chromium"
