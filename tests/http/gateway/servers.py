"""A gateway's neighbours in the tests: real API servers, and a small server of another make."""

import json
import queue
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from tests.support.scripted_server import Server
from tests.support.waiting import PATIENCE_S, wait_until

USAGE = {"prompt_tokens": 11, "completion_tokens": 5, "total_tokens": 16}
WORDS = ["One", " two", " three"]


class Node(Server):
    """An API server that may write to its log."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.log = []
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def _read_log(self):
        for line in self.process.stdout:
            self.log.append(line.decode())

    def ready(self):
        """For one with no local model."""
        wait_until(lambda: self.http.get("/health").status_code == 200)
        return self

    def await_log(self, text):
        wait_until(lambda: any(text in line for line in self.log))

    def stop(self):
        self.close_pipe()
        self.http.close()
        try:
            self.process.wait(PATIENCE_S)
        finally:
            self.process.kill()
        self._reader.join()
        self.process.stdout.close()
        assert "Traceback" not in "".join(self.log), "".join(self.log)


class Foreign(ThreadingHTTPServer):
    """Speaks OpenAI's API and has no /health. A test may replace `answer` and `probe`."""

    def __init__(self, certificate=None, handler=None):
        super().__init__(("127.0.0.1", 0), handler or Call)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if certificate else ''}://127.0.0.1:{self.server_port}"
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def reset(self):
        self.answer, self.probe = Call.as_openai, Call.list_models
        self.calls, self.hang_ups = [], queue.Queue()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """The gateway hangs up when it likes."""


class Plain(BaseHTTPRequestHandler):
    """The least that passes for OpenAI's API: HTTP/1.0, with no GET, Content-Type or usage."""

    def log_message(self, *_):
        pass

    def do_POST(self):
        is_stream = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["stream"]
        reply = json.dumps({"choices": [{"delta" if is_stream else "message": {"content": "One"}}]})
        self.send_response(200)
        self.end_headers()
        self.wfile.write((f"data: {reply}\n\ndata: [DONE]\n\n" if is_stream else reply).encode())


class Call(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.probe(self)

    def list_models(self):
        self.reply({}, 200 if self.path.endswith("/v1/models") else 404)

    def do_POST(self):
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = SimpleNamespace(
            path=self.path, headers=self.headers, body=self.body, port=self.client_address[1]
        )
        self.server.calls.append(call)
        self.server.answer(self)

    def reply(self, value, status=200, **headers):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content-Length": len(data), **headers}.items():
            self.send_header(name, text)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(data)

    def open_stream(self, content_type="text/event-stream"):
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()

    def send(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def event(self, value):
        self.send(b"data: %b\n\n" % json.dumps(value).encode())

    def chunk(self, text, finish=None):
        content = {"delta": {"content": text}} if "chat" in self.path else {"text": text}
        choice = {"index": 0, "finish_reason": finish, **content}
        self.event({"model": self.body["model"], "choices": [choice]})

    def die(self):
        self.close_connection = True

    def fall_silent(self):
        self.rfile.read(1)
        self.server.hang_ups.put(self.path)
        self.die()

    def as_openai(self):
        if not self.path.endswith(("/v1/chat/completions", "/v1/completions")):
            self.reply({"detail": "Not Found"}, 404)
        elif self.body.get("stream"):
            self.open_stream()
            for word in WORDS:
                self.chunk(word)
            self.chunk("", "length")
            if self.body.get("stream_options", {}).get("include_usage"):
                self.event({"choices": [], "usage": USAGE})
            self.send(b"data: [DONE]\n\n")
            self.send(b"")
        else:
            text = "".join(WORDS)
            content = {"message": {"content": text}} if "chat" in self.path else {"text": text}
            choice = {"index": 0, "finish_reason": "length", **content}
            self.reply({"model": self.body["model"], "choices": [choice], "usage": USAGE})
