"""A named sandbox keeps its files. Each of its sessions is one boot, and has a deadline."""

import secrets
import threading
from pathlib import Path

from . import schema
from .command import Command, now
from .image import CWD, Image
from .machine import Machine
from .network import Policy
from .schema import Json, Refusal


class Session:
    def __init__(self, sandbox: "Sandbox") -> None:
        self.id = f"sbx_{secrets.token_hex(12)}"
        self.sandbox = sandbox
        self.policy = sandbox.policy
        self.machine = Machine(sandbox.image, sandbox.disk, self.policy)
        self.commands: dict[str, Command] = {}
        self.status = "running"
        self.started = now()
        self.timeout: int = sandbox.settings["timeout"]

    def require_running(self) -> None:
        if self.status == "stopping":
            raise Refusal(422, "sandbox_stopping", "The sandbox is stopping.")
        if self.status == "stopped":
            raise Refusal(410, "sandbox_stopped", "The sandbox has stopped.")

    def extend(self, duration: int) -> None:
        if self.timeout + duration > schema.MAX_LIFE:
            raise Refusal(400, "sandbox_timeout_invalid", "The timeout would exceed the plan's maximum.")
        self.timeout += duration

    def stop(self) -> None:
        with self.sandbox.lock:
            if self.status == "running":
                self.status = "stopping"
                self.machine.power_off()
                self.commands = {}
                self.status = "stopped"

    def json(self) -> Json:
        times = dict.fromkeys(("requestedAt", "createdAt", "startedAt", "updatedAt"), self.started)
        return {
            **self.sandbox.shape(),
            **times,
            "id": self.id,
            "networkPolicy": self.policy.json(),
            "status": self.status,
            "timeout": self.timeout,
        }


class Sandbox:
    def __init__(self, image: Image, folder: Path, request: Json) -> None:
        self.settings: Json = {
            "image": "vercel/sandbox/universal:latest",
            "persistent": True,
            "region": "iad1",
            "tags": {},
            "timeout": 5 * schema.MINUTE,
            **request,
        }
        self.name: str = self.settings["name"]
        self.project: str = request["projectId"]
        self.policy = schema.policy(request["networkPolicy"]) if "networkPolicy" in request else Policy()
        self.image, self.disk = image, folder / secrets.token_hex(8)
        self.created = now()
        self.lock = threading.RLock()
        self.has_snapshot: bool = self.settings["persistent"]
        image.make_disk(self.disk)
        self.session = Session(self)

    def resume(self) -> bool:
        """Returns whether it had stopped."""
        with self.lock:
            if self.session.status == "running":
                return False
            if not self.has_snapshot:
                raise Refusal(410, "snapshot_not_found", "The sandbox has no snapshot to resume from.")
            self.session = Session(self)
            return True

    def delete(self) -> None:
        with self.lock:
            self.session.stop()
            self.has_snapshot = False
            self.image.remove_disk(self.disk)

    def shape(self) -> Json:
        vcpus = self.settings.get("resources", {}).get("vcpus", 2)
        size = {"vcpus": vcpus, "memory": vcpus * schema.MEMORY_PER_VCPU}
        return {**size, "cwd": CWD, "region": self.settings["region"], "networkPolicy": self.policy.json()}

    def routes(self) -> list[Json]:
        names = {port: f"sb-{self.disk.name}-{port}" for port in self.settings.get("ports", [])}
        return [{"port": port, "subdomain": it, "url": f"https://{it}.invalid"} for port, it in names.items()]

    def json(self) -> Json:
        shown = ("name", "image", "persistent", "tags", "timeout", "snapshotExpiration", "keepLastSnapshots")
        return {
            **self.shape(),
            **{name: self.settings[name] for name in shown if name in self.settings},
            "createdAt": self.created,
            "updatedAt": self.session.started,
            "currentSessionId": self.session.id,
            "status": self.session.status,
        }
