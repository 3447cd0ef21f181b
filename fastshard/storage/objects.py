"""Objects behind fsspec: s3://, gs://, az:// and every other scheme that it knows."""

from __future__ import annotations

import contextlib
import functools
import io
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fastshard.errors import redacted
from fastshard.storage.drivers import Options, driver_errors, filesystem, package_of, refusal_in
from fastshard.storage.ranges import Body, Remote, Version
from fastshard.storage.retry import Cancel, answered, origin_of

_TAGS = ("ETag", "generation", "etag", "blob_id")
_DATES = ("LastModified", "last_modified", "updated", "mtime", "modify", "created")


def open_object(url: str, storage_options: Options) -> Remote:
    fs, path = filesystem(url, storage_options)
    # By the driver's own package, since users can register another one for a scheme.
    packages = {kind.__module__.partition(".")[0] for kind in type(fs).__mro__}
    kind = _KINDS.get(package_of(url) or "", _Object) if package_of(url) in packages else _Object
    return kind(url, storage_options, fs, path)


class _Object(Remote):
    """fsspec does not say which version some data came from, so each read is followed by a look at the object."""

    largest_request = 8 << 20  # a request is held whole, and is repeated whole if it fails

    def __init__(self, url: str, storage_options: Options, fs: Any, path: str) -> None:
        super().__init__(url)
        self._fs, self._path = fs, path
        self._translating = functools.partial(driver_errors, url, storage_options)

    def stat(self, cancel: Cancel, quick: bool = False) -> Version:
        with self._translating():
            for path in (self._path, self._fs._parent(self._path)):  # some answer from the folder's listing
                self._fs.invalidate_cache(path)
            info = self._fs.info(self._path)
        answered.add(origin_of(self.url))
        if info["type"] == "directory":
            raise IsADirectoryError(f"{redacted(self.url)} is a folder. End its name with '/' to read its shards.")
        tag, date = (next((info[key] for key in keys if info.get(key)), None) for keys in (_TAGS, _DATES))
        return Version.of(info["size"], tag, date)

    @contextlib.contextmanager
    def get(self, start: int, stop: int, cancel: Cancel) -> Iterator[Body]:
        version, data = self._read(start, stop, cancel)
        if len(data) > stop - start:
            raise OSError(f"the driver of {redacted(self.url)} ignores ranges. Read it through a 'pipe:' command.")
        yield Body(version, start, True, io.BytesIO(data).read)

    def _read(self, start: int, stop: int, cancel: Cancel) -> tuple[Version, bytes]:
        if self.version == Version():
            self.check(self.stat(cancel))
        if start >= (stop := stop if self.version.size is None else min(stop, self.version.size)):
            return self.version, b""
        with self._translating():
            data = self._fs.cat_file(self._path, start=start, end=stop)
        return self.stat(cancel), data


class _Part(NamedTuple):
    data: bytes
    content_range: str | None  # None if `data` is the whole object
    tag: str | None


class _CloudObject(_Object):
    """Each answer names the version that it came from, so a part is one request, and its refusal has the cause."""

    async def _request(self, start: int, stop: int) -> _Part:
        raise NotImplementedError

    def stat(self, cancel: Cancel, quick: bool = False) -> Version:
        return self._read(0, 1, cancel)[0]  # the answer to a HEAD has no body to say why it failed

    def _read(self, start: int, stop: int, cancel: Cancel) -> tuple[Version, bytes]:
        from fsspec.asyn import sync

        part = None
        with self._translating():
            try:
                part = sync(self._fs.loop, self._request, start, stop)
            except Exception as error:
                if (refusal := refusal_in(error, self.url)) is None or refusal.status != 416:
                    raise
        answered.add(origin_of(self.url))
        if part is None:  # the object ends before `start`
            if self.version.size is not None:
                raise self.changed()
            return Version(None if start else 0), b""
        if part.content_range is None:
            return Version.of(len(part.data), part.tag, None), part.data[start:stop]
        size = part.content_range.rpartition("/")[2]
        return Version.of(int(size) if size.isdecimal() else None, part.tag, None), part.data


class _S3Object(_CloudObject):
    async def _request(self, start: int, stop: int) -> _Part:
        bucket, key, version = self._fs.split_path(self._path)
        wanted = {"Range": f"bytes={start}-{stop - 1}", **self._fs.req_kw} | ({"VersionId": version} if version else {})
        answer = await self._fs._call_s3("get_object", self._fs.kwargs, Bucket=bucket, Key=key, **wanted)
        with contextlib.closing(answer["Body"]) as body:
            return _Part(await body.read(), answer.get("ContentRange"), answer.get("ETag"))


class _GoogleObject(_CloudObject):
    async def _request(self, start: int, stop: int) -> _Part:
        wanted = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        headers: Mapping[str, str]
        headers, data = await self._fs._call("GET", self._fs.url(self._path), headers=wanted)
        if headers.get("x-goog-stored-content-encoding") == "gzip":
            raise ValueError("it is served without ranges; upload it without a Content-Encoding")
        return _Part(data, headers.get("Content-Range"), headers.get("x-goog-generation") or headers.get("ETag"))


class _AzureObject(_CloudObject):
    async def _request(self, start: int, stop: int) -> _Part:
        container, name, version = self._fs.split_path(self._path)
        async with self._fs.service_client.get_blob_client(container, name) as blob:
            timeouts = getattr(self._fs, "_timeout_kwargs", {})
            download = await blob.download_blob(start, stop - start, version_id=version, **timeouts)
            return _Part(await download.readall(), download.properties.content_range, download.properties.etag)


_KINDS: dict[str, type[_Object]] = {"s3fs": _S3Object, "gcsfs": _GoogleObject, "adlfs": _AzureObject}
