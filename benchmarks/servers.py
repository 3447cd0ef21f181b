"""The loopback servers of the `streams` workloads: nginx, and one that acts like a distant object store."""

import os
import re
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import formatdate
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal

Server = Literal["nginx", "distant"]

LATENCY = 0.05  # seconds before each answer
RATE = 10e6  # bytes a second on each connection
STEP = 1 << 18
ACCESS_LOG = "access.log"

NGINX = """
daemon off; master_process off; pid nginx.pid; error_log stderr;
events {{ worker_connections 1024; }}
http {{
    log_format plain '$request_method $uri $status';
    access_log {log} plain;
    client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
    sendfile on; log_not_found off;
    server {{ listen 127.0.0.1:{port}; root "{root}"; }}
}}
"""


def missing(server: Server | None, contenders: list[str]) -> str | None:
    """Return the program that these contenders lack for reading from `server`."""
    if server == "nginx" and not _find_nginx():
        return "nginx"
    return "curl" if server and "webdataset" in contenders and not shutil.which("curl") else None


@contextmanager
def serving(server: Server | None, root: str, scratch: str) -> Iterator[str]:
    """Yield the URL of the folder `root`, or "" without a server."""
    if server is None:
        yield ""
        return
    with _nginx(root, scratch) if server == "nginx" else _distant(root) as port:
        yield f"http://127.0.0.1:{port}"


def data_requests(scratch: str) -> int:
    """Count the requests that nginx has answered with some of a shard."""
    return len(re.findall(r"^GET \S+\.tar 20[06]$", Path(scratch, ACCESS_LOG).read_text(), re.MULTILINE))


def _find_nginx() -> str | None:
    return shutil.which("nginx") or shutil.which("/usr/sbin/nginx")


@contextmanager
def _nginx(root: str, scratch: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path(scratch, "nginx.conf").write_text(NGINX.format(log=ACCESS_LOG, port=port, root=root))
    with subprocess.Popen([_find_nginx(), "-p", scratch, "-c", "nginx.conf"], stdin=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.01)
            else:
                raise RuntimeError(f"nginx exited with status {process.returncode}")
            yield port
        finally:
            process.kill()


@contextmanager
def _distant(root: str) -> Iterator[int]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Distant, Path(root))) as server:
        server.socket.listen(1024)
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


class _Distant(BaseHTTPRequestHandler):
    """Keeps connections alive, honours Range, and spends its time asleep or in sendfile."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, root: Path, *arguments: object) -> None:
        self.root = root
        with suppress(ConnectionError):  # a client may leave at any time
            super().__init__(*arguments)

    def log_message(self, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        time.sleep(LATENCY)
        path = self.root / os.path.basename(self.path)
        if not path.is_file():
            return self._answer(404, 0)
        size, changed = path.stat().st_size, path.stat().st_mtime
        headers = {"Accept-Ranges": "bytes", "ETag": f'"{changed}"', "Last-Modified": formatdate(changed, usegmt=True)}
        start, stop = 0, size
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or ""):
            start, stop = int(wanted[1]), min(int(wanted[2] or size) + 1, size)
            if start >= stop:
                return self._answer(416, 0, {"Content-Range": f"bytes */{size}"})
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        self._answer(206 if wanted else 200, stop - start, headers)
        if self.command == "GET":
            self._send(path, start, stop)

    do_HEAD = do_GET

    def _answer(self, status: int, length: int, headers: dict[str, str] | None = None) -> None:
        self.send_response(status)
        for name, value in {"Content-Length": str(length), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()

    def _send(self, path: Path, start: int, stop: int) -> None:
        due = time.monotonic()
        with path.open("rb") as file:
            for offset in range(start, stop, STEP):
                count, now = min(STEP, stop - offset), time.monotonic()
                # Each piece is paid for before it goes, and a client that pauses earns no burst.
                due = max(due + count / RATE, now)
                time.sleep(due - now)
                self.connection.sendfile(file, offset, count)
