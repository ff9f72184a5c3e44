"""llama.cpp's server, on loopback."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

from support.cluster import free_port, wait_until


class Server:
    SAMPLE = (
        "It's 2024, I'LL pay $1,234.50  for\n\n the café's 中文 🙂 menu.\tdef f(x):  return x+1 "
    )

    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def call(self, path, **body):
        data = json.dumps(body).encode() if body else None
        with urllib.request.urlopen(f"{self.url}/{path}", data) as response:
            return json.load(response)

    def tokenize(self, text):
        return self.call("tokenize", content=text, add_special=True)["tokens"]


@contextmanager
def llama_server(gguf):
    server, log = Server(port := free_port()), gguf.with_suffix(".log")
    options = "--model", gguf, "--port", str(port), "--threads", "1", "--ctx-size", "512"

    def is_ready():
        assert process.poll() is None, log.read_text(errors="replace")[-2000:]
        with suppress(OSError):
            return server.call("health")

    with log.open("w") as file:
        process = subprocess.Popen(["llama-server", *options], stdout=file, stderr=file)
    try:
        wait_until(is_ready, "llama-server")
        yield server
    finally:
        process.kill()
        process.wait()
