#!/usr/bin/env python3
"""Installs the tools and servers that the tests and benchmarks use, and prints the folder that has them.

With no names, it installs what `scripts/test` needs. They go in $SANDMOUNT_TOOLS, by default
sandmount-dev in your cache folder. A tool that is already there as described costs nothing.
"""

from __future__ import annotations

import argparse
import fcntl
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
ROOT = Path(os.environ.get("SANDMOUNT_TOOLS") or CACHE / "sandmount-dev").absolute()
BIN = ROOT / "bin"
# What a sandbox with the `host` image can see.
SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin:/usr/sbin"


def run(*command: str | Path, cwd: Path | None = None) -> None:
    subprocess.run(command, check=True, cwd=cwd, stdin=subprocess.DEVNULL, stdout=sys.stderr)


class Package(Protocol):
    def install(self, name: str, folder: Path) -> Path:
        """Installs into an empty folder, and returns the path of the program."""


@dataclass(frozen=True)
class PyPI:
    # Several are separated by spaces.
    requirement: str
    program: str | None = None

    def install(self, name: str, folder: Path) -> Path:
        run(sys.executable, "-m", "venv", folder)
        # Few of their modules are ever imported.
        run(folder / "bin/pip", "install", "--quiet", "--no-compile", *self.requirement.split())
        return folder / "bin" / (self.program or name)


@dataclass(frozen=True)
class Library:
    """A package for the Python that sandboxes see. Its "program" is the folder to put in PYTHONPATH."""

    requirement: str

    def install(self, name: str, folder: Path) -> Path:
        run(install("python3").readlink(), "-m", "venv", folder)
        run(folder / "bin/pip", "install", "--quiet", self.requirement)
        return next(folder.glob("lib/*/site-packages"))


@dataclass(frozen=True)
class Npm:
    package: str
    # For a library, the path of its main file in node_modules.
    entry: str | None = None

    def install(self, name: str, folder: Path) -> Path:
        flags = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
        run(install("npm").readlink(), "install", *flags, "--prefix", folder, self.package)
        return folder / "node_modules" / (self.entry or f".bin/{name}")


@dataclass(frozen=True)
class Conda:
    spec: str

    PROGRAM = """
import asyncio, os, sys, rattler
async def main(spec, folder):
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)
asyncio.run(main(*sys.argv[1:]))
os._exit(0)  # Its threads can crash an interpreter that is shutting down.
"""

    def install(self, name: str, folder: Path) -> Path:
        run(install("rattler").readlink(), "-c", self.PROGRAM, self.spec, folder)
        return folder / "bin" / name


@dataclass(frozen=True)
class Crate:
    version: str
    opt_level: int = 0
    # Libraries that every system has, but whose names for the linker come only with -dev packages.
    libraries: tuple[str, ...] = ()

    def install(self, name: str, folder: Path) -> Path:
        for library in self.libraries:
            path = subprocess.check_output(["cc", f"-print-file-name={library}"], text=True).strip()
            (folder / Path(library).stem).symlink_to(path)
        # Optimising their dependencies too would take longer than it saves.
        settings = ["debug=false", f"package.{name}.opt-level={self.opt_level}"]
        flags = ["--quiet", "--locked", "--debug", *(f"--config=profile.dev.{line}" for line in settings)]
        cargo = ["env", "-uCARGO_TARGET_DIR", f"LIBRARY_PATH={folder}", "cargo"]
        run(*cargo, "install", *flags, "--root", folder, f"{name}@{self.version}", cwd=folder)
        return folder / "bin" / name


@dataclass(frozen=True)
class Debian:
    """Packages that are only unpacked: that needs no root and starts no service."""

    package: str

    def install(self, name: str, folder: Path) -> Path:
        unpack(private_apt(ROOT / "apt"), self.package.split(), folder)
        return next(folder.glob(f"**/*bin/{name}"), folder / name)


def private_apt(lists: Path, *settings: str) -> list[str]:
    """Brings package lists of our own up to date, and returns the options with which apt uses them."""
    (lists / "partial").mkdir(parents=True, exist_ok=True)
    own = [f"Dir::State::Lists={lists}", f"Dir::Cache={lists}", "APT::Sandbox::User=root", *settings]
    options = [f"-o{setting}" for setting in own]
    run("apt-get", "-qq", *options, "update")
    return options


