"""The program that the `e2b` benchmark measures: one job through an SDK. It prints its times as JSON."""

import importlib
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

ROUNDS = 30
SMALL = b"x" * 1024
LARGE = os.urandom(32 << 20)
TIMES: dict[str, list[float]] = defaultdict(list)


@contextmanager
def step(name: str) -> Iterator[None]:
    began = time.perf_counter()
    yield
    TIMES[name].append(time.perf_counter() - began)


def job(sdk: str, is_large: bool) -> None:
    is_e2b = sdk == "e2b"
    create = importlib.import_module(sdk).Sandbox.create
    with step("create"):
        # E2B's default is an open network.
        sandbox = create() if is_e2b else create(network="open")
    run = sandbox.commands.run if is_e2b else sandbox.exec.run
    with step("run `true`"):
        run("true")
    with step("write 1 KiB"):
        sandbox.files.write("/tmp/small", SMALL)
    if is_large:
        with step("write 32 MiB"):
            sandbox.files.write("/tmp/large", LARGE)
    with step("pause and resume"):
        sandbox.pause()
        (sandbox.connect if is_e2b else sandbox.wake)()
    with step("remove"):
        (sandbox.kill if is_e2b else sandbox.remove)()


if __name__ == "__main__":
    for number in range(ROUNDS):
        job(sys.argv[1], is_large=number % 10 == 0)
    print(json.dumps({name: statistics.median(times) for name, times in TIMES.items()}))
