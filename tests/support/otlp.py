"""An OTLP receiver on loopback, and the traces that requests are sent in."""

import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from secrets import token_hex

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.apis import post
from tests.support.processes import eventually
from tests.support.script import say

LATENCY = "gen_ai.latency."


@dataclass
class Span:
    name: str
    trace: str
    parent: str
    seconds: float
    attributes: dict

    def __getitem__(self, name):
        return self.attributes[name]

    def below(self, prefix):
        found = self.attributes.items()
        return {name.removeprefix(prefix): value for name, value in found if name.startswith(prefix)}


class Receiver(ThreadingHTTPServer):
    """A server that is started with its `flags` and `variables` sends its spans here."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Export)
        self.spans = []
        self.flags = ["--otlp-traces-endpoint", f"http://127.0.0.1:{self.server_port}/v1/traces"]
        self.variables = {
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "http/protobuf",
            "OTEL_BSP_SCHEDULE_DELAY": 50,
        }


class Export(BaseHTTPRequestHandler):
    def do_POST(self):
        request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.spans += [
            Span(
                span.name,
                span.trace_id.hex(),
                span.parent_span_id.hex(),
                (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
                {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes},
            )
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *words):
        pass


@contextmanager
def receiving():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.shutdown()


class Trace:
    """A caller's. Requests join it by sending its `headers`."""

    def __init__(self, receiver):
        self._receiver = receiver
        self._id, self._parent = token_hex(16), token_hex(8)
        self.headers = {"traceparent": f"00-{self._id}-{self._parent}-01"}

    def _arrived(self):
        return [span for span in self._receiver.spans if span.trace == self._id]

    def spans(self, server):
        """Waits for them all, and checks that each is the caller's child, with latencies that can be true."""
        eventually(self._arrived)
        if server.process.poll() is None:  # Spans are sent in order, so a stray one would come before this.
            later = Trace(self._receiver)
            post(server, "completions", say(), max_tokens=1, headers=later.headers)
            eventually(later._arrived)
        for span in (spans := self._arrived()):
            assert (span.name, span.parent) == ("llm_request", self._parent)
            assert all(0 <= seconds <= span.seconds + 0.001 for seconds in span.below(LATENCY).values()), span
        return spans
