"""volumes.py FOLDER: the default storage class. Each claim gets a folder, which goes with it."""

from __future__ import annotations

import os
import subprocess
import sys
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from pathlib import Path

from api import Api

CLASS = "standard"
PROVISIONER = "sandmount.test/folders"
VOLUMES = "/api/v1/persistentvolumes"


def declare(api: Api) -> None:
    metadata = {"name": CLASS, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    api.call(
        "POST", "/apis/storage.k8s.io/v1/storageclasses", {"metadata": metadata, "provisioner": PROVISIONER}
    )


def provide(api: Api, disk: Path) -> None:
    served = set()
    for claim in api.watch("/api/v1/persistentvolumeclaims"):
        metadata, spec = claim["metadata"], claim["spec"]
        name = f"pvc-{metadata['uid']}"
        if spec.get("storageClassName") != CLASS or spec.get("volumeName") or name in served:
            continue
        served.add(name)
        (disk / name).mkdir()
        (disk / name).chmod(0o777)
        volume = {
            "metadata": {"name": name, "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER}},
            "spec": {
                "accessModes": spec["accessModes"],
                "capacity": spec["resources"]["requests"],
                "claimRef": {key: metadata[key] for key in ("name", "namespace", "uid")},
                "hostPath": {"path": str(disk / name)},
                "persistentVolumeReclaimPolicy": "Delete",
                "storageClassName": CLASS,
            },
        }
        api.call("POST", VOLUMES, volume)


def reclaim(api: Api, disk: Path) -> None:
    for volume in api.watch(VOLUMES):
        name = volume["metadata"]["name"]
        if volume["status"].get("phase") == "Released" and (disk / name).exists():
            subprocess.run(["rm", "-rf", "--one-file-system", disk / name], check=True)
            api.call("DELETE", f"{VOLUMES}/{name}")


def main(cluster: Path) -> None:
    api, threads = Api(cluster), ThreadPoolExecutor()
    declare(api)
    jobs = [threads.submit(job, api, cluster / "disk") for job in (provide, reclaim)]
    ended, _ = wait(jobs, return_when=FIRST_COMPLETED)
    print(repr(ended.pop().exception()), flush=True)
    # The other would never end.
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
