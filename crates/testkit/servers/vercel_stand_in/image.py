"""The stock image: the host's programs, and the user `ubuntu` with passwordless sudo.

A machine's root is the root of a user namespace, so it owns the machine's files and nothing of the host's.
"""

import os
import shutil
import stat
import subprocess
from pathlib import Path

from . import kernel

# The host's id for a machine's root.
BASE = 0x7FF00000
USER = 1000
CWD = "/vercel/sandbox"
LAYERED = ("etc", "usr")
DEVICES = {
    "full": (1, 7, 0o666),
    "fuse": (10, 229, 0o600),
    "net/tun": (10, 200, 0o600),
    "null": (1, 3, 0o666),
    "random": (1, 8, 0o666),
    "tty": (5, 0, 0o666),
    "urandom": (1, 9, 0o666),
    "zero": (1, 5, 0o666),
}
DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "ptmx": "pts/ptmx",
    "stderr": "fd/2",
    "stdin": "fd/0",
    "stdout": "fd/1",
}
FROM_HOST = ("alternatives", "ld.so.cache", "os-release", "protocols", "services", "ssl/certs")
ETC = {
    "group": "root:x:0:\ntty:x:5:\nsudo:x:27:ubuntu\nubuntu:x:1000:\nnogroup:x:65534:\n",
    "hosts": "127.0.0.1 localhost sandbox\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "pam.d/sudo": "".join(f"{step} required pam_permit.so\n" for step in ("auth", "account", "session")),
    "passwd": "root:x:0:0::/root:/bin/bash\nubuntu:x:1000:1000::/home/ubuntu:/bin/bash\n"
    "nobody:x:65534:65534::/nonexistent:/usr/sbin/nologin\n",
    "resolv.conf": "",
    "sudoers": "Defaults !env_reset, always_set_home\nroot,ubuntu ALL=(ALL:ALL) NOPASSWD: ALL\n",
}
FOLDERS = {
    **dict.fromkeys(("", *LAYERED, "dev", "home", "mnt", "opt", "proc", "run", "sys"), (0, 0o755)),
    **dict.fromkeys(("var", "var/cache", "var/lib", "var/log", "vercel"), (0, 0o755)),
    "home/ubuntu": (USER, 0o750),
    "root": (0, 0o700),
    "tmp": (0, 0o1777),
    "var/tmp": (0, 0o1777),
    CWD[1:]: (USER, 0o755),
}


def make_folder(path: Path, owner: int = 0, mode: int = 0o755) -> None:
    path.mkdir()
    os.chown(path, BASE + owner, BASE + owner)
    path.chmod(mode)


class Image:
    def __init__(self, folder: Path, sudo: Path) -> None:
        """`sudo` is the unpacked package."""
        self.folder = folder
        self.users = self._user_namespace()
        own = folder / "own"
        shutil.copytree(sudo / "usr", own / "usr", symlinks=True, ignore=shutil.ignore_patterns("share"))
        (own / "usr/bin/sudo").chmod(0o4755)
        (own / "etc").mkdir()
        present = [name for name in FROM_HOST if Path("/etc", name).exists()]
        subprocess.run(["cp", "-a", "--parents", *present, own / "etc"], cwd="/etc", check=True)
        for name, text in ETC.items():
            (own / "etc" / name).parent.mkdir(exist_ok=True)
            (own / "etc" / name).write_text(text)
        for source, name in ((own, "top"), (Path("/usr"), "usr")):
            (folder / name).mkdir()
            kernel.mount_shifted(source, folder / name, self.users)

    @staticmethod
    def _user_namespace() -> int:
        holder = ["unshare", "--user", "sh", "-c", "echo; read _"]
        with subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.readline()
            for table in ("uid_map", "gid_map"):
                ranges = f"0 {BASE} 65536\n65536 65536 {BASE - 65536}\n"
                Path(f"/proc/{process.pid}/{table}").write_text(ranges)
            return os.open(f"/proc/{process.pid}/ns/user", os.O_RDONLY)

    def make_disk(self, disk: Path) -> None:
        """Makes a machine's files, with its root at `disk/root`."""
        disk.mkdir()
        root = disk / "root"
        for name, (owner, mode) in FOLDERS.items():
            make_folder(root / name, owner, mode)
        for name in ("bin", "lib", "lib64", "sbin"):
            (root / name).symlink_to(f"usr/{name}")
        for name in LAYERED:
            make_folder(disk / name)
            make_folder(disk / f"{name}.work")
            lower = f"{self.folder}/top/{name}" + (f":{self.folder}/usr" if name == "usr" else "")
            # Without `volatile`, an unmount would sync the host's whole filesystem.
            layers = f"lowerdir={lower},upperdir={disk / name},workdir={disk / name}.work,volatile"
            kernel.mount("overlay", root / name, layers)
        self._make_devices(root / "dev")

    @staticmethod
    def _make_devices(dev: Path) -> None:
        kernel.mount("tmpfs", dev, f"mode=755,uid={BASE},gid={BASE}")
        for name in ("net", "pts", "shm"):
            make_folder(dev / name)
        for name, (major, minor, mode) in DEVICES.items():
            os.mknod(dev / name, stat.S_IFCHR, os.makedev(major, minor))
            os.chown(dev / name, BASE, BASE)
            (dev / name).chmod(mode)
        for name, target in DEVICE_LINKS.items():
            (dev / name).symlink_to(target)

    @staticmethod
    def remove_disk(disk: Path) -> None:
        for name in (*LAYERED, "dev"):
            kernel.unmount(disk / "root" / name)
        subprocess.run(["rm", "-rf", "--one-file-system", disk], check=True)
