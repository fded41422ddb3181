"""Drives a server with microsandbox's own client."""

import asyncio
import os
import uuid

from microsandbox import NodeSandbox, PythonSandbox  # type: ignore[import-not-found]

URL = os.environ["MSB_SERVER_URL"]
# The client names a sandbox after this. One name in 43 is all digits, which the server takes for a date.
uuid.uuid4 = lambda: uuid.UUID("1f3a9c0e-0000-4000-8000-000000000000")


async def main() -> None:
    async with PythonSandbox.create(server_url=URL, namespace="team", name="calc") as sandbox:
        await sandbox.run("x = 6 * 7")
        printed = await sandbox.run("print(x); print('again')")
        assert (await printed.output(), printed.status, printed.has_error()) == (
            "42\nagain",
            "success",
            False,
        )
        failed = await sandbox.run("1 / 0")
        assert failed.has_error() and "ZeroDivisionError" in await failed.error()

        script = "head -c 100000 /dev/zero > kept; echo out; echo err >&2; exit 2"
        ran = await sandbox.command.run("sh", ["-c", script])
        assert (await ran.output(), await ran.error(), ran.exit_code, ran.success) == ("out", "err", 2, False)

        metrics = await sandbox.metrics.all()
        assert (metrics["namespace"], metrics["name"], metrics["running"]) == ("team", "calc", True)
        assert metrics["cpu_usage"] >= 0 and 0 < metrics["memory_usage"] < 512, metrics
        assert metrics["disk_usage"] >= 100000, metrics

    async with PythonSandbox.create(server_url=URL, namespace="team", name="calc") as sandbox:
        assert await (await sandbox.command.run("ls")).output() == "kept"

    async with NodeSandbox.create(server_url=URL) as sandbox:
        await sandbox.run("const x = 6 * 7")
        assert await (await sandbox.run("console.log(x)")).output() == "42"


asyncio.run(main())
