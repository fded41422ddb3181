"""One boot of a disk, in namespaces of its own."""

import os
import subprocess
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from . import kernel
from .image import BASE, CWD, USER, Image
from .network import Network, Policy

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# It ends when its input closes. Since it ignores SIGCHLD, the kernel reaps its orphans.
INIT = """set -e
mount --rbind root root
cd root
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t devpts -o ptmxmode=666,mode=620,gid=5 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
mount -t tmpfs -o mode=755 tmpfs run
ip link set lo up
hostname sandbox
pivot_root . .
umount --lazy .
cd /
echo booted
exec env --ignore-signal=CHLD cat >/dev/null 2>&1
"""


class Machine:
    def __init__(self, image: Image, disk: Path, policy: Policy) -> None:
        enter = ["nsenter", f"--user=/proc/self/fd/{image.users}"]
        unshare = ["unshare", "--mount", "--pid", "--net", "--uts", "--ipc", "--fork"]
        self._holder = subprocess.Popen(
            [*enter, *unshare, "sh", "-c", INIT],
            cwd=disk,
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[image.users],
        )
        assert self._holder.stdout
        if not self._holder.stdout.readline():
            raise OSError("the machine did not boot")
        self._init = int(Path(f"/proc/{self._holder.pid}/task/{self._holder.pid}/children").read_text())
        self._lock = threading.Lock()
        self._is_up = True
        self.network = Network(self._init, policy)

    def spawn(
        self,
        argv: Sequence[str],
        *,
        cwd: str = CWD,
        env: Mapping[str, str] = {},
        root: bool = False,
        stdin: int = subprocess.DEVNULL,
    ) -> "subprocess.Popen[bytes]":
        """Raises ProcessLookupError once the machine is off."""
        uid, user, home = (0, "root", "/root") if root else (USER, "ubuntu", "/home/ubuntu")
        variables = {"PATH": PATH, "HOME": home, "USER": user, **env}
        enter = ["nsenter", f"--target={self._init}", "--user", "--mount", "--net", "--uts", "--ipc"]
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--init-groups"]
        settle = ["env", "-i", "--default-signal", f"--chdir={cwd}", "--"]
        command = [*enter, *become, *settle, *(f"{key}={value}" for key, value in variables.items()), *argv]
        # Its pipes are its own user's, so that it can open them again by name.
        pipes = [os.pipe() for _ in range(3)]
        for end, _ in pipes:
            os.fchown(end, BASE + uid, BASE + uid)
        ours = [
            os.fdopen(end, mode, 0)
            for end, mode in ((pipes[0][1], "wb"), (pipes[1][0], "rb"), (pipes[2][0], "rb"))
        ]
        try:
            with self._lock:
                if not self._is_up:
                    raise ProcessLookupError
                with kernel.entered(self._init, "pid"):
                    process = subprocess.Popen(
                        command,
                        env={"PATH": PATH},
                        stdin=pipes[0][0] if stdin == subprocess.PIPE else stdin,
                        stdout=pipes[1][1],
                        stderr=pipes[2][1],
                        start_new_session=True,
                    )
        finally:
            for end in (pipes[0][0], pipes[1][1], pipes[2][1]):
                os.close(end)
        process.stdin = ours[0] if stdin == subprocess.PIPE else None
        process.stdout, process.stderr = ours[1:]
        return process

    def power_off(self) -> None:
        with self._lock:
            self._is_up = False
        self.network.close()
        self._holder.communicate()
