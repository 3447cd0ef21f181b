"""Servers on loopback: nginx, moto's S3, the benchmark's mock clouds, and one that misbehaves on demand."""

import contextlib
import hashlib
import http.server
import importlib.util
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import pytest

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

# By its path, since the tests also run against installed packages, without the repository on sys.path.
_spec = importlib.util.spec_from_file_location("clouds", Path(__file__).parent.parent / "benchmarks" / "clouds.py")
clouds = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(clouds)


class Request(NamedTuple):
    method: str
    path: str  # with the query
    status: int
    sent: int  # bytes of the body


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _running(command, port, log):
    with open(log, "wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            while True:
                assert process.poll() is None, Path(log).read_text()
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            yield
        finally:
            process.kill()


_NGINX = """
daemon off; master_process off; pid {home}/pid; error_log stderr;
events {{ worker_connections 512; }}
http {{
    log_format plain '$request_method $request_uri $status $body_bytes_sent';
    access_log {home}/access.log plain;
    client_body_temp_path {home}/body; proxy_temp_path {home}/proxy; fastcgi_temp_path {home}/fastcgi;
    uwsgi_temp_path {home}/uwsgi; scgi_temp_path {home}/scgi;
    sendfile on; client_max_body_size 0;
    server {{
        listen 127.0.0.1:{port}; root {root};
        dav_methods PUT DELETE; create_full_put_path on;
        location = /.sync {{ access_log off; return 204; }}
    }}
}}
"""


class Nginx:
    """Serves the folder `root` at `url`, and takes PUT."""

    def __init__(self, home):
        self.root, self._log, self.port = home / "root", home / "access.log", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.root.mkdir()

    def requests(self):
        """The finished requests since the start, or since `forget()`."""
        _direct.open(f"{self.url}/.sync").close()  # nginx has one thread, so it has logged all that it sent before
        lines = map(str.split, self._log.read_text().splitlines())
        return [Request(method, path, int(status), int(sent)) for method, path, status, sent in lines]

    def forget(self):
        self.requests()
        os.truncate(self._log, 0)


@contextlib.contextmanager
def run_nginx(home):
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("needs nginx: apt-get install nginx")
    server = Nginx(home)
    (home / "nginx.conf").write_text(_NGINX.format(home=home, root=server.root, port=server.port))
    with _running([program, "-p", home, "-c", home / "nginx.conf"], server.port, home / "error.log"):
        yield server


class S3:
    """A new, empty `bucket` (an s3:// URL), the `options` that reach it, and a file system `fs` for setting it up."""

    def __init__(self, endpoint):
        import fsspec

        self.options = {"key": "dummy", "secret": "dummy-secret", "endpoint_url": endpoint}
        self.bucket = f"s3://bucket-{os.urandom(4).hex()}"
        self.fs = fsspec.filesystem("s3", use_listings_cache=False, **self.options)
        self.fs.mkdir(self.bucket)


@contextlib.contextmanager
def run_s3(home):
    """Yields the endpoint."""
    if not all(map(importlib.util.find_spec, ["s3fs", "moto", "flask_cors"])):
        pytest.skip("needs an S3 server and client: pip install 'moto[s3]' flask flask-cors s3fs")
    port = free_port()
    with _running([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)], port, home / "log"):
        yield f"http://127.0.0.1:{port}"


class Faulty(http.server.ThreadingHTTPServer):
    """Serves the folder `root` at `url`. Each request takes the next fault from `script`, or else `always`.

    A fault is a dictionary with any of these keys:

    status=429      answer with this error
    headers={...}   add or replace headers, such as Retry-After or Location; None removes one
    drop=1000       close the connection after this many bytes of the body; at -1, before the headers
    stall=1000      fall silent there instead, until the client leaves
    ranges=False    ignore Range
    chunked=True    send no Content-Length
    auth="Bearer x" answer 401 unless this is the Authorization header
    before=function call it first, say to change the file
    """

    request_queue_size = 128

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.url = root, f"http://127.0.0.1:{self.server_port}"
        self.script, self.always = [], {}
        self.log, self.headers = [], []  # a Request, and its headers, for each request that has arrived

    def requests(self):
        return list(self.log)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, client_address)


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def _answer(self):
        try:
            fault = self.server.script.pop(0)
        except IndexError:
            fault = self.server.always
        fault.get("before", bool)()
        status, headers, body = self._content(fault)
        headers |= {"Transfer-Encoding": "chunked"} if fault.get("chunked") else {"Content-Length": len(body)}
        cut = fault.get("drop", fault.get("stall"))
        body = b"" if self.command == "HEAD" else body[: None if cut is None else max(cut, 0)]
        self.server.log.append(Request(self.command, self.path, status, len(body)))
        self.server.headers.append(self.headers)
        if cut != -1:
            self.send_response(status)
            for name, value in (headers | fault.get("headers", {})).items():
                if value is not None:
                    self.send_header(name, value)
            self.end_headers()
            if fault.get("chunked") and self.command != "HEAD":
                body = (b"%x\r\n%s\r\n" % (len(body), body) if body else b"") + (b"0\r\n\r\n" if cut is None else b"")
            self.wfile.write(body)
        if "stall" in fault:
            self.rfile.read(1)
        self.close_connection |= cut is not None

    do_GET = do_HEAD = do_PUT = _answer

    def _content(self, fault):
        path = self.server.root / unquote(urlsplit(self.path).path).lstrip("/")
        upload = self._upload()
        if "status" in fault:
            return fault["status"], {}, b"scripted"
        if "auth" in fault and self.headers["Authorization"] != fault["auth"]:
            return 401, {}, b"who?"
        if self.command == "PUT":
            if upload is not None and not {"drop", "stall"} & set(fault):
                path.write_bytes(upload)
            return 201, {}, b""
        if not path.is_file():
            return 404, {}, b"missing"
        data = path.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        if not wanted or not fault.get("ranges", True):
            return 200, headers, data
        start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return 416, {"Content-Range": f"bytes */{len(data)}"}, b""
        return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]

    def _upload(self):
        """The request's body, or None if it was cut."""
        if self.headers["Transfer-Encoding"] != "chunked":
            size = int(self.headers["Content-Length"] or 0)
            return data if len(data := self.rfile.read(size)) == size else None
        pieces = []
        while line := self.rfile.readline():
            pieces.append(self.rfile.read(int(line, 16) + 2)[:-2])
            if int(line, 16) == 0:
                return b"".join(pieces)
        return None


@contextlib.contextmanager
def run_faulty(root):
    with Faulty(root) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
