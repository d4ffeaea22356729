"""Stands in for `vllm serve` on GPUs that the test machine lacks. Run as a script.

It records each start in the folder STAND_IN_STARTS, and has a child that ignores its death, as an engine
core does. It fails to start if its arguments hold the text STAND_IN_FAILS_ON.
"""

import json
import os
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FAILURE = """\
(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] Traceback (most recent call last):
(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:9] torch.OutOfMemoryError: CUDA out of memory.
(APIServer pid=6) RuntimeError: Engine core initialization failed. See root cause above."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/health_generate") and " T " in Path(f"/proc/{self.core}/stat").read_text():
            self.answer('{"status": "not_ready", "reason": "probe_timeout"}', 503)
            return
        models = {"data": [{"id": sys.argv[2], "root": sys.argv[2], "max_model_len": 4096}]}
        self.answer({"/health": "", "/metrics": "", "/v1/models": json.dumps(models)}.get(self.path))

    def do_POST(self):
        """Finishes once the file that the request names exists."""
        gate = json.loads(self.rfile.read(int(self.headers["content-length"]))).get("gate")
        if gate:
            Path(f"{gate}.reached").touch()
        while gate and not Path(gate).exists():
            time.sleep(0.02)
        self.answer(json.dumps({"choices": [{"index": 0, "text": "hi", "finish_reason": "stop"}]}))

    def answer(self, text, status=200):
        key = os.environ.get("VLLM_API_KEY")
        refused = key and self.path.startswith("/v1") and self.headers["authorization"] != f"Bearer {key}"
        body = b"" if refused or text is None else text.encode()
        self.send_response(401 if refused else 404 if text is None else status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def main():
    core = subprocess.Popen(["sleep", "600"])
    Handler.core = core.pid
    draft = Path(os.environ["STAND_IN_STARTS"], f"{time.time_ns()}.part")
    start = {"pid": os.getpid(), "core": core.pid, "argv": sys.argv[1:], "env": dict(os.environ)}
    draft.write_text(json.dumps(start))
    draft.rename(draft.with_suffix(".json"))
    print("INFO 01-02 03:04:05 [runner.py:1] Starting to load model", flush=True)
    if os.environ.get("STAND_IN_FAILS_ON", "\0") in " ".join(sys.argv):
        sys.exit(FAILURE)
    address = ("127.0.0.1", int(sys.argv[sys.argv.index("--port") + 1]))
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(address, Handler).serve_forever()


if __name__ == "__main__":
    main()
