"""Tells the kinds of URL apart."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
from collections.abc import Callable
from multiprocessing.context import get_spawning_popen
from typing import Any
from urllib.parse import parse_qsl, quote

from fastshard.storage.files import local_path
from fastshard.storage.pipes import open_pipe

_SCHEME = re.compile(r"(pipe):|([A-Za-z][A-Za-z0-9+.-]*)://")
_HARMLESS_QUERIES = {"download", "raw", "dl", "inline", "ref"}  # they hold for a file's neighbours too

# Maps a scheme to `open(url, mode, bufsize)`. An entry takes the place of our own reader, say for "https" or "s3".
gopen_schemes: dict[str, Callable[..., Any]] = {"pipe": open_pipe}


class SchemeCarrier:
    """Takes the program's openers to a worker that is not forked, unless the worker's imports register them."""

    def __getstate__(self) -> dict[str, bytes]:
        pickled: dict[str, bytes] = {}
        if get_spawning_popen() is not None:
            import cloudpickle

            for scheme, opener in gopen_schemes.items():
                with contextlib.suppress(Exception):  # the dataset may not need it; if it does, the worker says so
                    pickled[scheme] = cloudpickle.dumps(opener)
        return pickled

    def __setstate__(self, pickled: dict[str, bytes]) -> None:
        for scheme, opener in pickled.items():
            if gopen_schemes.get(scheme) in (None, open_pipe):
                with contextlib.suppress(Exception):
                    gopen_schemes[scheme] = pickle.loads(opener)


def scheme_of(url: str) -> str | None:
    match = _SCHEME.match(url)
    return match and (match[1] or match[2].lower())


def is_http(url: str) -> bool:
    return scheme_of(url) in ("http", "https")


def registered_opener(url: str) -> Callable[..., Any] | None:
    return gopen_schemes.get(_scheme(url) or "")


def _scheme(url: str) -> str | None:
    prefix, colon, _ = url.partition(":")
    scheme = prefix if colon and prefix in gopen_schemes else scheme_of(url)
    return None if scheme in (None, "file") or os.path.exists(url) else scheme


def is_remote(url: str) -> bool:
    return url == "-" or (":" in url and _scheme(url) is not None)


def has_ranges(url: str) -> bool:
    """Whether `url` is of a kind that can be read by offset: a path, HTTP or fsspec."""
    return url != "-" and _scheme(url) not in gopen_schemes


def is_served(url: str) -> bool:
    """Whether we, and not a command or a scheme of the user's, fetch `url` from a server."""
    return is_remote(url) and has_ranges(url)


def beside(url: str, name: str | None = None, suffix: str = "") -> str | None:
    """The URL of the file `name` in the folder of `url`, or of `url` + `suffix`. None if there can be no such URL."""
    if not has_ranges(url):
        return None
    path, mark, query = url.partition("#")[0].partition("?") if is_http(url) else (url, "", "")
    if not {key for key, _ in parse_qsl(query, keep_blank_values=True)} <= _HARMLESS_QUERIES:
        return None
    if name is not None:
        escaped = is_http(url) or local_path(url) != url
        path = path[: path.rfind("/") + 1] + (quote(name) if escaped else name)
    return path + suffix + mark + query
