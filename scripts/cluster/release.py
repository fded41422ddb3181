"""The shipped chart, installed on the test cluster. For programs run by scripts/providers/kubernetes."""

from __future__ import annotations

import base64
import json
import os
import re
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from api import Api
from sandmount.options import Connection

CHART = Path(__file__).resolve().parents[2] / "deploy/chart"
# What a sandbox owns.
KINDS = ("secrets", "persistentvolumeclaims", "pods")

T = TypeVar("T")


def wait_for(what: str, check: Callable[[], T | None]) -> T:
    """The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 180
    while not (found := check()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.1)
    return found


def run(*command: str | Path, stdin: str = "") -> str:
    done = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed: {done.stdout}{done.stderr}")
    return done.stdout


class Release:
    def __init__(self, values: dict[str, Any]) -> None:
        self.cluster = Path(os.environ["SANDMOUNT_TEST_CLUSTER"])
        self.api = Api(self.cluster)
        self.namespace = os.environ["SANDMOUNT_KUBE_NAMESPACE"]
        self.sandbox_namespace = f"{self.namespace}-sandboxes"
        self.account = f"system:serviceaccount:{self.namespace}:sandmount"
        self.values = values

    def install(self) -> None:
        """Installs or upgrades it, and waits for the new replicas."""
        images = (
            f"image={os.environ['SANDMOUNT_KUBE_SIDECAR_IMAGE']},"
            f"sandboxes.image={os.environ['SANDMOUNT_KUBE_IMAGE']}"
        )
        command = ["helm", "upgrade", "--install", "sandmount", str(CHART), "--set", images, "--values=-"]
        run(*command, stdin=json.dumps(self.values))
        run("kubectl", "rollout", "status", "deployment/sandmount", "--timeout=180s")
        self.settle()

    def settle(self) -> None:
        """Waits until the Service leads to two ready replicas and to no other.

        The node's routes lag behind the API, and a replica that is being stopped still answers.
        """
        wait_for("the Service to lead to two replicas", lambda: self._is_routed() and self._answers())

    def _is_routed(self) -> bool:
        rules = run("iptables", "--wait", "--table=nat", "--list-rules")
        routed = set(re.findall(f'"{self.namespace}/sandmount:http -> ([0-9.]+):', rules))
        return len(routed) == 2 and routed == {pod["status"]["podIP"] for pod in self.servers()}

    def _answers(self) -> bool:
        health = f"{self.service()['server_url']}/health"
        return (
            subprocess.run(["curl", "--fail", "--max-time", "1", health], capture_output=True).returncode == 0
        )

    def remove(self) -> None:
        self.api.call("DELETE", f"/api/v1/namespaces/{self.sandbox_namespace}")

    def _get(self, path: str) -> Any:
        return self.api.call("GET", f"/api/v1/namespaces/{self.namespace}/{path}")

    def connection(self, address: str) -> Connection:
        key = base64.b64decode(self._get("secrets/sandmount-api-key")["data"]["api-key"]).decode()
        return {"server_url": f"http://{address}:5555", "api_key": key}

    def service(self) -> Connection:
        return self.connection(self._get("services/sandmount")["spec"]["clusterIP"])

    def servers(self) -> list[Any]:
        """The server's pods that are ready, and are not being stopped."""
        return [
            pod
            for pod in self._get("pods?labelSelector=app.kubernetes.io/component=server")["items"]
            if "deletionTimestamp" not in pod["metadata"]
            and any(status["ready"] for status in pod["status"].get("containerStatuses", []))
        ]

    def replicas(self) -> list[Connection]:
        return [self.connection(pod["status"]["podIP"]) for pod in self.servers()]

    def objects(self, kind: str, sandbox: str | None = None) -> list[Any]:
        """Those of one sandbox, or all in the sandboxes' namespace."""
        query = f"?labelSelector=sandmount.dev/sandbox={sandbox}" if sandbox else ""
        return list(
            self.api.call("GET", f"/api/v1/namespaces/{self.sandbox_namespace}/{kind}{query}")["items"]
        )

    def requests(self) -> list[Any]:
        """The audit log's entry for each request that the replicas have made."""
        lines = (self.cluster / "logs/audit").read_text().split("\n")[:-1]
        entries = (json.loads(line) for line in lines if f'"username":"{self.account}"' in line)
        # A watch has an entry when it starts, and another when it ends.
        return list({entry["auditID"]: entry for entry in entries}.values())