def unpack(options: list[str], packages: list[str], folder: Path) -> None:
    run("apt-get", "-qq", *options, "download", *packages, cwd=folder)
    for archive in folder.glob("*.deb"):
        run("dpkg-deb", "--extract", archive, folder)
        archive.unlink()


def dependencies(options: list[str], *packages: str) -> list[str]:
    command = ["apt-cache", *options, "depends", "--important", *packages]
    return re.findall(r"^ +Depends: (\w\S*)", subprocess.check_output(command, text=True), re.MULTILINE)


@dataclass(frozen=True)
class Kernel:
    """The kernel that a Debian metapackage stands for, unpacked with its modules."""

    package: str

    def install(self, name: str, folder: Path) -> Path:
        options = private_apt(ROOT / "apt")
        unpack(options, dependencies(options, self.package), folder)
        return next(folder.glob("boot/vmlinuz-*"), folder / name)


@dataclass(frozen=True)
class Qemu:
    """QEMU and virtiofsd from a newer Debian. Scripts in `usr/bin` run them with its own libraries."""

    release: str

    SCRIPT = """#!/bin/sh
own=$0
[ ! -L "$own" ] || own=$(readlink -f "$own")
usr=${{own%/bin/*}}
lib=$usr/lib/x86_64-linux-gnu
exec "$lib/ld-linux-x86-64.so.2" --library-path "$lib" "$usr/libexec/{program}" {arguments} "$@"
"""

    def install(self, name: str, folder: Path) -> Path:
        sources, lists = folder / "sources.list", folder / "lists"
        key = "/usr/share/keyrings/debian-archive-keyring.gpg"
        sources.write_text(f"deb [signed-by={key}] http://deb.debian.org/debian {self.release} main\n")
        settings = [f"Dir::Etc::SourceList={sources}", "Dir::Etc::SourceParts=/dev/null"]
        options = private_apt(lists, *settings, "Dir::State::status=/dev/null", "Acquire::Languages=none")
        programs = ["qemu-system-x86", "virtiofsd"]
        wanted, libraries = list(programs), set[str]()
        while wanted:
            needed = {it for it in dependencies(options, *wanted) if it.startswith(("lib", "zlib"))}
            wanted = sorted(needed - libraries)
            libraries |= needed
        unpack(options, [*programs, "qemu-system-data", "seabios", *libraries], folder)
        shutil.rmtree(lists)
        (folder / "usr/bin" / name).rename(folder / "usr/libexec" / name)
        for program, arguments in [(name, '-L "$usr/share/qemu" -L "$usr/share/seabios"'), ("virtiofsd", "")]:
            script = folder / "usr/bin" / program
            script.write_text(self.SCRIPT.format(program=program, arguments=arguments))
            script.chmod(0o755)
        return folder / "usr/bin" / name


@dataclass(frozen=True)
class System:
    """A Debian package that must be in /usr, as sandboxes run it from there. Installing it needs root."""

    package: str
    # Arguments with which the program succeeds only if the package is complete.
    check: tuple[str, ...] = ()

    def find(self, name: str) -> Path | None:
        path = shutil.which(name, path=SYSTEM_PATH)
        if path and self.check and subprocess.run([path, *self.check], capture_output=True).returncode:
            return None
        return Path(path) if path else None

    def install(self, name: str, folder: Path) -> Path:
        if not self.find(name):
            if os.geteuid() != 0:
                raise OSError(f"install it with: sudo apt-get install {self.package}")
            apt = ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
            run(*apt, "update")
            run(*apt, "install", "--no-install-recommends", self.package)
        return self.find(name) or folder / name


