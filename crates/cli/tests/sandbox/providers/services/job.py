"""A job through the Python SDK, in the working folder's repository. The argument is the provider."""

import sys
from datetime import timedelta

from sandmount import Sandbox, UnsupportedError, sandboxes

name = sys.argv[1]
service = getattr(sandboxes, name)

with Sandbox.create(
    provider=service(env={"SDK": "Python"}, lease=timedelta(minutes=2)), git={"repo": "."}
) as job:
    assert job.provider.name == name
    assert job.exec.run("./agent.sh", cwd=job.worktree_path).exit_code == 0
    assert len(job.sync().commits) == 1

try:
    Sandbox.create(provider=service(), volumes=[(".", "/data")])
    raise AssertionError("a host folder was accepted")
except UnsupportedError as error:
    assert error.message.startswith(name), error
