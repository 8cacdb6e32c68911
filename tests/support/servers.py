"""llama-server and Ollama, each on a free port of the loopback interface."""

import json
import os
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(url, body):
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with _DIRECT.open(request, timeout=120) as response:
        return json.load(response)


def calls(root, model, text, tools):
    """Those of a server's greedy answer, with their arguments as objects."""
    request = {"model": model, "messages": [{"role": "user", "content": text}], "tools": tools}
    reply = post(f"{root}/chat/completions", request | {"temperature": 0, "max_tokens": 128})
    functions = (call["function"] for call in reply["choices"][0]["message"].get("tool_calls") or ())
    return [{"name": one["name"], "arguments": json.loads(one["arguments"])} for one in functions]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def _serving(command, ready_url, environment=None):
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + 300
            while True:
                with suppress(OSError), _DIRECT.open(ready_url, timeout=10):
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{command[0]} did not start:\n{log.read()[-3000:]}")
                time.sleep(0.1)
            yield
        finally:
            # Ollama runs each model in a child process.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def llama_server(gguf, *flags):
    """Yields the /v1 root."""
    port, threads = free_port(), os.environ.get("OMP_NUM_THREADS", "1")
    command = ["llama-server", "-m", gguf, "--host", "127.0.0.1", "--port", port, "-t", threads, *flags]
    with _serving(list(map(str, command)), f"http://127.0.0.1:{port}/health"):
        yield f"http://127.0.0.1:{port}/v1"


@dataclass(frozen=True)
class Ollama:
    url: str
    environment: dict

    def create(self, name, modelfile):
        command = ["ollama", "create", name, "-f", str(modelfile)]
        done = subprocess.run(command, env=self.environment, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr


@contextmanager
def ollama(home):
    """It keeps its key and its models in `home`."""
    home.mkdir(parents=True, exist_ok=True)
    address = f"127.0.0.1:{free_port()}"
    own = {"HOME": home, "OLLAMA_MODELS": home / "models", "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": 1}
    environment = os.environ | {key: str(value) for key, value in own.items()}
    with _serving(["ollama", "serve"], f"http://{address}/api/version", environment):
        yield Ollama(f"http://{address}", environment)
