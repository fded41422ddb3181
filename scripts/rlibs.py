"""Runs rustc or rustdoc on one crate of the workspace, against the libraries that cargo has already built.

Asked for the same, cargo would choose other features or another mode, and compile the dependencies again.
"""

from __future__ import annotations

import json
import os
import subprocess
from collections import defaultdict
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[1]


class Metadata:
    """What `cargo metadata` says of the packages that this kind of machine uses."""

    def __init__(self, target: str = "host-tuple") -> None:
        command = ["cargo", "metadata", "--locked", "--format-version=1", f"--filter-platform={target}"]
        said = json.loads(subprocess.check_output(command, cwd=REPOSITORY))
        self.target = Path(said["target_directory"])
        self.packages: dict[str, Any] = {package["id"]: package for package in said["packages"]}
        self.members: dict[str, str] = {self.packages[id]["name"]: id for id in said["workspace_members"]}
        self.edges = {node["id"]: node["deps"] for node in said["resolve"]["nodes"]}

    def dependencies(self, id: str) -> dict[str, str]:
        """By their names in its code, without those of its tests and its build script."""
        return {
            edge["name"]: edge["pkg"]
            for edge in self.edges[id]
            if any(use["kind"] is None for use in edge["dep_kinds"])
        }


class Build:
    """A finished build, from the file that holds its `--message-format=json` output."""

    def __init__(self, messages: Path) -> None:
        self.metadata = Metadata()
        self.libraries = defaultdict[str, list[Path]](list)
        self.native_folders = set[str]()
        for message in map(json.loads, messages.read_text().splitlines()):
            if message["reason"] == "build-script-executed":
                self.native_folders.update(message["linked_paths"])
            elif message["reason"] == "compiler-artifact":
                files = [Path(name) for name in message["filenames"]]
                # Only the `.rmeta` is sure to be named in the folder that has all the libraries.
                found = [file.with_suffix(".rlib") for file in files if file.suffix == ".rmeta"]
                self.libraries[message["package_id"]] += found or [it for it in files if it.suffix == ".so"]
                if message["target"]["kind"] == ["bin"] and not message["profile"]["test"]:
                    self.libraries[message["target"]["name"]] = files
        (self.executable,) = self.libraries["sandmount"]

    def library(self, id: str) -> Path:
        candidates = self.libraries[id]
        if len(candidates) > 1:
            # Build scripts have a copy of their own. The topmost library names the hash of the product's.
            top = self.library(self.metadata.members["sandmount-server"]).with_suffix(".rmeta").read_bytes()
            candidates = [it for it in candidates if it.stem.rpartition("-")[2].encode() in top]
        (library,) = candidates
        return library

    def run(self, tool: str, package: str, *options: str | Path, **env: str) -> None:
        id = self.metadata.members[package]
        about = self.metadata.packages[id]
        target = next(target for target in about["targets"] if target["kind"] in (["lib"], ["bin"]))
        libraries = {name: self.library(id) for name, id in self.metadata.dependencies(id).items()}
        command = [
            tool,
            target["src_path"],
            f"--crate-name={target['name']}",
            f"--crate-type={target['kind'][0]}",
            f"--edition={target['edition']}",
            "--cap-lints=allow",
            f"-Ldependency={self.executable.with_name('deps')}",
            *(f"-L{folder}" for folder in sorted(self.native_folders)),
            *(f"--extern={name}={path}" for name, path in libraries.items()),
            *options,
        ]
        env |= {f"CARGO_PKG_{key.upper()}": about[key] for key in ("name", "version", "description")}
        subprocess.run(command, check=True, cwd=REPOSITORY, env=os.environ | env)
