"""What the SDKs' tests share. They need SANDMOUNT_BIN, and talk only to servers that they start."""

import os
import random
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

SDK = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("SANDMOUNT_TOOLS") or CACHE / "sandmount-dev") / "bin"


def _wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@pytest.fixture(scope="session")
def wait_for():
    return _wait_for


@pytest.fixture(scope="session")
def tool():
    """The path of a program from scripts/tools.py. Without it the test is skipped, and says so."""

    def find(name, as_root=False):
        if not (TOOLS / name).exists():
            why = "it is not installed"
        elif as_root and os.geteuid() != 0:
            why = "they need root"
        else:
            return str(TOOLS / name)
        if skipped := os.environ.get("SANDMOUNT_SKIPPED"):
            with Path(skipped).open("a") as file:
                file.write(f"SDK tests that need {name}: {why}\n")
        pytest.skip(f"{name}: {why}")

    return find


@pytest.fixture(scope="session", autouse=True)
def home():
    """A state folder, and an environment with nobody's servers, keys or settings."""
    executable = str(Path(os.environ["SANDMOUNT_BIN"]).absolute())
    kept = {name: os.environ[name] for name in ("PATH", "SANDMOUNT_SKIPPED") if name in os.environ}
    with tempfile.TemporaryDirectory(prefix="sandmount-sdk-") as folder:
        os.environ.clear()
        os.environ.update(kept, HOME=folder, SANDMOUNT_HOME=f"{folder}/state", SANDMOUNT_BIN=executable)
        os.environ.update(PYTHONPATH=str(SDK / "python/src"), DO_NOT_TRACK="1")
        yield Path(folder, "state")
        _remove_all(os.environ)


def _remove_all(env):
    if names := subprocess.check_output([env["SANDMOUNT_BIN"], "ls", "--quiet"], env=env).split():
        subprocess.run([env["SANDMOUNT_BIN"], "rm", "--force", *names], env=env, capture_output=True)


@pytest.fixture
def own_env():
    """An environment for programs that need a state folder to themselves."""
    with tempfile.TemporaryDirectory(prefix="sandmount-sdk-") as folder:
        env = os.environ | {"SANDMOUNT_HOME": folder}
        yield env
        _remove_all(env)


def _free_port():
    """From below the ranges of the kernel and of the Rust tests, so that neither hands it out meanwhile."""
    for port in random.sample(range(11_000, 12_000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no port is free")


@contextmanager
def _listening(command, env):
    """Runs a server whose last argument is its address."""
    port = _free_port()

    def accepts():
        assert process.poll() is None, "the server ended"
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*command, f"127.0.0.1:{port}"], env=os.environ | env) as process:
        try:
            _wait_for(accepts)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture(scope="session")
def server(home):
    """How to reach a shared server."""
    key = "key-of-the-shared-server"
    with _listening([os.environ["SANDMOUNT_BIN"], "serve", "--listen"], {"SANDMOUNT_API_KEY": key}) as url:
        yield {"server_url": url, "api_key": key}


@pytest.fixture(scope="session")
def creds(home, tool, tmp_path_factory):
    """The keys of a MinIO whose bucket `reports` holds `q1.csv`."""
    from sandmount import Sandbox, UnavailableError

    data = tmp_path_factory.mktemp("minio")
    (data / "reports").mkdir()
    user, password = "sdk-tests", "secret-of-the-sdk-tests"
    env = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with _listening([tool("minio"), "server", "--quiet", data, "--address"], env) as url:
        keys = {"access_key_id": user, "secret_access_key": password, "endpoint": url}

        def fill():
            try:
                mount = {"source": "s3://reports", "path": "/data", "mode": "rw", "creds": keys}
                with Sandbox.create(mounts=[mount]) as sandbox:
                    sandbox.files.write("/data/q1.csv", "total,2150\n")
            except UnavailableError:
                return False
            return True

        _wait_for(fill)
        yield keys


@pytest.fixture
def repository(tmp_path):
    """A git repository whose `agent.sh` makes a commit."""
    script = tmp_path / "agent.sh"
    script.write_text("#!/bin/sh\necho done > result && git add result && git commit -qm 'Do the work'\n")
    script.chmod(0o755)
    setup = "git init -qb main && git config user.name Test && git config user.email test@example.com"
    subprocess.run(f"{setup} && git add . && git commit -qm Begin", shell=True, cwd=tmp_path, check=True)
    return tmp_path


@pytest.fixture
def project(tmp_path, tool):
    """A folder in which Node and Bun find the TypeScript SDK."""
    tool("node")
    (tmp_path / "node_modules").mkdir()
    (tmp_path / "node_modules/sandmount").symlink_to(SDK / "typescript")
    (tmp_path / "package.json").write_text('{"type": "module"}')
    return tmp_path


@pytest.fixture(scope="session")
def run():
    """Runs a program, which must succeed, and returns what it printed."""

    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run
