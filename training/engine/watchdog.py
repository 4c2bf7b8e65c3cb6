"""Ends this process when another rank dies. A rank that waits in a collective would never notice by itself.

Every rank holds a connection to rank 0. The kernel closes it when a process ends, and probes it in case a whole
machine is gone. Unlike a heartbeat, that cannot mistake a busy rank for a dead one.
"""

import os
import secrets
import selectors
import socket
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch.distributed as distributed

from training.errors import RankLostError

TIME_TO_START = timedelta(minutes=30)
_AT_WORK = b"w"
_AT_REST = b"r"
_SECONDS_TO_LEAVE_IN_ORDER = 12  # longer than a rank waits before it reports a fault of its own
_SECONDS_FOR_A_GREETING = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}  # a silent machine counts as gone after 35 s


class Watchdog:
    def __init__(self, store: distributed.Store, rank: int, size: int, host: str, on_loopback: bool) -> None:
        self._peers = _accept_all(store, size, on_loopback) if rank == 0 else {_connect(store, rank, host): 0}
        self._at_work = False
        self._depth = 0  # a pipeline's block holds those of its stages
        self._lost = threading.Event()
        self._message = ""
        for connection in self._peers:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                if hasattr(socket, option):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def at_work(self) -> Iterator[None]:
        """A rank may leave only outside this block."""
        self._depth += 1
        self._announce(at_work=True)
        try:
            yield
        except RuntimeError:
            if self._lost.wait(timeout=1):  # a rank's end may reach a collective a moment before it reaches us
                raise RankLostError(self._message) from None
            raise
        finally:
            self._depth -= 1
        # Not after an error: the others may be waiting for this rank, and must learn of its end.
        self._announce(at_work=self._depth > 0)

    def _announce(self, at_work: bool) -> None:
        self._at_work = at_work
        for connection in self._peers:
            with suppress(OSError):
                connection.sendall(_AT_WORK if at_work else _AT_REST)

    def _watch(self) -> None:
        selector = selectors.DefaultSelector()
        states = dict.fromkeys(self._peers, _AT_WORK)
        for connection in self._peers:
            selector.register(connection, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select():
                assert isinstance(key.fileobj, socket.socket)
                try:
                    state = key.fileobj.recv(1)
                except OSError:
                    state = b""
                if state:
                    states[key.fileobj] = state
                elif states[key.fileobj] == _AT_REST:
                    selector.unregister(key.fileobj)
                else:
                    return self._give_up(self._peers[key.fileobj])

    def _give_up(self, rank: int) -> None:
        who = f"Rank {rank}" if rank else "Another rank"  # rank 0 passes a loss on by closing its own connections
        self._message = f"{who} has stopped, so this one stops too. --resume goes on from the last checkpoint."
        self._lost.set()
        for connection in self._peers:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        time.sleep(_SECONDS_TO_LEAVE_IN_ORDER)
        while not self._at_work:
            time.sleep(1)
        with suppress(OSError):
            print(f"error: {self._message}", file=sys.stderr, flush=True)
        os._exit(1)


def _accept_all(store: distributed.Store, size: int, on_loopback: bool) -> dict[socket.socket, int]:
    both_families = not on_loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families else socket.AF_INET
    address = ("127.0.0.1" if on_loopback else "", 0)
    token = secrets.token_hex(16).encode()
    peers: dict[socket.socket, int] = {}
    with socket.create_server(address, family=family, backlog=size, dualstack_ipv6=both_families) as server:
        server.settimeout(TIME_TO_START.total_seconds())
        store.set("watchdog", f"{server.getsockname()[1]} {token.decode()}")
        while len(peers) < size - 1:
            connection, _ = server.accept()
            greeting = b""
            connection.settimeout(_SECONDS_FOR_A_GREETING)
            with suppress(OSError):
                greeting = connection.recv(len(token) + 4, socket.MSG_WAITALL)
            if greeting.startswith(token):
                connection.settimeout(None)
                peers[connection] = int.from_bytes(greeting[len(token) :])
            else:
                connection.close()
    return peers


def _connect(store: distributed.Store, rank: int, host: str) -> socket.socket:
    port, token = store.get("watchdog").split()
    connection = socket.create_connection((host, int(port)))
    connection.sendall(token + rank.to_bytes(4))
    return connection
