"""The tests share one release of the chart, and run one at a time. `deploy/tests/run` runs them."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from release import Release, run, wait_for
from sandmount import Sandbox
from store import KEYS, running_store

# Other tests share the node, and some of them ask for whole cores.
LITTLE = {"requests": {"cpu": "10m", "memory": "16Mi"}}
CONFIG = """
[profiles.broken]
image = "localhost/missing:1"

[profiles.tenant]
env = { TENANT = "{key}" }
mounts = [{ source = "s3://work/{key}", path = "/data", mode = "rw" }]
"""


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture(scope="session")
def installed(store):
    # The server's own namespace admits only what the strictest standard allows.
    namespace = os.environ["SANDMOUNT_KUBE_NAMESPACE"]
    run("kubectl", "label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    keys = KEYS | {"endpoint_url": f"http://{store.address}"}
    literals = [f"--from-literal=AWS_{name.upper()}={value}" for name, value in keys.items()]
    run("kubectl", "create", "secret", "generic", "store", *literals)
    release = Release(
        {
            "allowEndpoints": [store.address],
            "config": CONFIG,
            "server": {"envFrom": [{"secretRef": {"name": "store"}}], "resources": LITTLE},
            "sandboxes": LITTLE,
        }
    )
    try:
        release.install()
        yield release
    finally:
        release.remove()


@pytest.fixture
def release(installed):
    """It has two replicas and no sandbox."""
    installed.settle()
    yield installed
    server = wait_for("a replica", installed.replicas)[0]
    with ThreadPoolExecutor() as threads:
        names = [info.name for info in Sandbox.list(**server)]
        list(threads.map(lambda name: Sandbox.get(name, **server).remove(force=True), names))


@pytest.fixture(scope="session")
def kill():
    """Kills a pod's container outright."""

    def kill(pod, container):
        [status] = [status for status in pod["status"]["containerStatuses"] if status["name"] == container]
        run("ctr", "tasks", "kill", "--signal=KILL", status["containerID"].removeprefix("containerd://"))

    return kill
