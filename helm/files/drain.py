"""vLLM's preStop hook: returns once its requests have ended, since SIGTERM would cut them short.

It runs in vLLM's own image, so it uses only the standard library.
"""

import json
import os
import sys
import time
from http.client import HTTPConnection

port, notice_secs, drain_secs = map(int, sys.argv[1:])


def in_flight():
    connection = HTTPConnection(os.environ["POD_IP"], port, timeout=10)
    try:
        connection.request("GET", "/load")
        return json.load(connection.getresponse())["server_load"]
    except ConnectionRefusedError:  # still loading, or already dead
        return 0
    except Exception:  # too busy to say
        return 1
    finally:
        connection.close()


time.sleep(notice_secs)
deadline = time.monotonic() + drain_secs
while time.monotonic() < deadline and in_flight():
    time.sleep(0.5)
