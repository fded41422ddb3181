"""The `docker` provider against Docker's own commands, on one engine and one image."""

import shutil
import tarfile

from harness.bench import Bench
from harness.processes import Command, Failed
from harness.report import Figure
from harness.sandboxes import Engine, Sandboxes, call, median, seconds

IMAGE = "localhost/busybox:1"
STARTS = 30
COMMANDS = 100


def run(bench: Bench) -> None:
    bench.report.section(f"Running `true` in a new container, median of {STARTS}")
    try:
        engine = bench.shared(Engine)
    except Failed as failure:
        bench.report.figure("docker", Figure.failed(str(failure)))
        return
    add_image(bench, engine)
    sandboxes = Sandboxes(bench)
    sandboxes.env["DOCKER_HOST"] = engine.host
    ours = ["--provider", "docker", "--image", IMAGE]
    theirs = ["--pull=never", "--network=none", IMAGE]

    # The first start also copies the image, so it is measured alone.
    bench.report.figure("sandmount, first use", Figure(sandboxes.seconds("run", *ours, "--", "true")))
    starts: list[Command] = [[*bench.sandmount, "run", *ours, "--"], [*engine.docker, "run", "--rm", *theirs]]
    sandmount, docker = race(bench, sandboxes, starts, STARTS)
    bench.report.ratio("sandmount / docker run", sandmount, docker, at_most=1.3)

    bench.report.section(f"Running `true` in a container that is up, median of {COMMANDS}")
    sandbox = sandboxes.call("create", *ours)
    container = call([*engine.docker, "run", "--detach", *theirs, "sleep", "infinity"])
    commands: list[Command] = [[*bench.sandmount, "exec", sandbox, "--"], [*engine.docker, "exec", container]]
    sandmount, docker = race(bench, sandboxes, commands, COMMANDS)
    bench.report.ratio("docker exec / sandmount", docker, sandmount, at_least=5)


def add_image(bench: Bench, engine: Engine) -> None:
    folder = bench.folder(bench.scratch)
    programs = folder / "bin"
    programs.mkdir()
    shutil.copy(bench.tool("busybox"), programs)
    for name in ["sleep", "true"]:
        (programs / name).symlink_to("busybox")
    with tarfile.open(folder / "root.tar", "w") as archive:
        archive.add(programs, "bin")
    call([*engine.docker, "import", folder / "root.tar", IMAGE])


def race(bench: Bench, sandboxes: Sandboxes, commands: list[Command], rounds: int) -> list[Figure]:
    """Ours and Docker's take turns, so that each meets the same noise."""
    times = [[seconds([*command, "true"], sandboxes.env) for command in commands] for _ in range(rounds)]
    names = ["sandmount", "docker"]
    return [bench.report.figure(name, median([row[i] for row in times])) for i, name in enumerate(names)]
