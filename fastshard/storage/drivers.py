"""fsspec's drivers: one client for each process, and their errors in our terms.

A forked child must neither use nor free a client of its parent's: it shares that one's sockets and event queue, but has
none of its threads. So every client stays referenced, and a child makes its own.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import importlib
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fastshard.errors import redacted
from fastshard.storage.forks import note_thread
from fastshard.storage.retry import (
    Transient,
    Unreachable,
    answered,
    origin_of,
    per_process,
    retried,
    status_error,
    translating,
    without_queries,
)
from fastshard.storage.schemes import scheme_of

Options = Mapping[str, Any] | None

_SCHEMES = {"s3fs": "s3 s3a", "gcsfs": "gs gcs", "adlfs": "az abfs abfss", "huggingface_hub": "hf"}
_PACKAGES = {scheme: package for package, schemes in _SCHEMES.items() for scheme in schemes.split()}
_S3_CONNECTIONS = 32  # botocore's default is 10
_REMEDIES = {
    "ExpiredToken": "Renew the session, or use a profile or role that renews itself.",
    "RequestTimeTooSkewed": "Set this machine's clock.",
    "InvalidObjectState": "Restore the object from its archive tier.",
    "BlobArchived": "Restore the object from its archive tier.",
}
_MISTAKES = ValueError, TypeError, LookupError, AttributeError, ImportError, NotImplementedError, IsADirectoryError
_clients = per_process(dict[object, Any])


def _forget_event_loop() -> None:
    """Older releases of fsspec keep it in a forked child, where no thread runs it, so that every call hangs."""
    if reset := getattr(sys.modules.get("fsspec.asyn"), "reset_lock", None):
        reset()


os.register_at_fork(after_in_child=_forget_event_loop)


def package_of(url: str) -> str | None:
    return _PACKAGES.get(scheme_of(url) or "")


def driver_of(url: str) -> Any:
    """The class of the file system. It imports that, and contacts nobody."""
    import fsspec

    scheme = scheme_of(url) or ""
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise ValueError(
            f"cannot open {redacted(url)}: no reader for {scheme!r}. Use a command, as in 'pipe:aws s3 cp URL -', "
            "or add one to fastshard.gopen_schemes."
        ) from None
    except ImportError as error:
        remedy = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else error
        raise ImportError(f"{scheme}:// needs a package that is not installed: {remedy}") from None
    if kind.__module__.startswith("gcsfs."):
        # Its default class also speaks gRPC, whose state is global: once anyone has used it, no forked child can.
        return importlib.import_module("gcsfs.core").GCSFileSystem
    return kind


def filesystem(url: str, storage_options: Options) -> tuple[Any, str]:
    """The file system of `url` for this process, and the path in it. "headers" is for HTTP, and is left out."""
    kind = driver_of(url)
    # Not url_to_fs, which takes "::" as a chain of file systems and would let a listing name local files.
    options = kind._get_kwargs_from_urls(url) | dict(storage_options or {})
    options.pop("headers", None)
    if package_of(url) == "s3fs":
        options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS, **(options.get("config_kwargs") or {})}
    with driver_errors(url, storage_options):
        fs = kind(**options)
        _clients()[fs._fs_token] = fs
        if fs.async_impl:
            note_thread(importlib.import_module("fsspec.asyn").iothread[0])
        return fs, kind._strip_protocol(url)


def find(pattern: str, storage_options: Options) -> dict[str, int | None]:
    """The URLs and sizes of the files that match a glob, or that lie in a folder."""
    fs, path = retried(pattern, lambda: filesystem(pattern, storage_options))

    def attempt() -> dict[str, int | None]:
        with driver_errors(pattern, storage_options):
            fs.invalidate_cache()
            found = fs.glob(path if glob.has_magic(path) else f"{path.rstrip('/')}/*", detail=True)
        return {name: info.get("size") for name, info in found.items() if info["type"] != "directory"}

    # What stands before the path, such as a host or an account, is not in the names that come back.
    bare, path = pattern.rstrip("/"), path.rstrip("/")
    prefix = bare.removesuffix(path.lstrip("/")) if bare.endswith(path.lstrip("/")) else None
    sizes = retried(pattern, attempt)
    return {prefix + name.lstrip("/") if prefix else _beside_bucket(pattern, name): sizes[name] for name in sizes}


def _beside_bucket(pattern: str, name: str) -> str:
    """For `abfs://container@account/...`, whose files are named `container/...`."""
    scheme, _, rest = pattern.partition("://")
    host, (bucket, _, key) = rest.partition("/")[0], name.partition("/")
    return f"{scheme}://{host if host.startswith(bucket + '@') else bucket}/{key}"


class Refusal(NamedTuple):
    """A store's answer, in its own words."""

    status: int
    code: str = ""
    message: str = ""


