"""A microVM's boot, start, hibernation, wake and mount throughput, beside bare QEMU's. Both are emulated."""

import importlib.util
import time
from collections.abc import Callable

from harness.bench import REPOSITORY, Bench
from harness.processes import Failed
from harness.sandboxes import Sandboxes, median

MEMORY_MIB = 1024
# The limit that gives a sandbox a machine of that size.
LIMIT = ("--memory", "800M")
FILE_MIB = 256
WORK = {
    f"write {FILE_MIB} MiB": f"dd if=/dev/zero of=big bs=1M count={FILE_MIB} status=none",
    f"read {FILE_MIB} MiB": "dd if=big of=/dev/null bs=1M status=none",
    "make 1,000 files": "mkdir many && cd many && seq 1000 | xargs touch",
}
TIDY = "rm -r big many"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def bare(bench: Bench) -> dict[str, list[float]]:
    spec = importlib.util.spec_from_file_location("guest", REPOSITORY / "scripts/guest.py")
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    guest = module.Guest(bench.folder(bench.scratch), MEMORY_MIB)
    bench.cleanup.callback(guest.stop)

    def run(script: str) -> float:
        start = time.perf_counter()
        if guest.run(f"cd /run/share && {script}"):
            raise Failed(f"bare QEMU could not run `{script}`")
        return time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in ["hibernate", "wake", *WORK]}
    times["boot"] = times["start"] = [seconds(guest.start)]
    for _ in range(bench.options.repeat):
        times["hibernate"].append(seconds(guest.save))
        times["wake"].append(seconds(lambda: guest.start(restore=True)))
    for _ in range(bench.options.repeat):
        for name, script in WORK.items():
            times[name].append(run(script))
        run(TIDY)
    guest.stop()
    return times


def ours(bench: Bench) -> dict[str, list[float]]:
    sandboxes, qemu = Sandboxes(bench), bench.tool("qemu-system-x86_64").resolve()
    sandboxes.env |= {
        "SANDMOUNT_ACCEL": "tcg",
        "SANDMOUNT_QEMU": str(qemu),
        "SANDMOUNT_VIRTIOFSD": str(qemu.with_name("virtiofsd")),
        "SANDMOUNT_KERNEL": str(bench.tool("vmlinuz")),
    }
    times: dict[str, list[float]] = {name: [] for name in ["start", "hibernate", "wake", *WORK]}
    times["boot"] = [sandboxes.seconds("microvm", "prepare", *LIMIT)]
    share = bench.folder(bench.scratch)
    name = sandboxes.call("create", "--provider", "microvm", *LIMIT, "-v", f"{share}:/workspace")
    for _ in range(bench.options.repeat):
        times["start"].append(sandboxes.seconds("run", "--provider", "microvm", *LIMIT, "--", "true"))
        times["hibernate"].append(sandboxes.seconds("hibernate", name))
        times["wake"].append(sandboxes.seconds("exec", name, "--", "true"))
    for _ in range(bench.options.repeat):
        for work, script in WORK.items():
            times[work].append(sandboxes.seconds("exec", name, "--", "sh", "-c", script))
        sandboxes.call("exec", name, "--", "sh", "-c", TIDY)
    sandboxes.remove_all()
    return times


def run(bench: Bench) -> None:
    own, peer = ours(bench), bare(bench)
    titles = {
        "boot": "Booting a guest, which sandmount does once and saves",
        "start": "From nothing to the end of `true`",
        "hibernate": "Saving the machine and ending QEMU",
        "wake": "Restoring it, to the end of `true`",
    }
    for name, title in (titles | {work: f"In a mounted folder: {work}" for work in WORK}).items():
        bench.report.section(title)
        top = bench.report.figure("sandmount", median(own[name]))
        bottom = bench.report.figure("bare QEMU", median(peer[name]))
        bench.report.ratio("sandmount / bare QEMU", top, bottom)
