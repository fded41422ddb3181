"""A sandbox outlives its pod."""

from contextlib import suppress
from pathlib import Path

from release import KINDS, run, wait_for
from sandmount import Sandbox

FILES = {f"file-{number}": f"{number}\n" for number in range(20)}
WRITE = "for n in $(seq 0 19); do echo $n > /data/file-$n; echo $n > /workspace/file-$n; done"


def with_unsent_files(release, store, name):
    """Call it while the store refuses writes."""
    sandbox = Sandbox.create(name=name, mounts=[store.mount(name)], **release.service())
    assert sandbox.exec.run(WRITE).exit_code == 0
    assert sandbox.mounts.list()[0].pending_uploads >= len(FILES)
    assert store.files(name) == {}
    [pod] = release.objects("pods", name)
    return sandbox, pod


def sidecar_of(pod):
    """Its folder in /proc. Its image has no program to look with."""
    container = pod["status"]["containerStatuses"][0]["containerID"].removeprefix("containerd://")
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if container in (process / "cgroup").read_text():
                return process


def assert_has_files(sandbox):
    for folder in ("/data", "/workspace"):
        result = sandbox.exec.run(["cat", *FILES], cwd=folder)
        assert result.stdout == "".join(FILES.values()), result.stderr


def test_a_deleted_pod_sends_its_closed_files_before_it_goes(release, store):
    with store.refusing_writes():
        sandbox, pod = with_unsent_files(release, store, "deleted")
        namespace = f"--namespace={release.sandbox_namespace}"
        run("kubectl", "delete", "pod", namespace, pod["metadata"]["name"], "--wait=false")
    wait_for("the pod to go", lambda: not release.objects("pods", "deleted"))
    assert store.files("deleted") == FILES
    assert_has_files(sandbox)


def test_the_next_pod_sends_what_a_killed_one_could_not(release, store, kill):
    def running():
        [pod] = release.objects("pods", "killed")
        return pod["status"]["phase"] == "Running" and pod

    with store.refusing_writes():
        sandbox, _ = with_unsent_files(release, store, "killed")
        kill(wait_for("the pod's status", running), "sidecar")
        wait_for("its death to show", lambda: sandbox.info().status != "running")
    assert store.files("killed") == {}
    assert_has_files(sandbox)
    sandbox.mounts.flush()
    assert store.files("killed") == FILES


def test_idle_timeouts_and_ttls_need_no_caller(release):
    first, second = release.replicas()
    Sandbox.create(name="brief", idle_timeout=1, ttl=15, **first)
    idle = Sandbox.create(name="idle", idle_timeout=1, **second)
    wait_for("all that it owned to go", lambda: not any(release.objects(kind, "brief") for kind in KINDS))
    wait_for("its pod to go", lambda: not release.objects("pods", "idle"))
    assert idle.info().status == "hibernated"
    assert [info.name for info in Sandbox.list(**first)] == ["idle"]


def test_a_pod_is_as_the_network_policy_expects_and_has_no_secret_in_it(release, store):
    Sandbox.create(name="fenced", mounts=[store.mount("fenced")], **release.service())
    [pod] = release.objects("pods", "fenced")
    policies = f"/apis/networking.k8s.io/v1/namespaces/{release.sandbox_namespace}/networkpolicies"
    [policy] = release.api.call("GET", policies)["items"]
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()

    [rule] = policy["spec"]["ingress"]
    for server in release.servers():
        assert rule["from"][0]["podSelector"]["matchLabels"].items() <= server["metadata"]["labels"].items()
    sockets = "".join((sidecar_of(pod) / "net" / table).read_text() for table in ("tcp", "tcp6"))
    rows = [line.split() for line in sockets.splitlines()]
    listening = {int(row[1].split(":")[1], 16) for row in rows if row[3] == "0A"}
    assert listening == {port["port"] for port in rule["ports"]}

    assert pod["spec"]["automountServiceAccountToken"] is False
    assert store.mount("")["creds"]["secret_access_key"] not in str(pod)


def test_uninstalling_keeps_the_sandboxes(release):
    sandbox = Sandbox.create(name="kept", **release.service())
    sandbox.files.write("/workspace/note", "still here")
    run("helm", "uninstall", "sandmount")
    wait_for("the replicas to be stopped", lambda: not release.servers())
    release.install()
    assert Sandbox.get("kept", **release.service()).files.read_text("/workspace/note") == "still here"
