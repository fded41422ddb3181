"""HTTP: who may call, what a body may be, and how a fault looks on the wire.

For tests, under `/_stand-in/PROJECT`:

| `GET` | Counts of the project's requests by route, and its sandboxes |
| `POST /faults` | See `Faults.plan` |
| `POST /deadline` | Its sessions reach their deadlines now |
| `POST /expire` | They do, and their snapshots are gone |
"""

import io
import json
import re
import tempfile
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import IO, Any
from urllib.parse import parse_qsl, urlsplit

from .api import ROUTES, Api, Call, Stream, find_route
from .command import line
from .faults import Faults
from .schema import Json, Refusal, bad, check

MAX_JSON = 1_000_000
STREAM_CLOSED = ("sandbox_stream_closed", "The stream to the sandbox was closed.")


@dataclass(frozen=True)
class Account:
    token: str
    team: str
    project: str

    def accepts(self, authorization: str) -> bool:
        """It takes the token itself, or a JWT that has the token as its signature."""
        return bool(re.fullmatch(rf"Bearer ([\w-]+\.[\w-]+\.)?{self.token}", authorization))


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, api: Api, faults: Faults, account: Account) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.api, self.faults, self.account = api, faults, account


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Server

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def answer(self) -> None:
        is_archive = self.headers.get("content-type") == "application/gzip"
        body: IO[bytes] = tempfile.TemporaryFile() if is_archive else io.BytesIO()  # noqa: SIM115
        with body:
            self._checksum = 0
            for data in self._body():
                self._checksum = zlib.crc32(data, self._checksum)
                body.write(data)
            body.seek(0)
            try:
                self._authenticate()
                if control := re.fullmatch(r"/_stand-in/(\w+)(?:/(faults|deadline|expire))?", self.path):
                    self._send(200, self._control(control[1], control[2], body))
                else:
                    self._serve(self._parse(body, is_archive))
            except ProcessLookupError:
                self._send(410, Refusal(410, "sandbox_stopped", "The sandbox has stopped.").body)
            except Refusal as refusal:
                self._send(refusal.status, refusal.body)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = answer

    def _body(self) -> Iterator[bytes]:
        if self.headers.get("transfer-encoding") != "chunked":
            yield from self._exactly(int(self.headers.get("content-length", 0)))
            return
        while length := int(self.rfile.readline() or b"-1", 16):
            yield from self._exactly(length)
            self.rfile.readline()
        self.rfile.readline()

    def _exactly(self, length: int) -> Iterator[bytes]:
        while length:
            if length < 0 or not (data := self.rfile.read(min(length, 1 << 20))):
                raise ConnectionResetError
            length -= len(data)
            yield data

    def _authenticate(self) -> None:
        if not self.server.account.accepts(self.headers.get("authorization", "")):
            raise Refusal(403, "forbidden", "Not authorized", invalidToken=True)

    def _parse(self, body: IO[bytes], is_archive: bool) -> Call:
        url = urlsplit(self.path)
        route, ids = find_route(self.command, url.path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        if query.pop("teamId", None) != self.server.account.team:
            raise Refusal(403, "forbidden", "Not authorized to access this team.")
        if is_archive != (route == "write"):
            raise Refusal(415, "unsupported_media_type", "Invalid content type.")
        content = body if is_archive else self._json(body)
        return Call(route, ids, check(query, ROUTES[route][2]), content, self.headers.get("x-cwd"))

    def _json(self, body: IO[bytes]) -> object:
        data = body.read()
        if len(data) > MAX_JSON:
            raise Refusal(413, "payload_too_large", "The request is larger than 1 MB.")
        if data and self.headers.get_content_type() != "application/json":
            raise Refusal(415, "unsupported_media_type", "Invalid content type.")
        try:
            return json.loads(data or b"{}")
        except ValueError:
            raise bad("Invalid JSON.") from None

    def _control(self, project: str, action: str | None, body: IO[bytes]) -> Json:
        sandboxes = self.server.api.of_project(project)
        if action == "faults":
            self.server.faults.plan(project, json.load(body))
        elif action:
            for sandbox in sandboxes:
                sandbox.has_snapshot &= action != "expire"
                sandbox.session.stop()
        shown = [{**sandbox.json(), "session": sandbox.session.json()} for sandbox in sandboxes]
        return {**self.server.faults.report(project), "sandboxes": shown}

    def _serve(self, call: Call) -> None:
        api = self.server.api
        identity = hash((self.command, self.path, self._checksum))
        drawn = self.server.faults.draw(api.project_of(call) or "", call.route, identity)
        fault, breaks_at = (drawn.kind, drawn.breaks_at) if drawn else (None, None)
        if fault == "410":
            raise Refusal(410, *STREAM_CLOSED)
        if fault and fault.isdigit():
            raise Refusal(
                int(fault), "rate_limited" if fault == "429" else "internal_server_error", "Injected."
            )
        if fault == "stop":
            api.sessions[call.ids["session"]].stop()
        reply = getattr(api, call.route)(call)
        if fault == "late":
            raise Refusal(502, "bad_gateway", "Injected.")
        if fault == "lost":
            self.close_connection = True
        elif isinstance(reply, Stream):
            self._stream(reply, fault, breaks_at)
        else:
            self._send(200, reply)

    def _send(self, status: int, body: Json) -> None:
        data = json.dumps(body).encode()
        extra = "retry-after: 0\r\n" if status == 429 else ""
        self._head(status, f"content-type: application/json\r\ncontent-length: {len(data)}\r\n{extra}", data)

    def _head(self, status: int, headers: str, body: bytes = b"") -> None:
        start = f"HTTP/1.1 {status} {self.responses[status][0]}\r\ndate: {self.date_time_string()}"
        self.wfile.write(f"{start}\r\n{headers}\r\n".encode() + body)

    def _chunk(self, data: bytes) -> None:
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def _stream(self, stream: Stream, fault: str | None, breaks_at: int | None) -> None:
        self._head(200, f"content-type: {stream.kind}\r\ntransfer-encoding: chunked\r\n")
        try:
            for count, chunk in enumerate(stream.chunks):
                if fault == "slow":
                    time.sleep(1)
                if count == breaks_at:
                    self._chunk(chunk if fault == "closed" else chunk[: len(chunk) // 2 + 1])
                    break
                self._chunk(chunk)
            if fault in ("torn", "cut"):
                raise ConnectionResetError
            if fault == "closed":
                raise Refusal(410, *STREAM_CLOSED)
        except Refusal as refusal:
            self._chunk(line({"stream": "error", "data": refusal.body["error"]}))
        self._chunk(b"")
