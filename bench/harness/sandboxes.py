"""Sandboxes and containers that last, for the benchmarks that use one again and again."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import tarfile
import time
from collections.abc import Mapping
from pathlib import Path

from .bench import REPOSITORY, Bench
from .processes import CLEAN, Command, Failed
from .report import Figure

SYSTEM = ["usr", "bin", "lib", "lib64"]


def call(command: Command, env: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(
        command, env=CLEAN | dict(env or {}), stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode:
        raise Failed(f"exit code {done.returncode}: {' '.join(done.stderr[-300:].split())}")
    return done.stdout.strip()


def seconds(command: Command, env: Mapping[str, str] | None = None) -> float:
    start = time.perf_counter()
    subprocess.run(
        command, env=CLEAN | dict(env or {}), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True
    )
    return time.perf_counter() - start


def median(times: list[float]) -> Figure:
    return Figure(statistics.median(times))


class Sandboxes:
    """A state folder. Whatever is in it at the end is removed."""

    def __init__(self, bench: Bench) -> None:
        self.program = bench.sandmount
        self.env = {"SANDMOUNT_HOME": str(bench.folder(bench.scratch))}
        bench.cleanup.callback(self.remove_all)

    def call(self, *arguments: str) -> str:
        return call([*self.program, *arguments], self.env)

    def seconds(self, *arguments: str) -> float:
        return seconds([*self.program, *arguments], self.env)

    def remove_all(self) -> None:
        if names := self.call("ls", "--quiet").split():
            self.call("rm", "--force", *names)


def _root(folder: Path) -> tuple[Path, list[str]]:
    """An empty root, and the host's folders to bind in it, so that every contender runs the same `true`."""
    if os.geteuid():
        raise Failed("it needs root")
    root = folder / "root"
    root.mkdir()
    for link in (Path("/", name) for name in SYSTEM if Path("/", name).is_symlink()):
        (root / link.name).symlink_to(link.readlink())
    return root, [
        f"/{name}" for name in SYSTEM if Path("/", name).is_dir() and not Path("/", name).is_symlink()
    ]


def start_runc(bench: Bench) -> Command:
    """Starts a container, and returns the command that runs a program in it."""
    folder = bench.folder(bench.scratch)
    root, binds = _root(folder)
    runc: Command = [bench.tool("runc"), "--root", folder / "state"]
    call([*runc, "spec", "--bundle", folder])
    config = json.loads((folder / "config.json").read_text())
    config["root"]["path"] = str(root)
    config["process"] |= {"terminal": False, "args": ["sleep", "infinity"]}
    config["mounts"] += [{"source": path, "destination": path, "options": ["rbind", "ro"]} for path in binds]
    (folder / "config.json").write_text(json.dumps(config))
    name = folder.name
    quiet = subprocess.DEVNULL
    if subprocess.call(
        [*runc, "run", "--detach", "--bundle", folder, name], stdin=quiet, stdout=quiet, stderr=quiet
    ):
        raise Failed("runc cannot start a container here")
    bench.cleanup.callback(call, [*runc, "delete", "--force", name])
    return [*runc, "exec", name]


class Engine:
    """A Docker engine of our own, which takes its containers with it at the end."""

    def __init__(self, bench: Bench) -> None:
        report = 'echo "$DOCKER_HOST"; command -v docker; exec cat'
        command: Command = [REPOSITORY / "scripts/providers/docker", "sh", "-c", report]
        # It ends when its input is closed.
        script = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        output = bench.cleanup.enter_context(script).stdout
        self.host, client = (output.readline().strip() if output else "" for _ in range(2))
        if not client:
            raise Failed("the engine did not start")
        self.docker: Command = [client, "--config", bench.folder(bench.scratch), "--host", self.host]


def start_docker(bench: Bench) -> Command:
    """Starts a container, and returns the command that runs a program in it."""
    folder = bench.folder(bench.scratch)
    root, binds = _root(folder)
    docker = bench.shared(Engine).docker
    with tarfile.open(folder / "root.tar", "w") as archive:
        archive.add(root, ".")
    call([*docker, "import", folder / "root.tar", "empty"])
    volumes = [f"--volume={path}:{path}:ro" for path in binds]
    name = call(
        [*docker, "run", "--detach", "--pull=never", "--network=none", *volumes, "empty", "sleep", "infinity"]
    )
    bench.cleanup.callback(call, [*docker, "rm", "--force", name])
    return [*docker, "exec", name]
