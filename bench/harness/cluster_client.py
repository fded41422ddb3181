"""The program that the `kubernetes` benchmark runs beside the test cluster. It prints JSON."""

from __future__ import annotations

import base64
import json
import os
import re
import statistics
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from release import KINDS, Release, run, wait_for
from sandmount import Sandbox

STARTS = 15
COMMANDS = 30
COUNTS = (5, 50)
IDLE_SECONDS = 6
EXECUTABLE = os.environ["SANDMOUNT_BIN"]
PODS = f"/api/v1/namespaces/{os.environ['SANDMOUNT_KUBE_NAMESPACE']}/pods"


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def latencies(release: Release) -> dict[str, dict[str, float]]:
    server = release.service()

    def start_pod(name: str) -> None:
        """It has one container and no volume, and no program is started to make it or to wait for it."""
        container = {"name": "main", "image": os.environ["SANDMOUNT_KUBE_IMAGE"], "command": ["sleep", "600"]}
        spec = {"containers": [container], "automountServiceAccountToken": False}
        release.api.call("POST", PODS, {"metadata": {"name": name}, "spec": spec})
        changes = release.api.watch(PODS, f"fieldSelector=metadata.name={name}")
        next(pod for pod in changes if pod["status"]["phase"] == "Running")
        run("kubectl", "exec", name, "--", "true")

    def start_by_cli(name: str) -> None:
        run(EXECUTABLE, "create", "--provider=kubernetes", f"--name={name}")
        run(EXECUTABLE, "exec", name, "--", "true")

    def start_by_server(name: str) -> None:
        served.append(Sandbox.create(name=name, **server))
        served[-1].exec.run(["true"])

    served: list[Sandbox] = []
    starters = {"pod": start_pod, "cli": start_by_cli, "server": start_by_server}
    starts: dict[str, list[float]] = {name: [] for name in starters}
    for number in range(STARTS):
        for name, start in starters.items():
            # A start ends when the kubelet looks at its containers, which it does once a second. So each
            # contender begins at moments that are spread evenly over that second.
            time.sleep(number / STARTS)
            starts[name].append(seconds(start, f"{name}-{number}"))

    runners: dict[str, Callable[[], object]] = {
        "pod": lambda: run("kubectl", "exec", "pod-0", "--", "true"),
        "cli": lambda: run(EXECUTABLE, "exec", "cli-0", "--", "true"),
        "server": lambda: served[0].exec.run(["true"]),
    }
    commands: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(COMMANDS):
        for name, runner in runners.items():
            commands[name].append(seconds(runner))

    with ThreadPoolExecutor(STARTS) as threads:
        list(threads.map(lambda sandbox: sandbox.remove(), served))
        list(threads.map(lambda number: run(EXECUTABLE, "rm", f"cli-{number}"), range(STARTS)))
    release.api.call("DELETE", f"{PODS}?labelSelector=!app.kubernetes.io/name&gracePeriodSeconds=0")
    return {
        work: {name: statistics.median(times) for name, times in results.items()}
        for work, results in {"start": starts, "exec": commands}.items()
    }


def tally(release: Release) -> Counter[str]:
    """The requests so far: the replicas', and everybody's writes and events."""
    # Only the replicas' search for expired sandboxes selects by label, and it goes on whatever happens.
    counts = Counter(server=sum("labelSelector" not in entry["requestURI"] for entry in release.requests()))
    with release.api.open("GET", "/metrics") as reply:
        for labels, count in re.findall(
            r"^apiserver_request_total\{(.*)\} (\S+)", reply.read().decode(), re.M
        ):
            label = dict(re.findall(r'(\w+)="([^"]*)"', labels))
            if label["verb"] not in ("GET", "LIST", "WATCH", "CONNECT") and label["resource"] not in (
                "leases",
                "nodes",
            ):
                counts["events" if label["resource"] == "events" else "writes"] += int(float(count))
    return counts


def settled(release: Release) -> Counter[str]:
    """The tally once the controllers have finished."""
    last = tally(release)
    while True:
        time.sleep(2)
        counts = tally(release)
        if counts["writes"] == last["writes"]:
            return counts
        last = counts


def stored_bytes(prefix: str) -> int:
    """What etcd holds under a prefix."""
    ends = {"key": f"/registry/{prefix}/", "range_end": f"/registry/{prefix}0"}
    body = json.dumps({name: base64.b64encode(key.encode()).decode() for name, key in ends.items()})
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open("http://127.0.0.1:2379/v3/kv/range", body.encode()) as reply:
        return sum(len(base64.b64decode(entry["value"])) for entry in json.load(reply).get("kvs", []))


def sizes(release: Release) -> dict[str, float]:
    """Of one sandbox's objects."""
    count = len(release.objects("secrets"))
    totals = {kind: stored_bytes(f"{kind}/{release.sandbox_namespace}") for kind in KINDS}
    totals["persistentvolumes"] = stored_bytes("persistentvolumes")
    events = stored_bytes(f"events/{release.sandbox_namespace}") / len(release.objects("events"))
    return {kind: total / count for kind, total in totals.items()} | {"event": events}


def costs(release: Release, count: int) -> dict[str, Any]:
    """Requests for each sandbox at each step."""
    replicas, names = release.replicas(), [f"of-{count}-{number}" for number in range(count)]
    with ThreadPoolExecutor(5) as threads:

        def step(work: Callable[[str], object]) -> dict[str, float]:
            before = tally(release)
            list(threads.map(work, names))
            counts = settled(release) - before
            return {kind: counts[kind] / count for kind in ("server", "writes", "events")}

        def idle() -> float:
            before = len(release.requests())
            time.sleep(IDLE_SECONDS)
            return (len(release.requests()) - before) / IDLE_SECONDS

        def create(name: str) -> None:
            sandboxes[name] = Sandbox.create(name=name, **replicas[names.index(name) % len(replicas)])

        sandboxes: dict[str, Sandbox] = {}
        settled(release)
        background = idle()
        steps = {"create": step(create)}
        steps["10 commands"] = step(lambda name: [sandboxes[name].exec.run(["true"]) for _ in range(10)])
        result = {"steps": steps, "idle": idle(), "empty": background, "sizes": sizes(release)}
        steps["hibernate"] = step(lambda name: sandboxes[name].hibernate())
        steps["wake"] = step(lambda name: sandboxes[name].wake())
        steps["remove"] = step(lambda name: sandboxes[name].remove())
    wait_for("the sandboxes to go", lambda: not any(map(release.objects, KINDS)))
    return result


def main() -> None:
    release = Release({"sandboxes": {"requests": {"cpu": "1m", "memory": "1Mi"}}})
    release.install()
    try:
        print(json.dumps(latencies(release) | {"costs": {count: costs(release, count) for count in COUNTS}}))
    finally:
        release.remove()


if __name__ == "__main__":
    main()
