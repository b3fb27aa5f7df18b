"""An all-gather of a few bytes between hosts, over TCP, in log2(ranks) rounds.

gloo would do, but it hands each message from thread to thread, which takes longer than a call's whole check may.
"""

import os
import secrets
import select
import socket
import struct
import time
from weakref import WeakSet

_CONNECT_SECONDS = 10.0
_SPIN_SECONDS = 2e-4  # before a wait sleeps. Waking a core takes longer than the exchange itself.
_CHUNK = 8192  # bytes. It fits a socket's buffer, so ranks that all send before they receive do not block.
_TOKEN = 16  # bytes
_SIOCGIFADDR = 0x8915

_open: "WeakSet[Link]" = WeakSet()


class Link:
    """In round k a rank sends all that it knows to rank - 2^k, and hears from rank + 2^k (Bruck's algorithm).

    All ranks call `listen`, then `connect`, then `accept`. Each raises OSError if it fails.
    """

    def __init__(self, rank: int, size: int, timeout: float) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self._distances = [1 << k for k in range((size - 1).bit_length())]
        self.targets = [(rank - distance) % size for distance in self._distances]
        self._token = secrets.token_bytes(_TOKEN)  # only readers of the group's store can connect
        self._listeners: list[socket.socket] = []
        self._outgoing: list[socket.socket] = []
        self._incoming: dict[int, socket.socket] = {}
        _open.add(self)

    def listen(self) -> str:
        """What the others pass to `connect`."""
        host = _own_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listeners.append(socket.create_server((host, 0), family=family))
        return f"{host} {self._listeners[0].getsockname()[1]} {self._token.hex()}"

    def connect(self, addresses: list[str]) -> None:
        """To the `targets`."""
        for index, address in enumerate(addresses):
            host, port, token = address.split()
            self._outgoing.append(connection := socket.create_connection((host, int(port)), _CONNECT_SECONDS))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(bytes.fromhex(token) + bytes([index]))
            connection.setblocking(True)

    def accept(self) -> None:
        with self._listeners.pop() as listener:
            listener.settimeout(_CONNECT_SECONDS)
            while len(self._incoming) < len(self._distances):
                with listener.accept()[0] as connection:
                    connection.setblocking(True)
                    greeting = _receive(connection, _TOKEN + 1, _CONNECT_SECONDS)
                    if secrets.compare_digest(greeting[:_TOKEN], self._token):
                        self._incoming[greeting[_TOKEN]] = connection.dup()

    def all_gather(self, own: bytes) -> bytes:
        """The ranks' bytes end to end. All give as many."""
        if not self._outgoing:
            raise ConnectionError("an earlier exchange was cut short")
        known = own
        for index, distance in enumerate(self._distances):
            sent, parts = known[: (self.size - distance) * len(own)], [known]
            for start in range(0, len(sent), _CHUNK):
                chunk = sent[start : start + _CHUNK]
                self._outgoing[index].sendall(chunk)
                parts.append(_receive(self._incoming[index], len(chunk), self._timeout))
            known = b"".join(parts)
        first = (self.size - self.rank) * len(own)
        return known[first:] + known[:first]

    def close(self) -> None:
        for each in (*self._listeners, *self._outgoing, *self._incoming.values()):
            each.close()
        self._listeners, self._outgoing, self._incoming = [], [], {}

    __del__ = close


def _receive(connection: socket.socket, size: int, timeout: float) -> bytes:
    received, arrival = b"", select.poll()
    arrival.register(connection, select.POLLIN)
    spin_until = time.monotonic() + _SPIN_SECONDS
    while len(received) < size:
        spinning = time.monotonic() < spin_until
        if arrival.poll(0 if spinning else min(1e3 * timeout, 2**31 - 1)):
            if not (more := connection.recv(size - len(received))):
                raise ConnectionError("a peer closed its connection")
            received += more
        elif spinning:
            os.sched_yield()  # ranks may share a core
        else:
            raise TimeoutError("timed out")
    return received


def _own_address() -> str:
    """That of gloo's interface if one is named, or else the one on the route to the rendezvous."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        import fcntl  # not on every system

        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            request = struct.pack("256s", interface.split(",")[0].encode())
            return socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])
    try:
        host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # which sends nothing
            return probe.getsockname()[0]
    except OSError:
        return "127.0.0.1"


def _close_all() -> None:
    for link in list(_open):
        link.close()


os.register_at_fork(after_in_child=_close_all)  # or a data loader's workers would hide this rank's death
