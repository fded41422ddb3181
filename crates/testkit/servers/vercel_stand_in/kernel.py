"""The system calls that Python lacks."""

import ctypes
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

LIBC = ctypes.CDLL(None, use_errno=True)
AT_FDCWD, AT_EMPTY_PATH = -100, 0x1000
OPEN_TREE, MOVE_MOUNT, MOUNT_SETATTR = 428, 429, 442
OPEN_TREE_CLONE, MOVE_MOUNT_F_EMPTY_PATH, MNT_DETACH = 1, 4, 2
MOUNT_ATTR_RDONLY, MOUNT_ATTR_IDMAP = 1, 0x100000


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def mount(kind: str, path: Path, options: str) -> None:
    checked(LIBC.mount(kind.encode(), bytes(path), kind.encode(), 0, options.encode()))


def unmount(path: Path) -> None:
    checked(LIBC.umount2(bytes(path), MNT_DETACH))


def mount_shifted(source: Path, path: Path, users: int) -> None:
    """Shows `source` read-only at `path`, as if the ids of its files were those of a user namespace."""
    tree = checked(LIBC.syscall(OPEN_TREE, AT_FDCWD, bytes(source), OPEN_TREE_CLONE))
    change = struct.pack("4Q", MOUNT_ATTR_RDONLY | MOUNT_ATTR_IDMAP, 0, 0, users)
    checked(LIBC.syscall(MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH, change, ctypes.c_size_t(len(change))))
    checked(LIBC.syscall(MOVE_MOUNT, tree, b"", AT_FDCWD, bytes(path), MOVE_MOUNT_F_EMPTY_PATH))
    os.close(tree)


@contextmanager
def entered(pid: int, kind: str) -> Iterator[None]:
    """Puts this thread in a process's `net` namespace, or its next children in its `pid` namespace."""
    with Path(f"/proc/thread-self/ns/{kind}").open() as own, Path(f"/proc/{pid}/ns/{kind}").open() as other:
        checked(LIBC.setns(other.fileno(), 0))
        try:
            yield
        finally:
            checked(LIBC.setns(own.fileno(), 0))
