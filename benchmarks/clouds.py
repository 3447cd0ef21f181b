"""Loopback mocks of S3, Google Cloud Storage, Azure Blob Storage and the Hugging Face Hub, for reading and listing.

They follow the services' documents, far enough for the real client libraries. The tests use them too.
"""

import json
import math
import re
import socket
import ssl
import subprocess
import sys
import threading
import time
from base64 import b64encode
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit
from xml.sax.saxutils import escape

# Keeps the clients from metadata servers and from sending telemetry.
ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
    "GCSFS_NO_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1",
}
PAGE = 1000
DATE = "Mon, 01 Jan 2024 00:00:00 GMT"
Answer = tuple[int, dict[str, object], bytes]


class Cloud(ThreadingHTTPServer):
    """Serves `files`, by name, as the folder `url`, which `options` reach. `requests` counts them by kind."""

    request_queue_size = 1024
    daemon_threads = False  # so that closing waits for them
    url: str
    options: dict[str, object]

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.endpoint, self._tls = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}", tls
        self.files: dict[str, bytes] = {}
        self.refusal: tuple[int, str, str] | None = None  # a status, code and message for every request
        self.may_list = True
        self.requests: Counter[str] = Counter()
        self.lock = threading.Lock()
        self._connections: set[socket.socket] = set()

    def finish_request(self, request, client_address) -> None:
        with self._tls.wrap_socket(request, server_side=True) if self._tls else request as connection:
            self._connections.add(connection)
            try:
                super().finish_request(connection, client_address)
            finally:
                self._connections.remove(connection)

    def server_close(self) -> None:
        for connection in self._connections.copy():  # clients keep them open
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def handle_error(self, request, client_address) -> None:
        if not isinstance(sys.exc_info()[1], OSError):  # a client may leave at any time
            super().handle_error(request, client_address)

    def count(self, kind: str) -> None:
        with self.lock:
            self.requests[kind] += 1

    def answer(self, request: "_Handler", path: str, query: dict[str, str]) -> Answer:
        raise NotImplementedError

    def error(self, status: int, code: str, message: str = "") -> Answer:
        _, headers, body = _xml(f"<Error><Code>{code}</Code><Message>{message or code}</Message></Error>")
        return status, headers | {"x-ms-error-code": code}, body

    def version(self, name: str) -> int:
        return abs(hash(self.files[name]))

    def content(self, request: "_Handler", name: str, missing: str, **headers: object) -> Answer:
        self.count("read" if request.command == "GET" else "stat")
        if (data := self.files.get(name)) is None:
            return self.error(404, missing)
        headers |= {"ETag": f'"{self.version(name)}"', "Last-Modified": DATE}
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["x-ms-range"] or request.headers["Range"] or "")
        if not span:
            return 200, headers, data
        start, stop = int(span[1]), min(int(span[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return self.error(416, "InvalidRange")
        return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]

    def page(self, prefix: str, delimited: object, marker: str | None) -> tuple[list[str], list[str], str]:
        """The files and the folders after `marker`, and the next marker."""
        self.count("list")
        names = {name for name in self.files if name.startswith(prefix)}
        if delimited:
            names = {prefix + "".join(name[len(prefix) :].partition("/")[:2]) for name in names}
        start = int(marker or 0)
        shown = sorted(names)[start : start + PAGE]
        more = str(start + PAGE) if start + PAGE < len(names) else ""
        return [name for name in shown if name[-1] != "/"], [name for name in shown if name[-1] == "/"], more


def _json(value: object, **headers: object) -> Answer:
    return 200, {"Content-Type": "application/json", **headers}, json.dumps(value).encode()


def _xml(text: str) -> Answer:
    return 200, {"Content-Type": "application/xml"}, f"<?xml version='1.0' encoding='utf-8'?>{text}".encode()


class S3(Cloud):
    url = "s3://bucket"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "key": "dummy", "secret": "dummy-secret"}

    def answer(self, request, path, query):
        if "list-type" not in query:
            return self.content(request, path.removeprefix("/bucket/"), "NoSuchKey")
        if not self.may_list:
            return self.error(403, "AccessDenied")
        files, folders, more = self.page(query["prefix"], query.get("delimiter"), query.get("continuation-token"))
        rows = [f"<Contents><Key>{escape(name)}</Key><Size>{len(self.files[name])}</Size></Contents>" for name in files]
        rows += [f"<CommonPrefixes><Prefix>{escape(name)}</Prefix></CommonPrefixes>" for name in folders]
        rows += [f"<IsTruncated>true</IsTruncated><NextContinuationToken>{more}</NextContinuationToken>"] * bool(more)
        return _xml(f"<ListBucketResult>{''.join(rows)}</ListBucketResult>")


class Google(Cloud):
    url = "gs://bucket"

    @property
    def options(self):
        return {"endpoint_url": self.endpoint, "token": "anon", "project": "dummy"}

    def error(self, status, code, message=""):
        return status, *_json({"error": {"code": status, "message": message or code}})[1:]

    def _described(self, name):
        return {"name": name, "size": str(len(self.files[name])), "generation": str(self.version(name))}

    def answer(self, request, path, query):
        name = path.partition("/b/bucket/o/")[2]
        if query.get("alt") == "media":
            generation = {"x-goog-generation": self.version(name)} if name in self.files else {}
            return self.content(request, name, "notFound", **generation)
        if name:
            self.count("stat")
            return _json(self._described(name)) if name in self.files else self.error(404, "notFound")
        if not self.may_list:
            return self.error(403, "forbidden")
        files, folders, more = self.page(query.get("prefix", ""), query.get("delimiter"), query.get("pageToken"))
        page = {"kind": "storage#objects", "items": list(map(self._described, files)), "prefixes": folders}
        return _json(page | ({"nextPageToken": more} if more else {}))


class Azure(Cloud):
    url = "az://bucket"

    @property
    def options(self):
        login = f"AccountName=account;AccountKey={b64encode(b'dummy').decode()}"
        return {"connection_string": f"{login};BlobEndpoint={self.endpoint}/account"}

    def answer(self, request, path, query):
        if query.get("restype") != "container":
            name = path.removeprefix("/account/bucket/")
            return self.content(request, name, "BlobNotFound", **{"x-ms-blob-type": "BlockBlob"})
        if "comp" not in query:
            return 200, {"ETag": '"0"', "Last-Modified": DATE}, b""
        if not self.may_list:
            return self.error(403, "AuthorizationPermissionMismatch")
        prefix = query.get("prefix", "")
        files, folders, more = self.page(prefix, query.get("delimiter"), query.get("marker"))
        rows = [f"<BlobPrefix><Name>{escape(name)}</Name></BlobPrefix>" for name in folders]
        for name in files:
            size = f"<Content-Length>{len(self.files[name])}</Content-Length><BlobType>BlockBlob</BlobType>"
            rows += [f"<Blob><Name>{escape(name)}</Name><Properties>{size}</Properties></Blob>"]
        return _xml(
            f"<EnumerationResults ContainerName='bucket'><Prefix>{escape(prefix)}</Prefix>"
            f"<Blobs>{''.join(rows)}</Blobs><NextMarker>{more}</NextMarker></EnumerationResults>"
        )


class Hub(Cloud):
    """Enforces the quotas of an anonymous user in fixed windows. Files come by a redirect, which has no quota."""

    url = "hf://datasets/owner/set"

    def __init__(self, tls: ssl.SSLContext | None) -> None:
        super().__init__(tls)
        self.quotas, self.window = {"api": 500, "resolvers": 3000}, 300.0
        self._used: Counter[str] = Counter()
        self._window_end = 0.0

    @property
    def options(self):
        return {"endpoint": self.endpoint}

    def answer(self, request, path, query):
        if path.startswith("/cdn/"):
            return self.content(request, path.removeprefix("/cdn/"), "missing")
        kind = "api" if path.startswith("/api/") else "resolvers"
        with self.lock:
            if (now := time.monotonic()) >= self._window_end:
                self._window_end, self._used = now + self.window, Counter()
            self._used[kind] += 1
            left = self.quotas[kind] - self._used[kind]
            limits = {
                "RateLimit": f'"{kind}";r={max(left, 0)};t={math.ceil(self._window_end - now)}',
                "RateLimit-Policy": f'"fixed window";"{kind}";q={self.quotas[kind]};w={self.window:.0f}',
            }
        self.count(kind if left >= 0 else "throttled")
        status, headers, body = self._allowed(path, query) if left >= 0 else self.error(429, "TooManyRequests")
        return status, headers | limits, body

    def _allowed(self, path: str, query: dict[str, str]) -> Answer:
        if (name := path.removeprefix("/datasets/owner/set/resolve/main/")) in self.files:
            return 302, {"Location": f"/cdn/{quote(name)}"}, b""
        if not self.may_list:
            return self.error(404, "missing")
        commit = f"{abs(hash(frozenset(self.files.items()))):040x}" if path.startswith("/api/") else ""
        if path.removesuffix("/revision/main") == "/api/datasets/owner/set":
            return _json({"id": "owner/set", "sha": commit})
        if tree := re.fullmatch(rf"/api/datasets/owner/set/tree/(?:main|{commit})(?:/(.+))?", path):
            flat = query.get("recursive", "").lower() != "true"
            files, folders, more = self.page(f"{tree[1]}/" if tree[1] else "", flat, query.get("cursor"))
            rows = [{"type": "directory", "path": name[:-1], "size": 0, "oid": "0"} for name in folders]
            rows += [{"type": "file", "path": name, "size": len(self.files[name]), "oid": "0"} for name in files]
            link = f'<{self.endpoint}{quote(path)}?{urlencode(query | {"cursor": more})}>; rel="next"'
            if rows:
                return _json(rows, **({"Link": link} if more else {}))
        return self.error(404, "EntryNotFound")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 20
    server: Cloud

    def log_message(self, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        cloud, address = self.server, urlsplit(self.path)
        query = dict(parse_qsl(address.query, keep_blank_values=True))
        status, headers, body = (
            cloud.error(*cloud.refusal) if cloud.refusal else cloud.answer(self, unquote(address.path), query)
        )
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


CLOUDS = {"s3": S3, "gs": Google, "az": Azure, "hf": Hub}


def certify(folder: Path) -> tuple[ssl.SSLContext, Path]:
    """Return a server's context for 127.0.0.1, and the certificate that clients must trust."""
    key, certificate = folder / "key", folder / "certificate"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate


@contextmanager
def running(scheme: str, tls: ssl.SSLContext | None = None) -> Iterator[Cloud]:
    with CLOUDS[scheme](tls) as cloud:
        threading.Thread(target=cloud.serve_forever, args=(0.01,)).start()
        try:
            yield cloud
        finally:
            cloud.shutdown()
