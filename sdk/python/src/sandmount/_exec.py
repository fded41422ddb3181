"""Commands: run to their end, in the background, or on a terminal."""

from __future__ import annotations

import builtins
from binascii import a2b_base64, b2a_base64
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import TYPE_CHECKING

from ._api import Api, Events
from ._contents import as_body, as_bytes, in_chunks
from ._encode import fields
from ._opening import Opening
from ._output import collect, text_decoder
from .errors import InvalidError, NotFoundError, NotReadyError, UnavailableError
from .options import Command, CommandOptions, Duration, LineOptions, RunOptions
from .results import CommandResult, Exit, Output, ProcessInfo

if TYPE_CHECKING:
    from typing_extensions import Unpack

SHELL = "command -v bash >/dev/null && exec bash || exec sh"
# Larger input goes in a request of its own.
MAX_INLINE_INPUT = 1 << 20
SIGNALS = {
    "HUP": 1,
    "INT": 2,
    "QUIT": 3,
    "KILL": 9,
    "USR1": 10,
    "USR2": 12,
    "TERM": 15,
    "CONT": 18,
    "STOP": 19,
}


def _signal_number(signal: int | str | None) -> int | None:
    """The number on Linux, which may not be this machine's."""
    name = str(getattr(signal, "name", signal)).removeprefix("SIG")
    if isinstance(signal, str) and name not in SIGNALS:
        raise InvalidError(f"unknown signal {signal}", f"give a number, or one of {', '.join(SIGNALS)}")
    return SIGNALS[name] if isinstance(signal, str) or name in SIGNALS else signal


class AsyncExec:
    """A sandbox's commands. Text is a script for `sh -c`, and a list is a program with its arguments."""

    def __init__(self, api: Api) -> None:
        self._api = api

    async def run(self, command: Command, **options: Unpack[RunOptions]) -> CommandResult:
        """Runs a command to its end. A non-zero exit is a result. Giving up on the call kills the command."""
        body = fields({**options, "on_line": None, "on_stderr_line": None, "stdin": None})
        body |= {"command": command, "stream": True}
        stdin = options.get("stdin")
        data = as_body(self._api.runtime, b"" if stdin is None else stdin)
        if not isinstance(data, bytes) or len(data) > MAX_INLINE_INPUT:
            return await self._run_fed(body, in_chunks(data) if isinstance(data, bytes) else data, options)
        if data:
            body["stdinBase64"] = b2a_base64(data, newline=False).decode()
        return CommandResult(await collect(await self._api.events("POST", "/exec", body), options))

    async def _run_fed(
        self, body: dict[str, object], data: AsyncIterator[bytes], options: LineOptions
    ) -> CommandResult:
        """Sends the input while the output is read, as a command may write before it reads."""
        route, events = await self._interact(body)
        failures: list[Exception] = []

        async def watched() -> AsyncIterator[bytes]:
            try:
                async for chunk in data:
                    yield chunk
            except Exception as error:
                failures.append(error)
                raise

        async def feed() -> None:
            try:
                # A command may end without reading it all.
                with suppress(NotFoundError, NotReadyError):
                    await self._api.upload("POST", f"{route}/input", watched(), close=True)
            except Exception as error:
                failures.append(error)
            if failures:
                # This kills the command, which must not take a part of its input for the whole.
                events.response.hang_up()

        cancel = self._api.runtime.begin(feed())
        try:
            return CommandResult(await collect(events, options))
        except UnavailableError:
            if failures:
                raise failures[0] from failures[0].__cause__
            raise
        finally:
            cancel()

    async def start(
        self, command: Command, *, service: bool = False, **options: Unpack[CommandOptions]
    ) -> AsyncProcess:
        """Starts a command that goes on without this program. A service starts again at each wake."""
        if options.keys() & LineOptions.__optional_keys__:
            raise InvalidError("`start` takes no `on_line`", "give it to `output(follow=True)` of the result")
        body = fields({"command": command, "service": service, **options})
        return self.get((await self._api.call("POST", "/processes", body))["id"])

    async def list(self) -> builtins.list[ProcessInfo]:
        """The commands that were started in the background, running or not."""
        return [ProcessInfo(process) for process in await self._api.call("GET", "/processes")]

    def get(self, id: int) -> AsyncProcess:
        """A background command, by its id."""
        return AsyncProcess(self._api, int(id))

    def terminal(
        self,
        command: Command = SHELL,
        *,
        rows: int = 24,
        columns: int = 80,
        **options: Unpack[CommandOptions],
    ) -> Opening[AsyncTerminal]:
        """Runs a command, by default a shell, on a terminal."""
        size = {"rows": rows, "columns": columns}
        return Opening(self._terminal(fields({"command": command, "terminal": size, **options})))

    async def _terminal(self, body: dict[str, object]) -> AsyncTerminal:
        return AsyncTerminal(self._api, *await self._interact(body))

    async def _interact(self, body: dict[str, object]) -> tuple[str, Events]:
        """Starts a command whose input is open. Returns its route and its events."""
        events = await self._api.events("POST", "/exec", body | {"stream": True, "interactive": True})
        try:
            _, start = await events.next("start")
        except BaseException:
            events.response.close()
            raise
        return f"/exec/{start['id']}", events


