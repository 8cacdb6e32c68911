"""An OpenAI-compatible server on the loopback interface, which knows the jobs of `jobs.py`."""

import itertools
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from parelm.data.readers.options import ReadOptions
from parelm.teacher.labeling import Labeling, teacher_of
from parelm.teacher.material import Teaching, read_material

from support import jobs

LABELS = ["weather", "book", "buy", "other"]
TEXTS = [f"{start} item {number}" for number in range(30) for start in ("weather", "book", "buy", "hello")]
_STRING = {"type": "string"}
TOOLS = [
    {"name": name, "description": f"To {name}", "parameters": {"type": "object", "properties": properties}}
    for name, properties in {
        "weather": {"city": _STRING},
        "book": {"people": {"type": "integer"}, "outside": {"type": "boolean"}, "city": _STRING},
        "buy": {"items": {"type": "array", "items": _STRING}},
    }.items()
]
_KNOWN = {text: (name, arguments) for seed in range(3) for text, name, arguments in jobs.requests(2000, seed)}


def label_of(text):
    return next((label for label in LABELS if text.startswith(label)), "other")


def input_of(request):
    """None for a request to write inputs."""
    said = [one["content"] for one in request["messages"] if one["content"].startswith("Input: ")]
    return json.loads(said[-1].removeprefix("Input: ")) if said else None


class Mock:
    """`fault` is given each request, and may give a status, or a text in place of the answer."""

    def __init__(self, fault, key, models):
        self.fault, self.key, self.models = fault, key, models
        self.requests, self.answered, self.lock = [], [], threading.Lock()
        self._numbers = itertools.count()

    def answer(self, request):
        if (text := input_of(request)) is None:
            wanted = re.search(r'(?:label|tool) "(\w+)"', request["messages"][-1]["content"])
            written = [f"{wanted[1] if wanted else 'hello'} thing {next(self._numbers)}" for _ in range(9)]
            return json.dumps({"inputs": [*written, written[0].upper()]})
        if "The tools are" not in request["messages"][0]["content"]:
            return json.dumps({"label": label_of(text)})
        name, arguments = _KNOWN.get(text, (label_of(text), {}))
        return json.dumps({"call": {"name": name, "arguments": arguments} if name in LABELS[:3] else None})

    def respond(self, path, key, request):
        if self.key is not None and key != self.key:
            return 401, {"error": {"message": f"Incorrect API key provided: {key}"}}
        if path == "/v1/models":
            return 200, {"data": [{"id": name} for name in self.models]}
        if path != "/v1/chat/completions" or request["model"] not in self.models:
            return 404, {"error": {"message": "not found"}}
        with self.lock:
            self.requests.append(request)
            said = self.fault(request)
            if isinstance(said, int):
                return said, {"error": {"message": "the mock's fault"}}
            if said is None and len(request["messages"]) == 1:
                said = "OK"
            if said is None:
                said = self.answer(request)
                self.answered.append(input_of(request))
        return 200, {
            "choices": [{"message": {"role": "assistant", "content": said}, "finish_reason": "stop"}]
        }


@contextmanager
def serving(fault=lambda _: None, key=None, models=("mock",)):
    mock = Mock(fault, key, models)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, request=None):
            given = self.headers.get("Authorization", "").removeprefix("Bearer ")
            status, body = mock.respond(self.path, given, request)
            self.send_response(status)
            headers = {"Content-Type": "application/json", "Retry-After-Ms": "1", "Location": "/elsewhere"}
            for name, value in headers.items():
                self.send_header(name, value)
            with suppress(OSError):  # The client may have been killed.
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        def do_POST(self):
            with suppress(ValueError):
                self.do_GET(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        mock.url = f"http://127.0.0.1:{server.server_port}/v1"
        try:
            yield mock
        finally:
            server.shutdown()


def labeling(folder, url, texts=TEXTS, examples=(), **job):
    paths = {}
    if texts:
        paths["unlabeled"] = str(jobs.write(folder / "inputs.jsonl", [{"text": text} for text in texts]))
    if examples:
        paths["path"] = str(jobs.write(folder / "examples.jsonl", examples))
    teaching = Teaching(teacher=url, **{"labels": LABELS} | job)
    material = read_material(teaching, paths, ReadOptions(layout="classes"))
    return Labeling(folder / "teacher", material, teacher_of(teaching, "cpu"), 0)


def label(*arguments, **options):
    labeling(*arguments, **options).run()
