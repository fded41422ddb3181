"""Runs a command, and appends to a file the name of each function of one executable that it runs.

    tracer.py OUTPUT EXECUTABLE COMMAND...

Every function starts as a breakpoint, which is lifted when it is first hit. That needs root, x86_64, and an
executable that has its symbols and a fixed address. It ends when all of the command's descendants have.
"""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

TRACE_ME, PEEK_USER, POKE_USER, CONTINUE, SET_OPTIONS = 0, 3, 6, 7, 0x4200
# Follow fork, vfork, clone and exec, and kill them all if the tracer dies.
OPTIONS = 0x2 | 0x4 | 0x8 | 0x10 | 0x100000
EVENT_EXEC = 4
WAIT_FOR_THREADS = 0x40000000
INSTRUCTION_POINTER = 16 * 8
BREAKPOINT = 0xCC

ptrace = ctypes.CDLL(None).ptrace
ptrace.argtypes = [ctypes.c_long] * 4
ptrace.restype = ctypes.c_long


class Tracer:
    def __init__(self, executable: Path) -> None:
        self.size = executable.stat().st_size
        self.names = defaultdict[int, list[str]](list)
        for line in subprocess.check_output(["nm", "--defined-only", executable], text=True).splitlines():
            address, kind, name = line.split(maxsplit=2)
            if kind in "tT":
                self.names[int(address, 16)].append(name)
        self.start, self.code = min(self.names), b""
        self.hit = set[int]()

    def set_breakpoints(self, pid: int) -> None:
        # A sandbox runs a copy of the executable, which has no path.
        if Path(f"/proc/{pid}/exe").stat().st_size != self.size:
            return
        with Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as memory:
            self.code = os.pread(memory.fileno(), max(self.names) + 1 - self.start, self.start)
            marked = bytearray(self.code)
            for address in self.names.keys() - self.hit:
                marked[address - self.start] = BREAKPOINT
            os.pwrite(memory.fileno(), marked, self.start)

    def lift_breakpoint(self, pid: int) -> bool:
        address = ptrace(PEEK_USER, pid, INSTRUCTION_POINTER, 0) - 1
        if address not in self.names:
            return False
        self.hit.add(address)
        with Path(f"/proc/{pid}/mem").open("r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), bytes([self.code[address - self.start]]), address)
        ptrace(POKE_USER, pid, INSTRUCTION_POINTER, address)
        return True

    def resume(self, pid: int, status: int) -> None:
        event, number = status >> 16, os.WSTOPSIG(status)
        # It may be killed at any moment.
        with suppress(OSError):
            if event == EVENT_EXEC:
                self.set_breakpoints(pid)
            if event or number == signal.SIGSTOP or (number == signal.SIGTRAP and self.lift_breakpoint(pid)):
                number = 0
        ptrace(CONTINUE, pid, 0, number)

    def run(self, command: list[str]) -> int:
        if not (first := os.fork()):
            ptrace(TRACE_ME, 0, 0, 0)
            os.kill(os.getpid(), signal.SIGSTOP)
            os.execvp(command[0], command)
        os.waitpid(first, 0)
        ptrace(SET_OPTIONS, first, 0, OPTIONS)
        ptrace(CONTINUE, first, 0, 0)
        code = 1
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, WAIT_FOR_THREADS)
                if os.WIFSTOPPED(status):
                    self.resume(pid, status)
                elif pid == first:
                    code = os.waitstatus_to_exitcode(status)
        return code


if __name__ == "__main__":
    output, executable, *command = sys.argv[1:]
    tracer = Tracer(Path(executable))
    code = tracer.run(command)
    with Path(output).open("a") as file:
        file.writelines(f"{name}\n" for address in tracer.hit for name in tracer.names[address])
    sys.exit(code)