class AsyncProcess:
    """A command in the background. Its output and exit code are kept after it ends."""

    def __init__(self, api: Api, id: int) -> None:
        self._api, self._route = api, f"/processes/{id}"
        self.id = id

    async def info(self) -> ProcessInfo:
        return ProcessInfo(await self._api.call("GET", self._route))

    async def wait(self, timeout: Duration | None = None) -> CommandResult:
        """Waits for its end. After `timeout` it raises `TimeoutError`, and the command goes on."""
        if timeout is not None:
            await self._api.call("POST", f"{self._route}/wait", {"timeout": timeout})
        result = (await self.output(follow=True)).to_dict()
        if result.get("exitCode") is None:
            raise UnavailableError(f"the sandbox stopped before command {self.id} ended")
        return CommandResult(result)

    async def output(self, *, follow: bool = False, **options: Unpack[LineOptions]) -> Output:
        """Its output from the start until now or, with `follow`, until it ends."""
        events = await self._api.events("GET", f"{self._route}/output", follow=follow)
        return Output(await collect(events, options))

    async def write(self, data: str | bytes = b"", *, close: bool = False) -> None:
        """Writes to its standard input, which is open until `close`."""
        await self._api.upload("POST", f"{self._route}/input", as_bytes(data), close=close)

    async def kill(self, signal: int | str | None = None) -> None:
        """Ends it and all that it started, or else only sends them `signal`."""
        await self._api.call("POST", f"{self._route}/kill", {"signal": _signal_number(signal)})

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"


class AsyncTerminal:
    """A command on a terminal. Iterating gives what it shows. It lasts until it ends or is closed."""

    def __init__(self, api: Api, route: str, events: Events) -> None:
        self._api, self._route, self._events = api, route, events
        self._decoder = text_decoder()
        self._exit: Exit | None = None
        self._is_closed = False

    async def read(self) -> str:
        """The next text that it shows, or "" once it has ended or been closed. One reads at a time."""
        text = ""
        while not text and not self._is_closed:
            try:
                kind, event = await self._events.next("stdout", "stderr", "exit")
            except UnavailableError:
                if not self._is_closed:
                    raise
                break
            if kind == "exit":
                self._exit = Exit(event)
                await self.close()
            text = self._decoder.decode(a2b_base64(event.get("data", "")), final=kind == "exit")
        return text

    async def write(self, data: str | bytes) -> None:
        """Types on it."""
        await self._api.upload("POST", f"{self._route}/input", as_bytes(data))

    async def resize(self, rows: int, columns: int) -> None:
        await self._api.call("POST", f"{self._route}/resize", {"rows": rows, "columns": columns})

    async def kill(self, signal: int | str = "SIGKILL") -> None:
        """Sends a signal, unless it has ended."""
        with suppress(NotFoundError):
            await self._api.call("POST", f"{self._route}/signal", {"signal": _signal_number(signal)})

    async def wait(self) -> Exit:
        """Waits for its end, and drops what has not been read."""
        while await self.read():
            pass
        if self._exit is None:
            raise UnavailableError("the terminal was closed before its command ended")
        return self._exit

    async def close(self) -> None:
        """Hangs up, which kills all that it started."""
        self._is_closed = True
        self._events.response.hang_up()

    def __aiter__(self) -> AsyncTerminal:
        return self

    async def __anext__(self) -> str:
        if text := await self.read():
            return text
        raise StopAsyncIteration

    async def __aenter__(self) -> AsyncTerminal:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
