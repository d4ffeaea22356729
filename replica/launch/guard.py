"""Leads a process group, and ends it when its standard input closes.

The launcher holds the other end of that pipe, so the group goes however the launcher does, SIGKILL
included. The arguments are patterns of files to remove then.
"""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from glob import glob

import psutil

GRACE_SECS = 5


def main(leftovers: list[str]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    try:
        sys.stdin.buffer.read()
        os.killpg(0, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECS
        while _others_live() and time.monotonic() < deadline:
            time.sleep(0.05)
        for path in (path for pattern in leftovers for path in glob(pattern)):
            with suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)
    finally:
        os.killpg(0, signal.SIGKILL)


def _others_live() -> bool:
    us = os.getpid()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid != us and os.getpgid(pid) == us and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                return True
    return False


if __name__ == "__main__":
    main(sys.argv[1:])
