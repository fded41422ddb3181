"""Sandboxes on a real cluster: a start and `exec` against a bare pod's, and the load on the API server."""

import json
import os
from typing import Any

from harness.bench import REPOSITORY, Bench
from harness.processes import Failed
from harness.report import Figure, Report
from harness.sandboxes import call

OURS = {"cli": "sandmount's CLI", "server": "sandmount's server"}


def run(bench: Bench) -> None:
    report = bench.report
    if os.geteuid():
        report.section("Kubernetes was not measured: its test cluster needs root")
        return
    env = {
        name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME", "SANDMOUNT_TOOLS") if name in os.environ
    }
    env |= {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": f"{REPOSITORY}/sdk/python/src:{REPOSITORY}/scripts/cluster",
        "SANDMOUNT_BIN": str(bench.sandmount[-1]),
        "SANDMOUNT_HOME": str(bench.folder(bench.scratch)),
    }
    client = [bench.tool("sdk-python").readlink(), REPOSITORY / "bench/harness/cluster_client.py"]
    try:
        results = json.loads(call([REPOSITORY / "scripts/providers/kubernetes", *client], env))
    except Failed as failure:
        report.section("Kubernetes")
        report.figure("sandmount", Figure.failed(str(failure)))
        return
    compare(report, "From nothing to the end of a first command, median", results["start"], "a bare pod", 1.5)
    compare(report, "Running `true` in a pod that is up, median", results["exec"], "kubectl exec", 1)
    for count, costs in results["costs"].items():
        show_costs(report, count, costs)


def compare(report: Report, title: str, times: dict[str, float], peer: str, at_most: float) -> None:
    report.section(title)
    theirs = report.figure(peer, Figure(times["pod"]))
    for way, name in OURS.items():
        report.ratio(f"  / {peer}", report.figure(name, Figure(times[way])), theirs, at_most=at_most)


def show_costs(report: Report, count: str, costs: dict[str, Any]) -> None:
    report.section(f"API-server requests for each of {count} sandboxes, with two replicas")
    print(f"  {'':24}{'by the server':>16}{'all writes':>16}{'events':>16}")
    for step, requests in costs["steps"].items():
        print(f"  {step:24}" + "".join(f"{requests[kind]:16.1f}" for kind in ("server", "writes", "events")))
    report.figure("the replicas, with no sandbox", Figure(costs["empty"], "a second"))
    report.figure(f"the replicas, with {count} idle", Figure(costs["idle"], "a second"))
    for kind, size in costs["sizes"].items():
        report.figure(f"in etcd: {kind}", Figure(size, "bytes"))
