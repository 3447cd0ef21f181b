"""This process's HTTP connections: pooled, through the environment's proxies, and open to interruption."""

from __future__ import annotations

import collections
import contextlib
import functools
import http.client
import logging
import os
import socket
import ssl
import threading
import urllib.request
import weakref
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

import numpy as np
import urllib3

from fastshard.storage.forks import note_thread
from fastshard.storage.ranges import PIECE
from fastshard.storage.retry import Cancel, per_process, without_queries

_KEPT_CONNECTIONS = 64  # for each host
_spare: collections.deque[Any] = collections.deque(maxlen=64)
_sending = threading.local()  # has `cancel` while this thread is in `send`
_managers = per_process(dict[tuple[str | None, bool], urllib3.PoolManager])


class _Response(http.client.HTTPResponse):
    """Reads whole pieces into used buffers, since fresh pages cost more to fault in than to fill."""

    def _read_status(self) -> tuple[str, int, str]:
        version, status, reason = super()._read_status()  # type: ignore[misc]
        return version, 100 if 101 < status < 200 else status, reason  # http.client takes other 1xx for the answer

    def read(self, amt: int | None = None) -> Any:
        if amt != PIECE:
            return super().read(amt)
        try:
            buffer = _spare.pop()
        except IndexError:
            buffer = np.empty(PIECE, np.uint8)
        lent = buffer[:]  # lives as long as any view of the result
        weakref.finalize(lent, _spare.append, buffer).atexit = False
        view = lent.data
        return view[: self.readinto(view)]


class _Interruptible(urllib3.connection.HTTPConnection):
    response_class = _Response

    def getresponse(self) -> Any:
        with _sending.cancel.by(functools.partial(self.sock.shutdown, socket.SHUT_RDWR)):
            return super().getresponse()


class _InterruptibleTls(_Interruptible, urllib3.connection.HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Interruptible


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _InterruptibleTls


def _hide_queries(record: logging.LogRecord) -> bool:
    if hasattr(_sending, "cancel"):
        record.msg, record.args = without_queries(record.getMessage()), ()
    return True


for _name in ("connection", "connectionpool", "poolmanager", "response"):
    logging.getLogger(f"urllib3.{_name}").addFilter(_hide_queries)


def basic_auth(address: SplitResult, header: str = "basic_auth") -> dict[str, str]:
    """The header for the `user:password@` in `address`, if it has one."""
    if address.username is None:
        return {}
    login: dict[str, Any] = {header: f"{unquote(address.username)}:{unquote(address.password or '')}"}
    return urllib3.make_headers(**login)


def host_of(address: SplitResult) -> str:
    return address.netloc.rpartition("@")[2]


def _variable(name: str) -> str | None:
    """Not urllib's getproxies, which walks the whole environment for each request."""
    return os.environ.get(name, os.environ.get(name.upper()))


def _manager(address: SplitResult) -> urllib3.PoolManager:
    proxy = _variable(f"{address.scheme}_proxy") or _variable("all_proxy")
    if proxy and urllib.request.proxy_bypass(host_of(address)):
        proxy = None
    key = proxy, address.scheme == "https"
    if (manager := _managers().get(key)) is not None:
        return manager
    # One context for all connections, since loading the certificates takes longer than a handshake.
    options: dict[str, Any] = {"ssl_context": ssl.create_default_context()} if key[1] else {}
    options |= {"num_pools": 32, "maxsize": _KEPT_CONNECTIONS}
    if proxy:
        via = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        login = basic_auth(via, "proxy_basic_auth")
        manager = urllib3.ProxyManager(f"{via.scheme}://{host_of(via)}", proxy_headers=login, **options)
    else:
        manager = urllib3.PoolManager(**options)
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return _managers().setdefault(key, manager)


def send(method: str, address: SplitResult, cancel: Cancel, timeout: tuple[float, float], **options: Any) -> Any:
    """One request, with no retry or redirect. The body is left unread and is never decoded."""
    note_thread()
    _sending.cancel = cancel
    try:
        return _manager(address).urlopen(
            method,
            urllib3.util.parse_url(address._replace(netloc=host_of(address), fragment="").geturl()).url,
            timeout=urllib3.Timeout(connect=timeout[0], read=timeout[1]),
            retries=False,
            redirect=False,
            preload_content=False,
            decode_content=False,
            **options,
        )
    finally:
        del _sending.cancel


def release(response: Any) -> None:
    """Keeps the connection if nothing of the body is left, and closes it otherwise."""
    if response.length_remaining == 0:
        with contextlib.suppress(OSError, urllib3.exceptions.HTTPError):
            response.read()
    response.close()
    response.release_conn()


def hang_up() -> None:
    """Closes the idle connections. Closing their pools would fail the requests that other threads are starting."""
    note_thread()
    _spare.clear()
    for manager in list(_managers().values()):
        for pool in filter(None, map(manager.pools.get, manager.pools.keys())):
            idle: Any = pool.pool
            with idle.mutex:
                for connection in filter(None, idle.queue):
                    connection.close()
