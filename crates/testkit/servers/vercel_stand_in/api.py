"""The routes. A method's name is the one that faults and counts use for its route."""

import base64
import posixpath
import re
import secrets
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from . import schema
from .command import Command, line, now
from .image import CWD, Image
from .sandbox import Sandbox, Session
from .schema import BOOLEAN, PROJECT, Check, Json, Refusal, bad, check

SESSION = "/v2/sandboxes/sessions/(?P<session>[^/]+)"
COMMAND = SESSION + "/cmd/(?P<command>[^/]+)"
NAMED = "/v2/sandboxes/(?P<name>[^/]+)"
SYSTEM_ROUTES = {"__includeSystemRoutes": BOOLEAN}
# The method, the path and what the query may hold.
ROUTES: dict[str, tuple[str, str, dict[str, Check]]] = {
    "create": ("POST", "/v3/sandboxes", {}),
    "search": ("GET", "/v2/sandboxes", schema.LIST),
    "get": ("GET", NAMED, {"projectId": PROJECT, "resume": BOOLEAN, **SYSTEM_ROUTES}),
    "delete": ("DELETE", NAMED, {"projectId": PROJECT, "deleteOrphanSnapshots": BOOLEAN}),
    "session": ("GET", SESSION, SYSTEM_ROUTES),
    "stop": ("POST", SESSION + "/stop", {}),
    "snapshot": ("POST", SESSION + "/snapshot", {}),
    "extend": ("POST", SESSION + "/extend-timeout", {}),
    "policy": ("POST", SESSION + "/network-policy", {}),
    "run": ("POST", SESSION + "/cmd", {"wait": BOOLEAN, "logs": BOOLEAN}),
    "commands": ("GET", SESSION + "/cmd", {}),
    "wait": ("GET", COMMAND, {"wait": BOOLEAN}),
    "logs": ("GET", COMMAND + "/logs", {}),
    "kill": ("POST", COMMAND + "/kill", {}),
    "stdin": ("POST", COMMAND + "/stdin", {}),
    "mkdir": ("POST", SESSION + "/fs/mkdir", {}),
    "read": ("POST", SESSION + "/fs/read", {}),
    "write": ("POST", SESSION + "/fs/write", {}),
}


@dataclass
class Call:
    route: str
    ids: dict[str, str]
    query: dict[str, str]
    # JSON, or for `write` a file.
    body: Any
    cwd: str | None


@dataclass
class Stream:
    kind: str
    chunks: Iterator[bytes]


def find_route(method: str, path: str) -> tuple[str, dict[str, str]]:
    for name, (verb, pattern, _) in ROUTES.items():
        if verb == method and (match := re.fullmatch(pattern, path)):
            return name, match.groupdict()
    raise Refusal(404, "not_found", "The requested API endpoint was not found.")


