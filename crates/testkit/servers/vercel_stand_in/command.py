"""A command in a machine. Its output is kept as text, so bytes that are not UTF-8 do not survive."""

import codecs
import json
import os
import secrets
import select
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .image import CWD
from .machine import Machine
from .schema import Json, Refusal

STDIN_PATIENCE = 30


def now() -> int:
    return time.time_ns() // 1_000_000


def line(record: Json) -> bytes:
    return json.dumps(record, ensure_ascii=False).encode() + b"\n"


class Command:
    def __init__(self, machine: Machine, session: str, request: Json, scratch: Path) -> None:
        self.id = f"cmd_{secrets.token_hex(12)}"
        name, args, cwd = request["command"], request.get("args", []), str(Path(CWD, request.get("cwd", "")))
        env, root = request["env"], request.get("sudo", False)
        probe = ["/bin/sh", "-c", 'cd -- "$0" && command -v -- "$1"', cwd, name]
        with machine.spawn(probe, cwd="/", env=env, root=root) as finder:
            if not finder.communicate()[0]:
                raise Refusal(400, "executable_not_found", f"Cannot run `{name}` in `{cwd}`.")
        stdin = subprocess.PIPE if request.get("attachStdin") else subprocess.DEVNULL
        self._process = machine.spawn([name, *args], cwd=cwd, env=env, root=root, stdin=stdin)
        self._facts = {"name": name, "args": args, "cwd": cwd, "sessionId": session, "startedAt": now()}
        self.exit_code: int | None = None
        self._log = tempfile.TemporaryFile(dir=scratch, buffering=0)  # noqa: SIM115
        self._length = 0
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        self._written = 0
        threading.Thread(target=self._follow, args=[request.get("timeout")], daemon=True).start()

    def json(self) -> Json:
        return {"id": self.id, **self._facts, "exitCode": self.exit_code}

    def _follow(self, timeout: int | None) -> None:
        streams = {"stdout": self._process.stdout, "stderr": self._process.stderr}
        readers = [threading.Thread(target=self._record, args=it, daemon=True) for it in streams.items()]
        for reader in readers:
            reader.start()
        try:
            self._process.wait(timeout and timeout / 1000)
        except subprocess.TimeoutExpired:
            self._process.kill()
        status = self._process.wait()
        for reader in readers:
            reader.join()
        with self._changed:
            self.exit_code = status if status >= 0 else 128 - status
            self._changed.notify_all()
        with self._writing:
            if self._process.stdin:
                self._process.stdin.close()

    def _record(self, stream: str, pipe: IO[bytes]) -> None:
        with pipe:
            for data in codecs.iterdecode(iter(lambda: pipe.read(1 << 16), b""), "utf-8", "replace"):
                record = line({"stream": stream, "data": data})
                with self._changed:
                    self._length += self._log.write(record)
                    self._changed.notify_all()

    def logs(self) -> Iterator[bytes]:
        """Whole records, from the start until the command ends."""
        at = 0
        while True:
            with self._changed:
                while at == self._length and self.exit_code is None:
                    self._changed.wait()
                length = self._length
            if at == length:
                return
            records = os.pread(self._log.fileno(), min(length - at, 1 << 20), at)
            records = records[: records.rindex(b"\n") + 1]
            at += len(records)
            yield records

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.exit_code is not None)

    def kill(self, signal: int) -> None:
        self._process.send_signal(signal)

    def write(self, data: bytes, offset: int | None, close: bool) -> int:
        """Skips what an earlier request with this offset delivered. Returns the total delivered."""
        unavailable = Refusal(400, "command_stdin_unavailable", "The command does not accept input.")
        deadline = time.monotonic() + STDIN_PATIENCE
        with self._writing:
            pipe = self._process.stdin
            if self.exit_code is not None:
                raise Refusal(404, "not_found", "The command has exited.")
            if offset is not None and offset > self._written:
                raise Refusal(400, "bad_request", "The offset is past the bytes written.")
            rest = memoryview(data)[0 if offset is None else self._written - offset :]
            if pipe is None or (pipe.closed and rest):
                raise unavailable
            while rest:
                os.set_blocking(pipe.fileno(), False)
                room = select.poll()
                room.register(pipe, select.POLLOUT)
                if not room.poll(max(0, deadline - time.monotonic()) * 1000):
                    raise Refusal(504, "timeout", "The command is not reading.", bytesWritten=self._written)
                try:
                    count = os.write(pipe.fileno(), rest)
                except BrokenPipeError:
                    raise unavailable from None
                self._written += count
                rest = rest[count:]
            if close:
                pipe.close()
            return self._written
