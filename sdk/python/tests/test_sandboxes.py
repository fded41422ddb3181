import asyncio
import inspect
import pickle
from datetime import timedelta

import pytest

import sandmount
from sandmount import AsyncSandbox, Images, Sandbox, Volumes
from sandmount.sandboxes import e2b, native, vercel


def names():
    return [info.name for info in Sandbox.list()]


def test_options_arrive_and_closing_removes_the_sandbox():
    options = {
        "env": {"a_b": "1"},
        "labels": {"c_d": "2"},
        "idle_timeout": timedelta(minutes=10),
        "ttl": "1h",
    }
    with Sandbox.create(provider=native(), allow_hosts=["example.com"], **options) as sandbox:
        info = sandbox.info()
        assert (sandbox.provider.name, sandbox.worktree_path, info.status) == (
            "native",
            "/workspace",
            "running",
        )
        assert (info.labels, info.idle_timeout_seconds, info.ttl_seconds) == ({"c_d": "2"}, 600, 3600)
        assert (info.allow_hosts, info.limits.memory, info.git) == (["example.com"], None, None)
        assert sandbox.exec.run(["printenv", "a_b"]).stdout == "1\n"
        assert sandbox.name in names()
        assert (
            pickle.loads(pickle.dumps(info)) == info
            and info.to_dict()["ttlSeconds"] == info["ttlSeconds"] == 3600
        )
    assert sandbox.name not in names()
    assert sandbox.close().removed


def test_a_named_sandbox_is_hibernated_and_keeps_its_name():
    with Sandbox.create(name="kept") as sandbox:
        sandbox.files.write("file", "here")
    with pytest.raises(sandmount.AlreadyExistsError):
        Sandbox.create(name="kept")
    again = Sandbox.get("kept")
    assert (again.info().status, again.files.read("file")) == ("hibernated", b"here")
    again.remove()
    with pytest.raises(sandmount.NotFoundError) as caught:
        Sandbox.get("kept")
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_sandbox_pauses_hibernates_wakes_forks_and_becomes_an_image(sandbox):
    sandbox.files.write("file", "here")
    statuses = [step().status for step in (sandbox.pause, sandbox.hibernate, sandbox.wake)]
    assert statuses == ["paused", "hibernated", "running"]
    with sandbox.fork(env={"IDEA": "b"}) as fork:
        assert fork.exec.run("cat file; echo $IDEA").stdout == "hereb\n"
    image = sandbox.commit("prepared").name
    with Sandbox.create(image=image) as other:
        assert other.files.read("file") == b"here"
    assert [listed.name for listed in Images().list()] == [image]
    Images().remove(image)
    assert Images().list() == []


def test_bad_options_and_names_are_refused():
    for options in [{"memroy": 1}, {"memory": "much"}, {"volumes": [("a",)]}, {"env": {"A": object()}}]:
        with pytest.raises(sandmount.InvalidError):
            Sandbox.create(**options)
    for name in ["", "..", "../volumes", "a?force=true", "a b\r\n", None]:
        with pytest.raises(sandmount.InvalidError):
            Sandbox.get(name)


@pytest.mark.parametrize("provider", [vercel, e2b])
def test_a_service_needs_its_keys_and_a_shared_servers_leave(provider, server):
    with pytest.raises(sandmount.UnauthorizedError, match=rf"{provider.__name__}: \w+ is not set"):
        Sandbox.create(provider=provider(env={"A": "1"}))
    with pytest.raises(sandmount.PermissionError, match=f"--allow-provider {provider.__name__}"):
        Sandbox.create(provider=provider(), **server)


def test_host_paths_start_from_the_callers_present_folder(tmp_path, monkeypatch):
    Sandbox.list()
    monkeypatch.chdir(tmp_path)
    for name in ["a:b c,d", "two", "three", "four"]:
        (tmp_path / name).mkdir()
    volumes = [
        ("./a:b c,d", "/one"),
        ("two", "/two", "ro"),
        "./three:/three",
        {"host": "four", "mount": "/four"},
    ]
    with Sandbox.create(volumes=volumes) as sandbox:
        sandbox.exec.run("touch /one/f /two/f /three/f /four/f")
    assert sorted(path.parent.name for path in tmp_path.glob("*/f")) == ["a:b c,d", "four", "three"]


def test_a_volume_outlives_its_sandboxes():
    volumes = Volumes()
    assert volumes.create("shared").name == "shared"
    for expected in ["x\n", "x\nx\n"]:
        with Sandbox.create(volumes=[("volume://shared", "/data")]) as sandbox:
            assert sandbox.exec.run("echo x >> /data/f; cat /data/f").stdout == expected
            assert [volume.used_by for volume in volumes.list()] == [[sandbox.name]]
    volumes.remove("shared")
    assert volumes.list() == []


def test_a_bucket_is_added_flushed_and_removed(sandbox, creds):
    mount = sandbox.mounts.add(
        path="/in", remote="s3:reports", backend="s3", creds=creds, display_name="Reports"
    )
    assert (mount.status, mount.read_only, mount.display_name) == ("mounted", True, "Reports")
    assert sandbox.files.read("/in/q1.csv") == b"total,2150\n"
    sandbox.mounts.add(path="/out", source="s3://reports/python", creds=creds, read_only=False)
    sandbox.files.write("/out/file", "sent")
    sandbox.mounts.flush("/out")
    sandbox.mounts.add({"path": "/check", "source": "s3://reports/python"}, creds=creds)
    assert sandbox.files.read("/check/file") == b"sent"
    sandbox.files.delete("/out/file")
    sandbox.mounts.remove("/out")
    assert sorted(mount.path for mount in sandbox.mounts.list()) == ["/check", "/in"]
    with pytest.raises(sandmount.UnauthorizedError) as caught:
        sandbox.mounts.add(
            path="/bad", source="s3://reports", creds=creds | {"secret_access_key": "not-this"}
        )
    assert "not-this" not in str(caught.value)


def test_creating_can_be_awaited_entered_or_made_a_task():
    async def main():
        async with AsyncSandbox.create() as first, await asyncio.create_task(AsyncSandbox.create()) as second:
            assert {first.name, second.name} <= {info.name for info in await AsyncSandbox.list()}
            # The blocking classes work inside a running loop too, as in a notebook.
            assert Sandbox.get(first.name).exec.run("echo hi").stdout == "hi\n"
        return {first.name, second.name}

    assert not asyncio.run(main()) & set(names())


def test_each_async_class_has_a_blocking_twin_with_the_same_members():
    def members(cls):
        return [name for name in dir(cls) if not name.startswith("_")]

    twins = [name for name in sandmount.__all__ if name.startswith("Async")]
    assert len(twins) > 10
    for name in twins:
        twin, blocking = getattr(sandmount, name), getattr(sandmount, name.removeprefix("Async"))
        for member in members(twin):
            signatures = (inspect.signature(getattr(cls, member)) for cls in (twin, blocking))
            assert len({tuple(signature.parameters) for signature in signatures}) == 1, (name, member)
