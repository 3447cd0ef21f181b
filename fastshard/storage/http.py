"""Objects behind http:// and https://."""

from __future__ import annotations

import contextlib
import functools
import re
import ssl
import string
from collections.abc import Iterator, Mapping
from http.client import HTTPException
from typing import Any
from urllib.parse import quote, urljoin, urlsplit

from urllib3 import HTTPHeaderDict, exceptions

from fastshard.errors import redacted
from fastshard.storage.connections import basic_auth, host_of, release, send
from fastshard.storage.quotas import announced_wait, note_quotas
from fastshard.storage.ranges import END, Body, Remote, Version
from fastshard.storage.retry import (
    Cancel,
    Transient,
    Unreachable,
    answered,
    origin_of,
    retried,
    status_error,
    translating,
    without_queries,
)

CONNECT_SECONDS, STALL_SECONDS = 10.0, 30.0
QUICK_SECONDS = 5.0  # for asking whether a cached copy is still good
_MAX_REDIRECTS = 10


class HttpObject(Remote):
    def __init__(self, url: str, storage_options: Mapping[str, Any] | None, address: str | None = None) -> None:
        super().__init__(url)
        self._address = address or url
        self._headers = (storage_options or {}).get("headers") or {}
        self._moved_to: str | None = None  # saves each part the redirect

    @contextlib.contextmanager
    def get(self, start: int, stop: int, cancel: Cancel) -> Iterator[Body]:
        wanted = {"Range": f"bytes={start}-{stop - 1 if stop < END else ''}"}
        moved_to, response = self._moved_to, None
        if moved_to:
            with contextlib.suppress(OSError):  # such addresses expire
                response, _ = self.ask("GET", wanted, cancel, at=moved_to)
        if response is None:
            response, address = self.ask("GET", wanted, cancel)
            self._moved_to = None if address == self._address else address
        with contextlib.ExitStack() as stack:
            stack.callback(release, response)
            stack.enter_context(cancel.by(response.shutdown))
            yield self._body(response, start)

    def _body(self, response: Any, start: int) -> Body:
        read = functools.partial(self._read, response)
        if response.status in (200, 203) and "Content-Range" not in response.headers:
            return Body(_version(response, _length(response)), 0, False, read)
        span = re.fullmatch(r"bytes[ =](?:(\d+)-\d+|\*)/(?:(\d+)|\*)", response.headers.get("Content-Range", ""))
        size = int(span[2]) if span and span[2] else None
        if response.status == 416:  # any validators are the error page's
            if start < (self.version.size or 0):
                raise self.changed()
            return Body(Version(size), start, True, lambda size: b"")
        if not span or not span[1] or int(span[1]) > start:
            raise OSError(
                f"{redacted(self.url)}: the server answered {response.status} without the bytes from {start:,} that "
                "were asked for. Check the server and any proxy."
            )
        return Body(_version(response, size), int(span[1]), True, read)

    def _read(self, response: Any, size: int) -> bytes:
        with translating(self._translate):
            return response.read(size, decode_content=False)

    def stat(self, cancel: Cancel, quick: bool = False) -> Version:
        try:
            response, _ = self.ask("HEAD", {}, cancel, quick=quick)
            release(response)
            if quick or _length(response):
                return _version(response, _length(response) or None)  # some servers say 0 to every HEAD
        except OSError as error:
            if isinstance(error, Transient) or (quick and isinstance(error, FileNotFoundError)):
                raise
        with self.get(0, 1, cancel) as body:  # a signature covers the method
            body.read(1)
            return body.version

    def document(self, address: str) -> tuple[bytes, Mapping[str, str]]:
        """The whole body and the headers of a small answer, through failures."""

        def attempt() -> tuple[bytes, Mapping[str, str]]:
            response, _ = self.ask("GET", {}, Cancel(), at=address)
            try:
                return b"".join(iter(lambda: self._read(response, 1 << 16), b"")), response.headers
            finally:
                release(response)

        return retried(self.url, attempt)

    def ask(
        self,
        method: str,
        headers: Mapping[str, str],
        cancel: Cancel,
        body: Any = None,
        at: str | None = None,
        quick: bool = False,
    ) -> tuple[Any, str]:
        """A good response, and the address that gave it after any redirects."""
        at = at or self._address
        timeout = (QUICK_SECONDS, QUICK_SECONDS) if quick else (CONNECT_SECONDS, STALL_SECONDS)
        for _ in range(_MAX_REDIRECTS):
            if hasattr(body, "seek"):
                body.seek(0)
            with translating(self._translate):
                sent = HTTPHeaderDict(self._credentials(at))
                sent.update({"Accept-Encoding": "identity", **headers})  # offsets count stored bytes
                response = send(method, urlsplit(at), cancel, timeout, headers=sent, body=body)
            answered.add(origin_of(self._address))
            note_quotas(origin_of(self.url), response.headers)
            if response.status < 300 or (response.status == 416 and "Range" in headers):
                return response, at
            release(response)
            # After a 303 the client is to GET, which would report an upload as done.
            if not (location := response.get_redirect_location()) or (response.status == 303 and body is not None):
                raise status_error(self.url, response.status, announced_wait(response.status, response.headers))
            at = urljoin(at, quote(location, string.punctuation, "latin-1"))  # http.client reads UTF-8 as that
            if not at.lower().startswith(("http://", "https://")):
                break
        raise OSError(f"{redacted(self.url)} redirects in a circle, or away from HTTP. Check the URL and the server.")

    def _credentials(self, address: str) -> dict[str, str]:
        """Any of the user's headers may be a secret, so none follows a redirect to another host or out of TLS."""
        first, now = urlsplit(self._address), urlsplit(address)
        if host_of(first).lower() != host_of(now).lower() or now.scheme not in (first.scheme, "https"):
            return basic_auth(now)
        given = {name.lower(): value for name, value in self._headers.items()}
        return basic_auth(first) | given

    def _translate(self, error: Exception) -> Exception:
        cause: Any = error
        while inner := cause.__cause__ or next((a for a in cause.args if isinstance(a, Exception)), None):
            cause = inner
        what = f"{type(cause).__name__}: {without_queries(cause)}"
        if isinstance(cause, ssl.SSLCertVerificationError):
            return OSError(f"{redacted(self.url)}: {what}. To trust a private authority, set SSL_CERT_FILE.")
        if isinstance(error, (ValueError, TypeError, AttributeError)):  # its text may quote a header
            return OSError(
                f"{redacted(self.url)} cannot be requested ({type(error).__name__}). Check the URL, any proxy "
                "variables, and that storage_options['headers'] maps names to strings without line breaks."
            )
        if not isinstance(error, (OSError, HTTPException, exceptions.HTTPError)):
            return error
        refused = (exceptions.ConnectTimeoutError, exceptions.ProxyError, exceptions.SSLError)
        return (Unreachable if isinstance(error, refused) and origin_of(self._address) not in answered else Transient)(
            what
        )


def _length(response: Any) -> int | None:
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() and not response.chunked else None


def _version(response: Any, size: int | None) -> Version:
    tag = response.headers.get("ETag", "").removeprefix("W/")
    return Version.of(size, tag, response.headers.get("Last-Modified"))


def request(
    method: str,
    url: str,
    storage_options: Mapping[str, Any] | None,
    body: Any = None,
    headers: Mapping[str, str] | None = None,
) -> Any:
    """Repeats a request until it succeeds, and returns the closed response. `body` is bytes, or a file sent whole."""
    remote = HttpObject(url, storage_options)
    response, _ = retried(url, lambda: remote.ask(method, headers or {}, Cancel(), body))
    release(response)
    return response
