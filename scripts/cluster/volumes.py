"""volumes.py FOLDER: the default storage class. Each claim gets a folder, which goes with it."""

from __future__ import annotations

import json
import ssl
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from http.client import HTTPResponse, HTTPSConnection
from os import _exit
from pathlib import Path
from typing import Any

CLASS = "standard"
PROVISIONER = "sandmount.test/folders"
VOLUMES = "/api/v1/persistentvolumes"


class Provisioner:
    def __init__(self, folder: Path) -> None:
        self.disk = folder / "disk"
        self.tls = ssl.create_default_context(cafile=folder / "ca.crt")
        token = (folder / "tokens.csv").read_text().split(",")[0]
        self.headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def send(self, method: str, path: str, body: object = None) -> HTTPResponse:
        connection = HTTPSConnection("127.0.0.1", 6443, context=self.tls)
        connection.request(method, path, None if body is None else json.dumps(body), self.headers)
        reply = connection.getresponse()
        # An object may be reported again after it was dealt with.
        if reply.status >= 400 and reply.status not in (404, 409):
            print(method, path, reply.status, reply.read().decode(), flush=True)
        return reply

    def watch(self, path: str) -> Iterator[Any]:
        """Each object that exists, and again whenever it changes."""
        while True:
            for line in self.send("GET", f"{path}?watch=true"):
                event = json.loads(line)
                if event["type"] in ("ADDED", "MODIFIED"):
                    yield event["object"]

    def declare(self) -> None:
        metadata = {"name": CLASS, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
        self.send(
            "POST",
            "/apis/storage.k8s.io/v1/storageclasses",
            {"metadata": metadata, "provisioner": PROVISIONER},
        )

    def provide(self) -> None:
        for claim in self.watch("/api/v1/persistentvolumeclaims"):
            metadata, spec = claim["metadata"], claim["spec"]
            name = f"pvc-{metadata['uid']}"
            folder = self.disk / name
            if spec.get("storageClassName") != CLASS or spec.get("volumeName") or folder.exists():
                continue
            folder.mkdir()
            folder.chmod(0o777)
            volume = {
                "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}},
                "spec": {
                    "accessModes": spec["accessModes"],
                    "capacity": spec["resources"]["requests"],
                    "claimRef": {key: metadata[key] for key in ("name", "namespace", "uid")},
                    "hostPath": {"path": str(folder)},
                    "persistentVolumeReclaimPolicy": "Delete",
                    "storageClassName": CLASS,
                },
            }
            self.send("POST", VOLUMES, volume)

    def reclaim(self) -> None:
        for volume in self.watch(VOLUMES):
            name = volume["metadata"]["name"]
            if volume["status"].get("phase") == "Released" and (self.disk / name).exists():
                subprocess.run(["rm", "-rf", "--one-file-system", self.disk / name])
                self.send("DELETE", f"{VOLUMES}/{name}")


if __name__ == "__main__":
    provisioner = Provisioner(Path(sys.argv[1]))
    provisioner.declare()
    threads = ThreadPoolExecutor()
    ended, _ = wait(
        map(threads.submit, [provisioner.provide, provisioner.reclaim]), return_when=FIRST_COMPLETED
    )
    print(repr(ended.pop().exception()), flush=True)
    _exit(1)
