"""Objects behind fsspec: s3://, gs://, az://, hf:// and every other scheme that it knows."""

from __future__ import annotations

import contextlib
import errno
import functools
import glob
import io
from collections.abc import Iterator, Mapping
from typing import Any

from fastshard.errors import redacted
from fastshard.storage.ranges import Body, Remote, Version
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

Options = Mapping[str, Any] | None

_SCHEMES = {"s3fs": "s3 s3a", "gcsfs": "gs gcs", "adlfs": "az abfs abfss", "huggingface_hub": "hf"}
_DRIVERS = {scheme: package for package, schemes in _SCHEMES.items() for scheme in schemes.split()}
_TAGS = ("ETag", "generation", "etag", "blob_id")
_DATES = ("LastModified", "last_modified", "updated", "mtime", "modify", "created")
_S3_CONNECTIONS = 32  # botocore's default is 10


def _scheme(url: str) -> str:
    return url.partition("://")[0].lower()


def filesystem(url: str, storage_options: Options) -> tuple[Any, str]:
    """The file system of `url` for this process, and the path in it. "headers" is for HTTP, and is left out."""
    import fsspec

    scheme = _scheme(url)
    try:
        kind = fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise ValueError(
            f"cannot open {redacted(url)}: no reader for {scheme!r}. Use a command, as in 'pipe:aws s3 cp URL -', "
            "or add one to fastshard.gopen_schemes."
        ) from None
    except ImportError as error:
        remedy = f"pip install {_DRIVERS[scheme]}" if scheme in _DRIVERS else error
        raise ImportError(f"{scheme}:// needs a package that is not installed: {remedy}") from None
    # Not url_to_fs, which takes "::" as a chain of file systems and would let a listing name local files.
    options = kind._get_kwargs_from_urls(url) | dict(storage_options or {})
    options.pop("headers", None)
    if _DRIVERS.get(scheme) == "s3fs":
        options["config_kwargs"] = {"max_pool_connections": _S3_CONNECTIONS, **(options.get("config_kwargs") or {})}
    with _translating(url, storage_options):
        return kind(**options), kind._strip_protocol(url)


def open_object(url: str, storage_options: Options) -> Remote:
    fs, path = filesystem(url, storage_options)
    if _scheme(url) != "hf":
        return (_S3Object if _DRIVERS.get(_scheme(url)) == "s3fs" else _Object)(url, storage_options, fs, path)
    # Plain HTTP, since checking each part through the Hub's API would soon use up its rate limit.
    from huggingface_hub.utils import build_hf_headers

    from fastshard.storage.http import HttpObject

    with _translating(url, storage_options):
        headers = build_hf_headers(token=fs.token) | dict((storage_options or {}).get("headers") or {})
        return HttpObject(url, {"headers": headers}, fs.url(path))


def find(pattern: str, storage_options: Options) -> list[str]:
    """The URLs of the files that match a glob, or that lie in a folder."""
    fs, path = retried(pattern, lambda: filesystem(pattern, storage_options))

    def attempt() -> list[str]:
        with _translating(pattern, storage_options):
            fs.invalidate_cache()
            found = fs.glob(path if glob.has_magic(path) else f"{path.rstrip('/')}/*", detail=True)
        return [name for name, info in found.items() if info["type"] != "directory"]

    # What stands before the path, such as a host or an account, is not in the names that come back.
    bare, path = pattern.rstrip("/"), path.rstrip("/")
    prefix = bare.removesuffix(path.lstrip("/")) if bare.endswith(path.lstrip("/")) else None
    names = retried(pattern, attempt)
    return [prefix + name.lstrip("/") if prefix else _beside_bucket(pattern, name) for name in names]


def _beside_bucket(pattern: str, name: str) -> str:
    """For `abfs://container@account/...`, whose files are named `container/...`."""
    scheme, _, rest = pattern.partition("://")
    host, (bucket, _, key) = rest.partition("/")[0], name.partition("/")
    return f"{scheme}://{host if host.startswith(bucket + '@') else bucket}/{key}"


