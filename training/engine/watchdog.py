"""Ends this process when another rank dies or hangs, and names it. A rank in a collective could do neither.

Every rank holds a connection to rank 0. The kernel closes it when a process ends, and probes it in case a whole
machine is gone. Unlike a heartbeat, that cannot mistake a busy rank for a dead one. Ranks also say when they have long
been waiting, so the one that hangs is the one that has not said so.
"""

import math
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

from training.engine.stall import Progress, Stall
from training.errors import RankLostError
from training.launcher import LOOPBACK

TIME_TO_START = timedelta(minutes=30)
_AT_WORK = Progress.MOVING.value
_AT_REST = b"r"
_VERDICT = b"v"  # from rank 0, and its text follows
_SECONDS_BETWEEN_LOOKS = 0.5
_SECONDS_FOR_A_VERDICT = 10
_SECONDS_TO_LEAVE_IN_ORDER = 12  # longer than a rank waits before it reports a fault of its own
_SECONDS_FOR_A_GREETING = 10
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 5}  # a silent machine counts as gone after 35 s


class Watchdog:
    def __init__(self, store: distributed.Store, rank: int, size: int, host: str, on_loopback: bool) -> None:
        self.patience = math.inf  # the seconds that a rank may wait in one collective
        self._rank = rank
        self._peers = _accept_all(store, size, on_loopback) if rank == 0 else {_connect(store, rank, host): 0}
        self._states = dict.fromkeys(self._peers.values(), _AT_WORK) | {rank: _AT_REST}
        self._announcing = threading.RLock()
        self._announced = time.monotonic()
        self._worker = 0  # the thread in `at_work`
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
        self._worker = threading.get_ident()
        self._announce(_AT_WORK)
        try:
            yield
        except RuntimeError:
            if self._lost.wait(timeout=1):  # a rank's end may reach a collective a moment before it reaches us
                raise RankLostError(self._message) from None
            raise
        finally:
            self._depth -= 1
        # Not after an error: the others may be waiting for this rank, and must learn of its end.
        self._announce(_AT_WORK if self._depth else _AT_REST)

    def _announce(self, state: bytes) -> None:
        with self._announcing:
            self._states[self._rank] = state
            self._announced = time.monotonic()
            self._send(state)

    def _send(self, content: bytes) -> None:
        for connection in self._peers:
            with suppress(OSError):
                connection.sendall(content)

    def _watch(self) -> None:
        selector = selectors.DefaultSelector()
        stall = Stall()
        for connection in self._peers:
            selector.register(connection, selectors.EVENT_READ)
        while selector.get_map():
            for key, _ in selector.select(_SECONDS_BETWEEN_LOOKS):
                assert isinstance(key.fileobj, socket.socket)
                rank = self._peers[key.fileobj]
                state = _read(key.fileobj, 1)
                if state == _VERDICT:
                    return self._give_up(_read(key.fileobj, 1024).decode())
                if state:
                    self._states[rank] = state
                elif self._states[rank] == _AT_REST:
                    selector.unregister(key.fileobj)
                else:
                    return self._give_up(f"Rank {rank} has stopped")
            progress = stall.progress(self._worker, self.patience).value
            with self._announcing:
                if self._states[self._rank] not in (_AT_REST, progress):
                    self._announce(progress)
            if fault := self._hang():
                return self._give_up(fault)

    def _hang(self) -> str | None:
        """Rank 0 hears from all, so it decides. If it does not, it is the one."""
        stuck = Progress.STUCK.value
        if self._rank:
            is_overdue = (
                self._states[self._rank] == stuck and time.monotonic() > self._announced + _SECONDS_FOR_A_VERDICT
            )
            late = [0] if is_overdue else None
        elif stuck in self._states.values():
            late = sorted(rank for rank, state in self._states.items() if state not in (stuck, Progress.WAITING.value))
        else:
            late = None
        if late is None:
            return None
        wait = f"waiting for {self.patience / 60:.4g} minutes"
        if not late:
            return f"All ranks have been {wait} for each other, perhaps for a fault of the network"
        others = f", as do {len(late) - 1} more," if late[1:] else ""
        return f"Rank {late[0]} hangs{others} and has kept the others {wait}"

    def _give_up(self, fault: str) -> None:
        self._message = f"{fault}, so this rank stops. --resume goes on from the last checkpoint."
        self._lost.set()
        with self._announcing:
            if self._rank == 0:
                self._send(_VERDICT + fault.encode())
            for connection in self._peers:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        time.sleep(_SECONDS_TO_LEAVE_IN_ORDER)
        while self._states[self._rank] == _AT_REST:
            time.sleep(1)
        with suppress(OSError):
            print(f"error: {self._message}", file=sys.stderr, flush=True)
        os._exit(1)


def _read(connection: socket.socket, count: int) -> bytes:
    """Fewer only where the connection ends."""
    with suppress(OSError):
        return connection.recv(count, socket.MSG_WAITALL)
    return b""


def _accept_all(store: distributed.Store, size: int, on_loopback: bool) -> dict[socket.socket, int]:
    both_families = not on_loopback and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both_families else socket.AF_INET
    address = (LOOPBACK if on_loopback else "", 0)
    token = secrets.token_hex(16).encode()
    peers: dict[socket.socket, int] = {}
    with socket.create_server(address, family=family, backlog=size, dualstack_ipv6=both_families) as server:
        server.settimeout(TIME_TO_START.total_seconds())
        store.set("watchdog", f"{server.getsockname()[1]} {token.decode()}")
        while len(peers) < size - 1:
            connection, _ = server.accept()
            connection.settimeout(_SECONDS_FOR_A_GREETING)
            greeting = _read(connection, len(token) + 4)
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
