"""A MinIO, and a gate before it that can turn writes away."""

import os
import selectors
import socket
import socketserver
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

from release import run, wait_for

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
TOOLS = Path(os.environ.get("SANDMOUNT_TOOLS") or CACHE / "sandmount-dev") / "bin"
KEYS = {"access_key_id": "chart-tests", "secret_access_key": "secret-of-the-chart-tests"}


class Gate(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), None)
        self.target, self.takes_writes = target, True

    def finish_request(self, client, _):
        with (
            socket.create_connection(self.target) as server,
            selectors.DefaultSelector() as both,
            suppress(OSError),
        ):
            both.register(client, selectors.EVENT_READ, server)
            both.register(server, selectors.EVENT_READ, client)
            while True:
                for end, _ in both.select():
                    data = end.fileobj.recv(1 << 16)
                    if not data or (data.startswith((b"PUT /", b"POST /")) and not self.takes_writes):
                        return
                    end.data.sendall(data)


class Store:
    def __init__(self, folder, port, gate):
        self.folder, self.port, self.gate = folder, port, gate
        self.address = f"{os.environ['SANDMOUNT_TEST_SERVER_ADDRESS']}:{gate.server_address[1]}"

    def mount(self, prefix):
        creds = KEYS | {"endpoint": f"http://{self.address}"}
        return {"source": f"s3://work/{prefix}", "path": "/data", "mode": "rw", "creds": creds}

    def files(self, prefix):
        """What is under the prefix, as another client sees it."""
        settings = KEYS | {"endpoint": f"http://127.0.0.1:{self.port}", "provider": "Minio"}
        flags = [f"--s3-{name.replace('_', '-')}={value}" for name, value in settings.items()]
        copy = self.folder / "copies" / prefix
        copy.mkdir(parents=True, exist_ok=True)
        source = f":s3:work/{prefix}/"
        run("env", "-i", TOOLS / "rclone", "--config=", *flags, "sync", "--ignore-times", source, copy)
        return {path.name: path.read_text() for path in copy.iterdir() if not path.name.startswith(".")}

    @contextmanager
    def refusing_writes(self):
        self.gate.takes_writes = False
        try:
            yield
        finally:
            self.gate.takes_writes = True


@contextmanager
def running_store(folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "data/work").mkdir(parents=True)
    env = {"MINIO_ROOT_USER": KEYS["access_key_id"], "MINIO_ROOT_PASSWORD": KEYS["secret_access_key"]}
    env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_API_REQUESTS_MAX": "1000", "HOME": folder}
    command = [TOOLS / "minio", "server", "--quiet", f"--address=127.0.0.1:{port}", folder / "data"]
    ready = ["curl", "--silent", "--fail", f"http://127.0.0.1:{port}/minio/health/cluster"]
    with subprocess.Popen(command, env=env) as minio, Gate(("127.0.0.1", port)) as gate:
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        try:
            wait_for("MinIO", lambda: subprocess.call(ready) == 0)
            yield Store(folder, port, gate)
        finally:
            gate.shutdown()
            minio.kill()
