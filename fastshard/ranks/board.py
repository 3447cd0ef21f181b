"""Notes that ranks leave for each other in the process group's store. Nothing here is a collective call.

A store that has gone away, as it does when rank 0 has finished, makes every note absent and every post void.
"""

from __future__ import annotations

import datetime
import hashlib
import json
import os
import select
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from fastshard.ranks.place import Membership, has_group, membership
from fastshard.torch_private import default_store

_TIMEOUT = datetime.timedelta(seconds=10)
POLL_SECONDS = 0.01


def digest(value: Any) -> str:
    """A short name for a value, the same in every process."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


class Board:
    """Each rank has one note under a name."""

    def __init__(self, member: Membership, group: object) -> None:
        self.rank, self.world, self.group = member.rank, member.world, group
        self.gone, self.had_a_host = False, member.store is not None and member.store.host is not None
        self._member = member
        self._store: Any = None
        self._idle: socket.socket | None = None
        self._owners: dict[str, list[int]] = {}
        self._prefix = f"fastshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{member.world}/"

    def _connect(self) -> Any:
        # A connection of our own: the trainer may block in the group's, and a forked worker must not share it.
        address = self._member.store
        if address is not None and address.host is not None:
            # torch prints a stack trace for a request that fails, so an idle connection shows the store's end first.
            idle = socket.create_connection((address.host, address.port), _TIMEOUT.total_seconds())
            weakref.finalize(self, idle.close)
            self._idle = idle
            return dist.TCPStore(address.host, address.port, timeout=_TIMEOUT, wait_for_workers=False)
        if get_worker_info() is None:
            return default_store()
        if address is None or address.path is None:
            raise RuntimeError("a worker cannot reach this kind of store")
        return dist.FileStore(address.path)

    def _ask(self, request: Callable[[Any], Any]) -> Any:
        try:
            if self._idle is not None:
                (poll := select.poll()).register(self._idle, select.POLLIN)
                self.gone = self.gone or bool(poll.poll(0))
            if not self.gone:
                self._store = self._store or self._connect()
                return request(self._store)
        except (RuntimeError, OSError, ValueError):
            self.gone = True
        return None

    def post(self, name: str, note: Any) -> None:
        self._ask(lambda store: store.set(f"{self._prefix}{name}/{self.rank}", json.dumps([time.time(), note])))

    def read(self, name: str, ranks: Sequence[int], fresh: bool = False) -> list[Any]:
        """The ranks' notes, with None for those that are absent.

        `fresh` leaves out those older than this process: the store outlives an elastic change of members.
        """
        since = self._member.since if fresh else 0
        keys = [f"{self._prefix}{name}/{rank}" for rank in ranks]
        texts = self._ask(lambda store: store.multi_get(keys) if keys and store.check(keys) else None)
        if texts is not None:
            return [note if posted >= since else None for posted, note in map(json.loads, texts)]
        if len(ranks) < 2 or self.gone:
            return [None] * len(ranks)
        return self.read(name, ranks[: len(ranks) // 2], fresh) + self.read(name, ranks[len(ranks) // 2 :], fresh)

    def callsign(self, name: str, owner: int) -> str:
        """Tells apart the datasets of one `name`, which every rank begins to read in the same order."""
        owners = self._owners.setdefault(name, [])
        if owner not in owners:
            owners.append(owner)
        return f"{name}/{owners.index(owner)}"

    def known_callsign(self, name: str, owner: int) -> str | None:
        return self.callsign(name, owner) if owner in self._owners.get(name, ()) else None

    def withdraw(self, owner: int) -> None:
        """For a dataset that was only looked into, which perhaps no other rank did."""
        for owners in self._owners.values():
            if owners[-1:] == [owner]:
                owners.pop()

    def propose(self, name: str, value: int) -> None:
        """Offers rank 0's value for `agree`."""
        if self.rank == 0:
            self._ask(lambda store: store.set(f"{self._prefix}{name}/proposed", str(value)))

    def agree(self, name: str, own: int, patience: float) -> int | None:
        """One value for all ranks: rank 0's if it comes within `patience` seconds, else that of the first to ask."""
        proposed, agreed = (f"{self._prefix}{name}/{step}" for step in ("proposed", "agreed"))
        deadline = time.monotonic() + patience

        def decide(store: Any) -> int:
            value = str(own)
            while self.rank and not store.check([agreed]):
                if store.check([proposed]):
                    value = store.get(proposed).decode()
                    break
                if time.monotonic() >= deadline:
                    break
                time.sleep(POLL_SECONDS)
            return int(store.compare_set(agreed, "", value))

        return self._ask(decide)


_boards: dict[int, Board] = {}  # by process; an inherited one is kept, as closing it would disturb the parent's


def group_board() -> Board | None:
    """None unless this process, or the rank whose worker it is, has other ranks in its process group."""
    member = membership()
    if member.store is None or member.world == 1:
        return None
    group = id(dist.group.WORLD) if has_group() else None, member._replace(data_place=None)
    board = _boards.get(os.getpid())
    if board is None or board.group != group:
        board = _boards[os.getpid()] = Board(member, group)
    return board
