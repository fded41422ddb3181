"""One user's sandbox and the sources that outlive it, with the model of both and the checks against it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.processes import Failed
from harness.sandboxes import call

from .callers import Caller
from .model import Area, Listing, Seen
from .site import Site
from .store import BUCKET
from .tally import Tally

BUCKET_AREA, STAGED, FOLDER, OWN = "the bucket", "a staged mount", "a host folder", "its own files"
AREAS = [BUCKET_AREA, STAGED, FOLDER, OWN]
LIMITS = {"memory": "256M", "cpus": 1, "pids": 128}
LIST = 'mkdir -p /root/own; find "$@" -type f -printf "%s %p\\n" -exec md5sum {} +'


@dataclass
class Commands:
    """The background commands that a sandbox has acknowledged, by id."""

    started: set[int] = field(default_factory=set)
    exits: dict[int, int] = field(default_factory=dict)
    service: int | None = None


class Tenant:
    """Its number decides its options, so that a few tenants have every kind between them."""

    def __init__(self, site: Site, tally: Tally, number: int) -> None:
        self.site, self._tally = site, tally
        self.names = (f"{site.tag}-{number}-{serial}" for serial in itertools.count())
        self.name = ""
        self.areas = {
            BUCKET_AREA: Area("/bucket"),
            STAGED: Area("/staged", staged=True),
            FOLDER: Area("/folder"),
            OWN: Area("/root/own"),
        }
        self.commands = Commands()
        # Those that are only in the sandbox, and those that a sync has brought home.
        self.commits: list[str] = []
        self.synced: list[str] = []

        host = site.host / str(number)
        # A folder, or a prefix of the bucket.
        self._sources: dict[str, Path | str] = {
            BUCKET_AREA: f"{number}/bucket",
            STAGED: host / "staged" if number % 2 else f"{number}/staged",
            FOLDER: host / "folder",
        }
        mounts = {title: self._mount(title) for title in self._sources}
        if number % 4 >= 2:
            # This makes it a filesystem of ours, where it would be a bind mount.
            mounts[FOLDER]["hide"] = [".env"]
        self.options: dict[str, Any] = {"mounts": list(mounts.values())} | (LIMITS if number % 4 < 3 else {})
        self.repository = host / "repository" if number % 3 != 2 else None
        if self.repository:
            self.repository.mkdir()
            self._git("init", "--quiet", "--initial-branch=main")
            self._git("config", "user.name", "soak")
            self._git("config", "user.email", "soak@localhost")
            self._git("commit", "--quiet", "--allow-empty", "--message=start")
            self.options["git"] = {"repo": str(self.repository), "strategy": "branch"}

    def _mount(self, title: str) -> dict[str, Any]:
        source, store = self._sources[title], self.site.store
        mount = {"path": self.areas[title].path, "mode": "staged" if title == STAGED else "rw"}
        if isinstance(source, Path):
            source.mkdir(parents=True)
            return mount | {"source": str(source)}
        keys = store.keys | {"endpoint": f"http://{store.relay.address}"}
        return {**mount, "source": f"s3://{BUCKET}/{source}", "creds": keys}

    def _git(self, *arguments: str) -> str:
        return call(["git", "-C", str(self.repository), *arguments])

    def find(self, text: str) -> None:
        self._tally.find(f"{self.name}: {text}")

    def causes(self) -> list[str]:
        """What an errno cannot say. It is gone once the sandbox is."""
        causes: list[str] = []
        with suppress(Failed):
            mounts = self.site.cli.info(self.name)["mounts"]
            causes += [f"{mount['path']}: {mount['error']}" for mount in mounts if mount.get("error")]
        with suppress(OSError):
            log = self.site.home / "sandboxes" / self.name / "supervisor.log"
            causes += log.read_text(errors="replace").splitlines()[-5:]
        return causes

    def forget_sandbox(self) -> None:
        self.name, self.commands, self.commits = "", Commands(), []
        self.areas[OWN] = Area(self.areas[OWN].path)
        self.settle()

    def settle(self) -> None:
        for area in self.areas.values():
            area.settle()

    def is_quiet(self) -> bool:
        return all(area.is_quiet() for area in self.areas.values())

    def _read_source(self, title: str) -> Listing:
        source = self._sources[title]
        if isinstance(source, str):
            return self.site.store.listing(source)
        files = (Path(folder, name) for folder, _, names in os.walk(source) for name in names)
        return {str(file.relative_to(source)): Seen.of(file.read_bytes()) for file in files}

    def check_stored(self, path: str) -> None:
        """After an `fsync`, when the rest may still be on its way."""
        content, seen = self.areas[BUCKET_AREA].view.content(path), self._read_source(BUCKET_AREA)
        if content is None or seen.get(path) != content.whole:
            self.find(f"after fsync, the store has {seen.get(path)} at {path}, not {content}")

    def check_sources(self, after: str, *titles: str) -> None:
        for title in titles or self._sources:
            area = self.areas[title]
            for difference in area.source.differences(area.without_drafts(self._read_source(title))):
                self.find(f"after {after}, in the source of {area.path}, {difference}")
        self._tally.count("comparisons with the sources")

    def check_synced(self) -> None:
        if self.synced and (lost := set(self.synced) - set(self._git("rev-list", "--branches").split())):
            self.find(f"the host lacks the synced commits {lost}")

    def check_inside(self, caller: Caller, name: str, may_lack_mounts: Callable[[], bool]) -> None:
        output = caller.run(name, ["sh", "-c", LIST, "list", *(area.path for area in self.areas.values())])
        facts: dict[str, list[str]] = {}
        for fact, path in (line.split() for line in output.splitlines()):
            facts.setdefault(path, []).append(fact)
        for area in self.areas.values():
            listing = {
                path.removeprefix(f"{area.path}/"): Seen(int(size), md5)
                for path, (size, md5) in facts.items()
                if path.startswith(f"{area.path}/")
            }
            if listing or area is self.areas[OWN] or not may_lack_mounts():
                for difference in area.view.differences(area.without_drafts(listing)):
                    self.find(f"in {name}:{area.path}, {difference}")
        history = caller.run(name, ["git", "rev-list", "HEAD"]).split() if self.commits else []
        if lost := set(self.commits) - set(history):
            self.find(f"{name} lacks the commits {lost}")
        self._tally.count("comparisons with a sandbox")

    def check_commands(self, caller: Caller) -> None:
        listed = {process["id"]: process for process in caller.processes(self.name)}
        for process in self.commands.started - listed.keys():
            self.find(f"command {process} is no longer listed")
        for process, code in self.commands.exits.items():
            if listed.get(process, {}).get("exitCode") != code:
                self.find(f"command {process} ended with {code}, and is now {listed.get(process)}")
