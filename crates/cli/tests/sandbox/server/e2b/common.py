"""What the tests of E2B's own Python client share. They run with a new and an old version of it."""

import importlib.metadata
import os
import time
import unittest
import urllib.error
import urllib.request

from e2b import Sandbox

# Without these the client would go to E2B itself.
for variable in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"):
    assert os.environ[variable].startswith("http://127.0.0.1:"), variable
assert os.environ["E2B_DOMAIN"] == "localhost"

URL = os.environ["E2B_API_URL"]
IS_NEW = tuple(map(int, importlib.metadata.version("e2b").split("."))) >= (2, 68)
IS_ROOT = os.environ.get("SERVER_UID") == "0"


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


def fetch(url, data=None, headers=None):
    """The status and the body, from a client that has no key."""
    assert url.startswith(URL)
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers or {})) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.code, error.read()


class Case(unittest.TestCase):
    def create(self, *template, **options):
        sandbox = Sandbox.create(*template, **options)
        self.addCleanup(sandbox.kill)
        return sandbox


class SharedSandbox(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.sandbox = Sandbox.create(envs={"WHO": "sandbox", "OVER": "sandbox"})
        cls.addClassCleanup(cls.sandbox.kill)
        cls.commands, cls.files = cls.sandbox.commands, cls.sandbox.files

    def out(self, script, **options):
        return self.commands.run(script, **options).stdout
