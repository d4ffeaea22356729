"""vLLM's liveness probe. `/health` goes on saying 200 while the engine hangs, so it is also asked to answer.

Any other complaint of `/health_generate`, or its absence before vLLM 0.36, is no reason for a restart.
It runs in vLLM's own image, so it uses only the standard library.
"""

import os
import sys
from http.client import HTTPConnection

port, wait_secs = map(int, sys.argv[1:])


def get(path):
    connection = HTTPConnection(os.environ["POD_IP"], port, timeout=wait_secs + 5)
    connection.request("GET", path)
    return connection.getresponse()


if get("/health").status != 200:
    sys.exit("the engine is dead")
if b'"probe_timeout"' in get(f"/health_generate?timeout_s={wait_secs}").read():
    sys.exit(f"the engine finished no step in {wait_secs} s")