class _Object(Remote):
    largest_request = 8 << 20  # a request is held whole, and is repeated whole if it fails

    def __init__(self, url: str, storage_options: Options, fs: Any, path: str) -> None:
        super().__init__(url)
        self._fs, self._path = fs, path
        self._translating = functools.partial(_translating, url, storage_options)

    def _info(self) -> Mapping[str, Any]:
        for path in (self._path, self._fs._parent(self._path)):  # adlfs would answer from the folder's listing
            self._fs.invalidate_cache(path)
        return self._fs.info(self._path)

    def stat(self, cancel: Cancel, quick: bool = False) -> Version:
        with self._translating():
            info = self._info()
        answered.add(origin_of(self.url))
        if info["type"] == "directory":
            raise IsADirectoryError(f"{redacted(self.url)} is a folder. End its name with '/' to read its shards.")
        if info.get("contentEncoding") == "gzip":
            raise OSError(f"{redacted(self.url)} is served without ranges. Upload it without a Content-Encoding.")
        tag, date = (next((info[key] for key in keys if info.get(key)), None) for keys in (_TAGS, _DATES))
        return Version.of(info["size"], tag, date)

    @contextlib.contextmanager
    def get(self, start: int, stop: int, cancel: Cancel) -> Iterator[Body]:
        if self.version == Version():
            self.check(self.stat(cancel))
        stop = stop if self.version.size is None else min(stop, self.version.size)
        yield Body(self.version, start, True, io.BytesIO(self._read(start, stop, cancel) if start < stop else b"").read)

    def _read(self, start: int, stop: int, cancel: Cancel) -> bytes:
        with self._translating():
            data = self._fs.cat_file(self._path, start=start, end=stop)
        if len(data) > stop - start:
            raise OSError(f"the driver of {redacted(self.url)} ignores ranges. Read it through a 'pipe:' command.")
        self.check(self.stat(cancel))  # fsspec does not say which version the data came from
        return data


class _S3Object(_Object):
    """An open file of s3fs sends If-Match, which saves asking after each part."""

    _file: Any = None

    def _info(self) -> Mapping[str, Any]:
        self._fs.invalidate_cache(self._path)
        self._file = self._fs.open(self._path, "rb", cache_type="none")
        return self._file.details

    def _read(self, start: int, stop: int, cancel: Cancel) -> bytes:
        from s3fs.utils import FileExpired

        with self._translating(), contextlib.suppress(FileExpired):
            return self._file._fetch_range(start, stop)  # unlike seek and read, safe in several threads
        raise self.changed()


def _translating(url: str, storage_options: Options) -> contextlib.AbstractContextManager[None]:
    def translate(error: Exception) -> Exception:
        name, text = type(error).__name__, without_queries(error)
        for secret in _strings(storage_options):
            text = text.replace(secret, "...")
        codes = (getattr(error, key, None) for key in ("status_code", "status", "code"))
        status = next((code for code in codes if isinstance(code, int) and code >= 400), None)
        if isinstance(error, FileNotFoundError):
            return status_error(url, 404)
        if "Credential" in name or "Authentication" in name or text.startswith("Forbidden"):
            return PermissionError(f"{redacted(url)}: {text}. Give credentials, or anon=True, in storage_options.")
        if status or isinstance(error, PermissionError):
            return status_error(url, status or 403)
        mistakes = (ValueError, TypeError, LookupError, ImportError, NotImplementedError, IsADirectoryError)
        if isinstance(error, mistakes) or name == "ParamValidationError" or _is_invalid(error):
            return OSError(f"{redacted(url)}: {name}: {text}. Check the URL and storage_options.")
        refused = isinstance(error, ConnectionRefusedError) or "onnect to" in text
        return (Unreachable if refused and origin_of(url) not in answered else Transient)(f"{name}: {text}")

    return translating(translate)


def _is_invalid(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno == errno.EINVAL


def _strings(options: Any) -> Iterator[str]:
    """The values that may be secrets."""
    for key, value in options.items() if isinstance(options, Mapping) else ():
        if isinstance(value, str) and len(value) > 3 and "endpoint" not in str(key):
            yield value
        yield from _strings(value)
