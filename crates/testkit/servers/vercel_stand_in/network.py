"""A machine's network. Its whole outside world is the servers on the host's loopback.

Each of those that the policy allows gets a twin at the same address in the machine, which relays to it. No
server there has a name, so a policy's domains open nothing.
"""

import select
import socket
import struct
import threading
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, ip_network
from typing import Any

from . import kernel

Address = tuple[str, int]
NETLINK_SOCK_DIAG, SOCK_DIAG_BY_FAMILY, REQUEST_DUMP, TCP_LISTEN = 4, 20, 0x301, 10


@dataclass(frozen=True)
class Policy:
    mode: str = "allow-all"
    domains: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()

    def allows(self, host: str) -> bool:
        def within(subnets: tuple[str, ...]) -> bool:
            return any(IPv4Address(host) in ip_network(subnet, strict=False) for subnet in subnets)

        return self.mode == "allow-all" or (within(self.allowed) and not within(self.denied))

    def json(self) -> dict[str, Any]:
        lists = {"allowedDomains": self.domains, "allowedCIDRs": self.allowed, "deniedCIDRs": self.denied}
        return {"mode": self.mode, **{name: items for name, items in lists.items() if items}}


def loopback_servers() -> set[Address]:
    """Asks the kernel, which takes a hundredth of the time that reading /proc/net/tcp does."""
    query = struct.pack("4BI48x", socket.AF_INET, socket.IPPROTO_TCP, 0, 0, 1 << TCP_LISTEN)
    found: set[Address] = set()
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as link:
        link.send(struct.pack("IHH8x", 16 + len(query), SOCK_DIAG_BY_FAMILY, REQUEST_DUMP) + query)
        while True:
            reply, at = link.recv(1 << 16), 0
            while at < len(reply):
                length, kind = struct.unpack_from("IH", reply, at)
                if kind != SOCK_DIAG_BY_FAMILY:
                    return found
                port, host = struct.unpack_from("!H2x4s", reply, at + 20)
                if host[0] == 127:
                    found.add((socket.inet_ntoa(host), port))
                at += length


class Network:
    def __init__(self, init: int, policy: Policy) -> None:
        self._init, self._policy = init, policy
        self._lock = threading.Lock()
        self._seen: set[Address] = set()
        self._twins: dict[int, socket.socket] = {}
        self._relayed: set[socket.socket] = set()
        self._ready = select.epoll()
        self._closed = False
        threading.Thread(target=self._accept, daemon=True).start()

    def refresh(self) -> None:
        """Called before the machine is told anything, so that it can reach a server that was just started."""
        with self._lock:
            new = loopback_servers() - self._seen
            if self._closed or not new:
                return
            self._seen |= new
            with kernel.entered(self._init, "net"):
                for address in new:
                    if self._policy.allows(address[0]):
                        # The machine may have a server of its own there.
                        with suppress(OSError):
                            twin = socket.create_server(address, backlog=1024)
                            twin.setblocking(False)
                            self._twins[twin.fileno()] = twin
                            self._ready.register(twin, select.EPOLLIN)

    def enforce(self, policy: Policy) -> None:
        with self._lock:
            self._policy = policy
            self._seen.clear()
            for number, twin in list(self._twins.items()):
                if not policy.allows(twin.getsockname()[0]):
                    self._twins.pop(number).close()
            for inner in self._relayed:
                with suppress(OSError):
                    if not policy.allows(inner.getsockname()[0]):
                        inner.shutdown(socket.SHUT_RDWR)
        self.refresh()

    def close(self) -> None:
        self._closed = True
        self.enforce(Policy("deny-all"))

    def _accept(self) -> None:
        with self._ready:
            while not self._closed:
                for number, _ in self._ready.poll(1):
                    with self._lock, suppress(KeyError, OSError):
                        inner, _ = self._twins[number].accept()
                        self._relayed.add(inner)
                        threading.Thread(target=self._relay, args=[inner], daemon=True).start()

    def _relay(self, inner: socket.socket) -> None:
        with suppress(OSError), inner, socket.create_connection(inner.getsockname()) as outer:
            back = threading.Thread(target=pump, args=[outer, inner], daemon=True)
            back.start()
            pump(inner, outer)
            back.join()
        with self._lock:
            self._relayed.discard(inner)


def pump(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 17):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
