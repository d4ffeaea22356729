"""vLLM's preStop hook: returns once its requests have ended, since SIGTERM would cut them short.

It runs in vLLM's own image, so it uses only the standard library.
"""

import json
import os
import re
import sys
import time
from contextlib import closing
from http.client import HTTPConnection

GAUGES = re.compile(rb"^vllm:num_requests_(?:running|waiting)\{.*\} (\S+)", re.MULTILINE)

port, notice_secs, drain_secs = map(int, sys.argv[1:])


def get(path):
    with closing(HTTPConnection(os.environ["POD_IP"], port, timeout=10)) as connection:
        connection.request("GET", path)
        return connection.getresponse().read()


def is_busy():
    """The gauges lag by a step, and the server's own count can drift, so both must say no."""
    try:
        return json.loads(get("/load"))["server_load"] > 0 or any(map(float, GAUGES.findall(get("/metrics"))))
    except ConnectionRefusedError:  # still loading, or already dead
        return False
    except Exception:  # too busy to say
        return True


time.sleep(notice_secs)
deadline = time.monotonic() + drain_secs
while time.monotonic() < deadline and is_busy():
    time.sleep(0.5)
