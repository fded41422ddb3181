"""E2B's own Python SDK against sandmount's, on one server: each step of a sandbox's life."""

import json
import secrets
import subprocess

from harness.bench import REPOSITORY, Bench
from harness.processes import CLEAN, Failed, wait_until
from harness.report import Figure
from harness.sandboxes import Sandboxes, call


def run(bench: Bench) -> None:
    pythons = {
        "e2b": bench.tool("e2b-python").readlink().with_name("python"),
        "sandmount": bench.tool("sdk-python").readlink(),
    }
    key, log = f"e2b_{secrets.token_hex(20)}", bench.scratch / "e2b-server.log"
    env = CLEAN | Sandboxes(bench).env | {"SANDMOUNT_API_KEY": key}
    command = [*bench.sandmount, "serve", "--listen", "127.0.0.1:0"]
    with log.open("w") as errors, subprocess.Popen(command, env=env, stderr=errors) as server:
        try:
            wait_until(lambda: "\n" in log.read_text(), server, log)
            url = json.loads(log.read_text().splitlines()[0])["url"]
            env |= dict.fromkeys(["SANDMOUNT_URL", "E2B_API_URL", "E2B_SANDBOX_URL"], url)
            env |= {
                "E2B_API_KEY": key,
                "E2B_DOMAIN": "localhost",
                "PYTHONPATH": str(REPOSITORY / "sdk/python/src"),
            }
            program = REPOSITORY / "bench/harness/e2b_client.py"
            times = {sdk: json.loads(call([python, program, sdk], env)) for sdk, python in pythons.items()}
        except Failed as failure:
            bench.report.figure("sandmount", Figure.failed(str(failure)))
            return
        finally:
            server.terminate()
    for step in times["e2b"]:
        bench.report.section(f"Through an SDK: {step}")
        theirs = bench.report.figure("E2B's SDK", Figure(times["e2b"][step]))
        ours = bench.report.figure("sandmount's SDK", Figure(times["sandmount"][step]))
        bench.report.ratio("E2B's / sandmount's", theirs, ours)