def refusal_in(error: BaseException, url: str) -> Refusal | None:
    for link in _chain(error):
        if isinstance(answer := getattr(link, "response", None), dict) and "ResponseMetadata" in answer:  # botocore
            said = answer.get("Error", {})
            code = "" if (code := said.get("Code") or "").isdecimal() else code
            return Refusal(answer["ResponseMetadata"].get("HTTPStatusCode", 400), code, said.get("Message") or "")
        for status in (getattr(link, key, None) for key in ("status_code", "status", "code")):
            if isinstance(status, int) and status >= 400:
                code = getattr(link, "error_code", None) or ""
                return Refusal(status, getattr(code, "value", code), str(getattr(link, "message", "")).split("\n")[0])
    if isinstance(error, FileNotFoundError):
        return Refusal(404)
    bare = package_of(url) == "gcsfs" and type(error) is OSError and error.errno is None  # how it reports a 403
    return Refusal(403, "", " ".join(str(error).split())) if bare or isinstance(error, PermissionError) else None


def driver_errors(url: str, storage_options: Options) -> contextlib.AbstractContextManager[None]:
    def scrubbed(text: object) -> str:
        shown = without_queries(text)
        for secret in _strings(storage_options):
            shown = shown.replace(secret, "...")
        return shown

    def translate(error: Exception) -> Exception:
        name = type(error).__name__
        if (refusal := refusal_in(error, url)) is not None:
            answered.add(origin_of(url))
            said = scrubbed(": ".join(filter(None, refusal[1:]))).rstrip(".")
            if refusal.code == "RequestTimeout":  # S3 gives it status 400
                return Transient(said)
            if refusal.code in _REMEDIES:
                return PermissionError(f"{redacted(url)}: {said}. {_REMEDIES[refusal.code]}")
            return status_error(url, refusal.status, said=said)
        what = f"{name}: {scrubbed(error)}"
        if "Credential" in name or "Authentication" in name:
            return PermissionError(f"{redacted(url)}: {what}. Give credentials, or anon=True, in storage_options.")
        if isinstance(error, _MISTAKES) or name == "ParamValidationError" or getattr(error, "errno", 0) == errno.EINVAL:
            return OSError(f"{redacted(url)}: {what}. Check the URL and storage_options.")
        refused = any(map(_never_connected, _chain(error)))
        return (Unreachable if refused and origin_of(url) not in answered else Transient)(what)

    note_thread()
    return translating(translate)


def _never_connected(error: BaseException) -> bool:
    # aiohttp's error, by name: not every driver brings aiohttp.
    by_aiohttp = any(kind.__name__ == "ClientConnectorError" for kind in type(error).__mro__)
    return by_aiohttp or isinstance(error, (ConnectionRefusedError, socket.gaierror))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Drivers wrap the errors of their clients."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or getattr(error, "inner_exception", None) or _first_cause(error)


def _first_cause(error: BaseException) -> BaseException | None:
    """botocore keeps it among its keywords. Not `__context__`, which may be an error that the caller is handling."""
    cause = getattr(error, "kwargs", {}).get("error")
    return cause if isinstance(cause, BaseException) else None


def _strings(options: Any) -> Iterator[str]:
    """The values that may be secrets."""
    for key, value in options.items() if isinstance(options, Mapping) else ():
        if isinstance(value, str) and len(value) > 3 and "endpoint" not in str(key) and value != "anon":
            yield value
        yield from _strings(value)