LINTERS: dict[str, Package] = {
    "actionlint": Conda("actionlint=1.7"),
    "cargo-deny": Conda("cargo-deny=0.19"),
    "mypy": PyPI("mypy==2.5.0"),
    "ruff": PyPI("ruff==0.17.8"),
    "shellcheck": Conda("shellcheck=0.11"),
}
FOR_TESTS: dict[str, Package] = {
    "apache2": System("apache2-bin"),
    "azurite-blob": Npm("azurite@3.37.0"),
    "bun": Conda("bun=1.3"),
    "busybox": Debian("busybox-static"),
    "containerd": Debian("containerd containernetworking-plugins runc"),
    "curl": System("curl"),
    "docker-registry": Debian("docker-registry"),
    "dockerd": Debian("docker.io libdevmapper1.02.1"),
    "e2b-js": Npm("e2b@2.62.1", entry="e2b/dist/index.mjs"),
    "e2b-python": PyPI("e2b==2.68.0", program="pip"),
    "e2b-python-old": PyPI("e2b==2.45.0", program="pip"),
    "etcd": Conda("etcd=3.4"),
    "fsx": Crate("0.3.2", opt_level=3),
    "gcp-storage-emulator": PyPI("gcp-storage-emulator==2026.7.19"),
    "git": System("git"),
    "helm": Conda("kubernetes-helm=4.2"),
    "ip": System("iproute2"),
    "iptables": System("iptables"),
    "kube-apiserver": Conda("kubernetes-server=1.34"),
    "kubectl": Conda("kubernetes-client=1.34"),
    "make": System("make"),
    "matplotlib": Library("matplotlib==3.11.2"),
    "mcp": Library("mcp==2.4.1"),
    "microsandbox": PyPI("microsandbox==0.1.8", program="pip"),
    "minio": Conda("minio-server=2025.01.20"),
    "node": Conda("nodejs=22.21"),
    "npm": System("npm"),
    "opencomputer": Npm("@opencomputer/sdk@0.12.4", entry="@opencomputer/sdk/dist/index.js"),
    "openssl": System("openssl"),
    "pgrep": System("procps"),
    "pjdfstest": Crate("0.2.2", libraries=("libacl.so.1",)),
    "python3": System("python3-venv", check=("-c", "import ensurepip, sqlite3")),
    "qemu-system-x86_64": Qemu("trixie"),
    "rclone": Conda("rclone=1.73"),
    "rsync": System("rsync"),
    "schemathesis": PyPI("schemathesis==4.32.5"),
    "sdk-python": PyPI("h11==0.16.0 hatchling==1.33.0 pytest==9.2.0", program="python"),
    "ssh-keygen": System("openssh-client"),
    "sshd": Debian("openssh-server libwrap0"),
    "sudo": Debian("sudo"),
    "vercel-js": Npm("@vercel/sandbox@5.0.0", entry="@vercel/sandbox/dist/index.js"),
    "vercel-python": PyPI("vercel==0.12.1", program="python"),
    "vmlinuz": Kernel("linux-image-cloud-amd64"),
    "weed": Conda("seaweedfs=4.18"),
}
ON_REQUEST: dict[str, Package] = {
    "bwrap": System("bubblewrap"),
    "fusermount3": System("fuse3"),
    "rattler": PyPI("py-rattler==0.30.0", program="python"),
    "runc": System("runc"),
    "s3fs": System("s3fs"),
}
TOOLS = LINTERS | FOR_TESTS | ON_REQUEST


def install(name: str) -> Path:
    link, folder = BIN / name, ROOT / name
    stamp, wanted = folder / "installed", repr(TOOLS[name])
    if link.exists() and stamp.exists() and stamp.read_text() == wanted:
        return link
    print(f"installing {name}", file=sys.stderr)
    link.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    program = TOOLS[name].install(name, folder)
    if not program.exists():
        raise OSError(f"the package has no {program}")
    link.symlink_to(program)
    stamp.write_text(wanted)
    return link


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(sorted(TOOLS)))
    names = parser.parse_args().names or [*LINTERS, *FOR_TESTS]
    if unknown := sorted(set(names) - set(TOOLS)):
        parser.error(f"unknown tool: {', '.join(unknown)}")
    BIN.mkdir(parents=True, exist_ok=True)
    failed = False
    with (ROOT / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in names:
            try:
                install(name)
            except (OSError, subprocess.CalledProcessError) as error:
                print(f"cannot install {name}: {error}", file=sys.stderr)
                failed = True
    print(BIN)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
