"""Counts what could leak. /proc shows only the soak's own processes."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from .site import Site

# A label with a colon is a detail, which says what it is that has leaked.
Census = Counter[str]
MEMORY, DISK = "bytes of memory", "bytes of disk"


def _processes() -> Iterator[tuple[int, int, list[str]]]:
    """Each one's id, parent and arguments."""
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parent = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
            yield int(folder.name), parent, (folder / "cmdline").read_text().split("\0")


def supervisors(name: str) -> list[int]:
    return [pid for pid, _, arguments in _processes() if arguments[1:3] == ["__supervise", name]]


def _connected() -> set[str]:
    """Sockets whose peer is still there, as a client that keeps its connection for the next request is."""
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {f"socket:[{row[9]}]" for row in rows if row[3] == "01"}


def _descriptors(process: Path) -> Iterator[str]:
    """What each leads to. One that closes meanwhile does not hide the rest."""
    for link in (process / "fd").iterdir():
        with suppress(FileNotFoundError):
            yield str(link.readlink())


def of_family(head: int) -> Census:
    """A process and its descendants."""
    parents, family = {pid: parent for pid, parent, _ in _processes()}, [head]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    census, connected = Census(), _connected()
    for folder in (Path("/proc", str(pid)) for pid in family):
        with suppress(OSError):
            census["processes"] += 1
            census["mounts"] += len((folder / "mountinfo").read_text().splitlines())
            sizes = re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s*(\d+)", (folder / "status").read_text())
            census[MEMORY] += sum(map(int, sizes)) << 10
            for target in _descriptors(folder):
                if target not in connected:
                    census.update(
                        ["descriptors", f"descriptors: {re.sub(r'[0-9a-f]{3,}|[0-9]+', 'N', target)}"]
                    )
    return census


def cgroups(site: Site) -> int:
    folders = (name for _, names, _ in os.walk("/sys/fs/cgroup") for name in names)
    return sum(name.startswith(f"sandmount-{site.tag}-") for name in folders)


def of_site(site: Site) -> Census:
    """With no sandbox left. The cache is meant to stay, within its own limit."""
    cache = site.home / "cache"
    census = Census({"cgroups": cgroups(site)})
    census["mounts"] = len(Path("/proc/self/mountinfo").read_text().splitlines())
    census[DISK] = site.disk.used() - sum(path.lstat().st_blocks * 512 for path in cache.rglob("*"))
    for _, _, arguments in _processes():
        census.update(["processes", f"processes: {Path(arguments[0]).name} {' '.join(arguments[1:3])}"])
    files = [*site.home.rglob("*"), *site.temporary.rglob("*")]
    census.update(f"files: {path}" for path in files if not path.is_relative_to(cache))
    return census


def growth(before: Census, after: Census) -> list[str]:
    # An allocator keeps some of what was freed, and a folder keeps the blocks that it has grown to.
    allowed = {MEMORY: 32 << 20, DISK: 64 << 10}
    grown = [what for what in after if after[what] > before[what] + allowed.get(what, 0)]
    return [f"{what} went from {before[what]:,} to {after[what]:,}" for what in grown]
