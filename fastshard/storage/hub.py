"""The Hugging Face Hub, by `hf://` or by its web addresses, over our own connections.

Its quotas allow 500 API requests and 3,000 file requests in five minutes, to all ranks together. So nothing is asked
about a single file, and a listing is fetched once for each commit and machine. huggingface_hub only finds the token.
"""

from __future__ import annotations

import functools
import glob
import json
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, urljoin

from fastshard.errors import redacted
from fastshard.storage.drivers import Options, filesystem
from fastshard.storage.schemes import beside
from fastshard.storage.shared import fetched_once

_NAME = r"(?:(?P<kind>dataset|space|model|bucket)s/)?(?P<repository>[\w.-]+/[\w.-]+)"
_REVISION = r"(?P<revision>refs/(?:convert|pr)/[\w.-]+|[^/]+)"
_SHORT = re.compile(rf"(?i:hf)://{_NAME}(?:@{_REVISION})?(?:/(?P<path>.*))?")
_WEB = re.compile(rf"(?P<endpoint>https?://[^/]+)/{_NAME}/resolve/{_REVISION}/(?P<path>[^?#]+).*")
_FOLDERS_LISTED_ALONE = 16  # for more, one listing of the tree above them takes fewer requests


class Place(NamedTuple):
    """A file or folder in a repository. For `hf://`, `endpoint` is left to the options."""

    endpoint: str | None
    kind: str
    repository: str
    revision: str
    path: str


def locate(url: str) -> Place | None:
    if match := _SHORT.fullmatch(url):
        endpoint, path = None, match["path"] or ""
    elif (match := _WEB.fullmatch(url)) and _is_hub(match["endpoint"]) and beside(url) is not None:
        endpoint, path = match["endpoint"], unquote(match["path"])
    else:
        return None
    return Place(endpoint, match["kind"] or "model", match["repository"], unquote(match["revision"] or "main"), path)


def _is_hub(origin: str) -> bool:
    return origin in ("https://huggingface.co", "https://hf.co", os.environ.get("HF_ENDPOINT", "").rstrip("/"))


def _access(url: str, place: Place, storage_options: Options) -> tuple[str, dict[str, Any]]:
    """The endpoint, and the options of an `HttpObject`."""
    headers = dict((storage_options or {}).get("headers") or {})
    if place.endpoint is not None:
        return place.endpoint, {"headers": headers}
    fs, _ = filesystem(url, storage_options)
    from huggingface_hub.utils import get_token_to_send

    token = get_token_to_send(fs.token)
    return fs.endpoint.rstrip("/"), {"headers": ({"Authorization": f"Bearer {token}"} if token else {}) | headers}


def file_request(url: str, storage_options: Options) -> tuple[Mapping[str, Any], str]:
    """The options and the address with which an `HttpObject` reads an `hf://` URL."""
    if (place := locate(url)) is None:
        raise ValueError(f"{redacted(url)} is not of the form hf://datasets/OWNER/NAME[@REVISION]/PATH")
    endpoint, options = _access(url, place, storage_options)
    kind = "" if place.kind == "model" else f"{place.kind}s/"
    revision = "" if place.kind == "bucket" else quote(place.revision, safe="") + "/"
    return options, f"{endpoint}/{kind}{place.repository}/resolve/{revision}{quote(place.path)}"


class Tree:
    """The files of one revision of a repository, as far as they have been asked for."""

    def __init__(self) -> None:
        self.commit: str | None = None
        self._folders: dict[str, dict[str, int]] = {}
        self._whole: list[str] = []  # folders that were listed with all below them

    def sizes_beside(self, url: str, place: Place, storage_options: Options) -> dict[str, int]:
        """The names and sizes in the folder of the file `url`."""
        folder = posixpath.dirname(place.path)
        if folder not in self._folders and not any(f"{folder}/".startswith(top) for top in self._whole):
            recursive = len(self._folders) >= _FOLDERS_LISTED_ALONE
            top = posixpath.commonpath([folder, *self._folders]) if recursive else folder
            found: dict[str, dict[str, int]] = {folder: {}}
            for path, size in self.files(url, place._replace(path=top), storage_options, recursive).items():
                found.setdefault(posixpath.dirname(path), {})[posixpath.basename(path)] = size
            self._folders |= found
            self._whole += [top and f"{top}/"] * recursive
        return self._folders.get(folder, {})

    def files(self, url: str, folder: Place, storage_options: Options, recursive: bool) -> dict[str, int]:
        from fastshard.storage.http import HttpObject

        endpoint, options = _access(url, folder, storage_options)
        api = f"{endpoint}/api/{folder.kind}s/{folder.repository}"
        remote = HttpObject(url, options, api)

        def commit(address: str) -> bytes:
            return str(json.loads(remote.document(address)[0])["sha"]).encode()

        def listing(address: str) -> bytes:
            sizes: dict[str, int] = {}
            while address:
                page, headers = remote.document(address)
                sizes |= {entry["path"]: int(entry["size"]) for entry in json.loads(page) if entry["type"] == "file"}
                link = re.search(r'<([^>]*)> *; *rel="?next', headers.get("Link", ""))
                address = urljoin(address, link[1]) if link else ""
            return json.dumps(sizes).encode()

        try:
            if self.commit is None:
                address = f"{api}/revision/{quote(folder.revision, safe='')}?expand=sha"
                key = f"{address} {options}"  # only those with the same token share an answer
                self.commit = fetched_once(key, functools.partial(commit, address), changes=True).decode()
            address = f"{api}/tree/{quote(self.commit, safe='')}/{quote(folder.path)}".rstrip("/")
            address += "?recursive=true" * recursive
            return json.loads(fetched_once(address, functools.partial(listing, address)))
        except (ValueError, LookupError, TypeError):
            raise OSError(f"{redacted(url)}: {redacted(api)} does not answer as the Hub does. Check it.") from None


def find(pattern: str, place: Place, storage_options: Options) -> list[str]:
    """The URLs of the files that match a glob, or that lie in a folder."""
    from fsspec.utils import glob_translate

    wanted = place.path if glob.has_magic(place.path) else posixpath.join(place.path, "*")
    top = posixpath.dirname(re.split(r"[*?[]", wanted)[0])
    recursive = "/" in wanted[len(top) + 1 :] or "**" in wanted
    paths = Tree().files(pattern, place._replace(path=top), storage_options, recursive)
    root, matches = pattern.removesuffix(place.path).rstrip("/"), re.compile(glob_translate(wanted)).match
    return [f"{root}/{path}" for path in paths if matches(path)]
