"""The test cluster's API server, as its administrator."""

from __future__ import annotations

import json
import ssl
from collections.abc import Iterator
from http.client import HTTPResponse, HTTPSConnection
from pathlib import Path
from typing import Any


class Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"{status}: {reason}")
        self.status = status


class Api:
    def __init__(self, cluster: Path) -> None:
        self.tls = ssl.create_default_context(cafile=cluster / "ca.crt")
        token = (cluster / "tokens.csv").read_text().split(",")[0]
        self.headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def open(self, method: str, path: str, body: object = None) -> HTTPResponse:
        connection = HTTPSConnection("127.0.0.1", 6443, context=self.tls)
        connection.request(method, path, None if body is None else json.dumps(body), self.headers)
        reply = connection.getresponse()
        if reply.status >= 400:
            raise Refused(reply.status, reply.read().decode())
        return reply

    def call(self, method: str, path: str, body: object = None) -> Any:
        with self.open(method, path, body) as reply:
            return json.load(reply)

    def watch(self, path: str, query: str = "") -> Iterator[Any]:
        """Each object that exists, and again whenever it changes."""
        while True:
            with self.open("GET", f"{path}?watch=true&{query}") as reply:
                for event in map(json.loads, reply):
                    if event["type"] in ("ADDED", "MODIFIED"):
                        yield event["object"]