class Api:
    def __init__(self, image: Image, folder: Path) -> None:
        self._image, self._folder = image, folder
        self._lock = threading.Lock()
        self._claimed: set[tuple[str, str]] = set()
        self.sandboxes: dict[tuple[str, str], Sandbox] = {}
        self.sessions: dict[str, Session] = {}

    def project_of(self, call: Call) -> str | None:
        if session := self.sessions.get(call.ids.get("session", "")):
            return session.sandbox.project
        body = call.body if isinstance(call.body, dict) else {}
        return call.query.get("projectId") or call.query.get("project") or str(body.get("projectId"))

    def of_project(self, project: str) -> list[Sandbox]:
        return [sandbox for sandbox in list(self.sandboxes.values()) if sandbox.project == project]

    def enforce_deadlines(self) -> None:
        for sandbox in list(self.sandboxes.values()):
            if now() >= sandbox.session.started + sandbox.session.timeout:
                sandbox.session.stop()

    def _named(self, call: Call) -> Sandbox:
        if "projectId" not in call.query:
            raise bad("Invalid request: missing required property `projectId`.")
        if sandbox := self.sandboxes.get((call.query["projectId"], call.ids["name"])):
            return sandbox
        raise Refusal(404, "not_found", "Sandbox not found.")

    def _session(self, call: Call) -> Session:
        if session := self.sessions.get(call.ids["session"]):
            return session
        raise Refusal(404, "not_found", "Session not found.")

    def _running(self, call: Call) -> Session:
        session = self._session(call)
        session.require_running()
        session.machine.network.refresh()
        return session

    def _command(self, call: Call) -> Command:
        if command := self._running(call).commands.get(call.ids["command"]):
            return command
        raise Refusal(404, "not_found", "Command not found.")

    def _whole(self, sandbox: Sandbox) -> Json:
        session = self.sessions[sandbox.session.id] = sandbox.session
        return {"sandbox": sandbox.json(), "session": session.json(), "routes": sandbox.routes()}

    def create(self, call: Call) -> Json:
        request = {"name": f"sandbox-{secrets.token_hex(6)}", **check(call.body, schema.CREATE, "projectId")}
        if not re.fullmatch(r"(vercel/sandbox/(universal|ubuntu)(:latest)?)?", request.get("image", "")):
            raise Refusal(404, "not_found", "Image not found.")
        key = (request["projectId"], request["name"])
        with self._lock:
            if key in self._claimed:
                raise bad(
                    f"A sandbox named '{key[1]}' already exists. Use GET /sandboxes/:name to resume it."
                )
            self._claimed.add(key)
        self.sandboxes[key] = Sandbox(self._image, self._folder, request)
        return self._whole(self.sandboxes[key])

    def search(self, call: Call) -> Json:
        query = call.query
        if "project" not in query or ("namePrefix" in query and query.get("sortBy") != "name"):
            raise bad("Invalid request: `project` is required, and `namePrefix` requires sortBy=name.")
        key, _, value = query.get("tags", "").partition(":")
        found = [
            sandbox.json()
            for sandbox in self.of_project(query["project"])
            if sandbox.name.startswith(query.get("namePrefix", ""))
            and (not key or sandbox.settings["tags"].get(key) == value)
        ]
        found.sort(
            key=lambda it: it[query.get("sortBy", "createdAt")], reverse=query.get("sortOrder") != "asc"
        )
        start = int(query.get("cursor", 0))
        end = start + int(query.get("limit", 20))
        page = found[start:end]
        return {
            "sandboxes": page,
            "pagination": {"count": len(page), "next": str(end) if found[end:] else None},
        }

    def get(self, call: Call) -> Json:
        sandbox = self._named(call)
        resumed = call.query.get("resume") == "true" and sandbox.resume()
        return {**self._whole(sandbox), "resumed": resumed}

    def delete(self, call: Call) -> Json:
        with self._lock:
            sandbox = self._named(call)
            del self.sandboxes[sandbox.project, sandbox.name]
            self._claimed.remove((sandbox.project, sandbox.name))
        sandbox.delete()
        return {"sandbox": sandbox.json()}

    def session(self, call: Call) -> Json:
        session = self._session(call)
        return {"session": session.json(), "routes": session.sandbox.routes()}

    def stop(self, call: Call) -> Json:
        check(call.body, {})
        session = self._session(call)
        session.stop()
        return {"session": session.json(), "sandbox": session.sandbox.json()}

    def snapshot(self, call: Call) -> Json:
        check(call.body, {"expiration": schema.number(0)})
        session = self._running(call)
        session.stop()
        session.sandbox.has_snapshot = True
        facts = {"sourceSessionId": session.id, "region": session.json()["region"], "status": "created"}
        rest = {"id": f"snap_{secrets.token_hex(12)}", "sizeBytes": 0, "createdAt": now(), "updatedAt": now()}
        return {"session": session.json(), "snapshot": facts | rest}

    def extend(self, call: Call) -> Json:
        session = self._running(call)
        session.extend(check(call.body, {"duration": schema.number(1000)}, "duration")["duration"])
        return {"session": session.json()}

    def policy(self, call: Call) -> Json:
        session = self._running(call)
        session.policy = schema.policy(call.body)
        session.machine.network.enforce(session.policy)
        return {"session": session.json()}

    def run(self, call: Call) -> Json | Stream:
        request, session = check(call.body, schema.RUN, "command"), self._running(call)
        env = {**session.sandbox.settings.get("env", {}), **request.get("env", {})}
        command = Command(session.machine, session.id, {**request, "env": env}, self._folder)
        session.commands[command.id] = command
        started = {"command": {**command.json(), "exitCode": None}}

        def records() -> Iterator[bytes]:
            yield line(started)
            if request.get("logs"):
                yield from command.logs()
            command.wait()
            session.require_running()
            yield line({"command": command.json()})

        return Stream("application/x-ndjson", records()) if request.get("wait") else started

    def commands(self, call: Call) -> Json:
        return {"commands": [command.json() for command in list(self._running(call).commands.values())]}

    def wait(self, call: Call) -> Json:
        command = self._command(call)
        if call.query.get("wait") == "true":
            command.wait()
            self._session(call).require_running()
        return {"command": command.json()}

    def logs(self, call: Call) -> Stream:
        command = self._command(call)

        def records() -> Iterator[bytes]:
            yield from command.logs()
            self._session(call).require_running()

        return Stream("application/x-ndjson", records())

    def kill(self, call: Call) -> Json:
        command = self._command(call)
        command.kill(check(call.body, {"signal": schema.number(1, 64)}, "signal")["signal"])
        return {"command": command.json()}

    def stdin(self, call: Call) -> Json:
        request, command = check(call.body, schema.STDIN), self._command(call)
        data = base64.b64decode(request.get("data", ""))
        written = command.write(data, request.get("offset"), request.get("close", False))
        return {"command": command.json(), "bytesWritten": written}

    def _as_user(self, call: Call, *argv: str, stdin: int = subprocess.DEVNULL) -> IO[bytes]:
        """The file routes have the default user's rights."""
        output = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        with self._running(call).machine.spawn(argv, cwd="/", stdin=stdin) as process:
            assert process.stdout and process.stderr
            while data := process.stdout.read(1 << 20):
                output.write(data)
            complaint = process.stderr.read().decode(errors="replace").strip()
        self._session(call).require_running()
        if process.returncode:
            missing = call.route == "read" and "No such file" in complaint
            raise Refusal(404, "not_found", complaint) if missing else Refusal(400, "file_error", complaint)
        output.seek(0)
        return output

    def _path(self, call: Call, **more: Check) -> str:
        request = check(call.body, {**schema.FILE, **more}, "path")
        return str(posixpath.join(CWD, request.get("cwd", ""), request["path"]))

    def mkdir(self, call: Call) -> Json:
        path = self._path(call, recursive=schema.flag)
        self._as_user(call, "mkdir", "-p" if call.body.get("recursive") else "--", path).close()
        return {}

    def read(self, call: Call) -> Stream:
        file = self._as_user(call, "cat", self._path(call))
        return Stream("application/octet-stream", iter(lambda: file.read(1 << 20), b""))

    def write(self, call: Call) -> Json:
        folder = f"--directory={call.cwd or CWD}"
        self._as_user(call, "tar", "-xzp", "--warning=none", folder, stdin=call.body.fileno()).close()
        return {}
