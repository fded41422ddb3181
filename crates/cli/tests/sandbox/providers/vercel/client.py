"""The official Python client against the stand-in."""

import os
import subprocess
import time

from vercel.sandbox import NetworkPolicy, SandboxApiError, SandboxResources
from vercel.sandbox.sync import SandboxServiceOptions, SyncSandboxClient

client = SyncSandboxClient.create(options=SandboxServiceOptions(base_url=os.environ["VERCEL_API_URL"]))

with client.create_sandbox(
    name="py", env={"A": "a"}, resources=SandboxResources(vcpus=1), network_policy=NetworkPolicy.deny_all()
) as sandbox:
    done = sandbox.run_process("sh", ["-c", "echo $A; id -u >&2; exit 3"], sudo=True, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (3, "a\n", "0\n"), done
    assert sandbox.run_process("sort", input="b\na\n", capture_output=True).stdout == "a\nb\n"
    cat = sandbox.create_process("cat", stdin=subprocess.PIPE)
    assert cat.communicate("ping") == ("ping", "")
    sleeper = sandbox.create_process("sleep", ["600"], kill_after=0.2)
    assert sleeper.wait() == 137
    assert len(sandbox.query_processes()) == 4

    data = bytes(range(256)) * 4096
    sandbox.fs.mkdir("a/b")
    sandbox.fs.write_bytes("a/b/bytes", data)
    sandbox.extend_execution_time_limit(60)
    sandbox.snapshot()
    assert sandbox.fs.read_bytes("a/b/bytes") == data
    sandbox.stop()
    assert sandbox.fs.is_file("a/b/bytes")
    assert [found.name for found in client.query_sandboxes()] == ["py"]

try:
    client.get_sandbox(name="py")
    raise AssertionError("the sandbox is still there")
except SandboxApiError as error:
    assert error.status_code == 404

with client.create_sandbox(name="brief", execution_time_limit=1):
    while client.get_sandbox(name="brief").status != "stopped":
        time.sleep(0.1)
client.close()
