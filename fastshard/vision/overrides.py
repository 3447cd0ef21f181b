"""Puts our stand-ins into Pillow and torchvision while some thread fetches, and takes them out afterwards.

A stand-in acts only in a thread that is fetching; in others it calls the library's own function.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import Token
from typing import Any, NamedTuple

import PIL.Image

from fastshard.pool.rows import Rows
from fastshard.vision import functional, fusion, opening
from fastshard.vision.fetch import Fetch, active_fetch
from fastshard.vision.steps import comes_from

MOST_IDLE_FETCHES = 64
_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"

# module, class or None, name, stand-in
_ATTRIBUTES: list[tuple[str, str | None, str, Callable[..., Any]]] = [
    ("PIL.Image", "Image", "_new", opening.derive),
    ("PIL.Image", None, "fromarray", opening.from_array),
    ("PIL.Image", None, "frombuffer", opening.from_buffer),
    ("PIL.Image", None, "blend", opening.blend),
    (_V1, "Compose", "__call__", fusion.call_compose),
    (f"{_V1}.functional", None, "to_tensor", functional.to_tensor),
    (f"{_V1}.functional", None, "pil_to_tensor", functional.pil_to_tensor),
    (f"{_V1}.functional", None, "normalize", functional.normalize),
    (f"{_V1}.functional", None, "gaussian_blur", functional.gaussian_blur),
    (f"{_V1}.functional", None, "convert_image_dtype", functional.convert_image_dtype),
    (f"{_V1}._functional_pil", None, "adjust_hue", functional.adjust_hue),
    (f"{_V1}._functional_pil", None, "to_grayscale", functional.to_grayscale),
    (f"{_V2}.functional._geometry", None, "resize_image", functional.resize),
    (_V2, "Compose", "forward", fusion.call_compose),
    (f"{_V2}.functional", None, "pil_to_tensor", functional.pil_to_tensor),
    (f"{_V2}.functional._type_conversion", None, "pil_to_tensor", functional.pil_to_tensor),
]
# v2 looks its kernels up by function, then by the type of the input: (its module, its name).
_PIL_IMAGES, _TENSORS = [("PIL.Image", "Image")], [("torch", "Tensor"), ("torchvision.tv_tensors", "Image")]
_V2_KERNELS: list[tuple[str, list[tuple[str, str]], Callable[..., Any]]] = [
    ("adjust_hue", _PIL_IMAGES, functional.adjust_hue),
    ("gaussian_blur", _PIL_IMAGES, functional.gaussian_blur),
    ("normalize", _TENSORS, functional.normalize),
    ("resize", _TENSORS, functional.resize),
    ("to_dtype", _TENSORS, functional.to_dtype),
]


class _Override(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    theirs: Any
    ours: Any


def _gated(stand_in: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    running = active_fetch.get

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        # A stand-in may name its first parameter otherwise, so a call that gives all by name is not taken.
        if (fetch := running()) is None or not arguments:
            return original(*arguments, **options)
        fetch.idle = 0
        return stand_in(original, *arguments, **options)

    return call


def _is_stock(function: Any) -> bool:
    """Whether nobody else has replaced it, with something that may give other results."""
    return comes_from(function, ("PIL.", "torchvision."))


def _item(table: dict[Any, Any], key: Any, ours: Any) -> _Override:
    return _Override(functools.partial(table.get, key), functools.partial(table.__setitem__, key), table[key], ours)


def _imported(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def _find_overrides() -> Iterator[_Override]:
    """Those in the libraries that the program has imported."""
    factory, accept = PIL.Image.OPEN["JPEG"]
    if _is_stock(factory):
        yield _item(PIL.Image.OPEN, "JPEG", (_gated(opening.open_jpeg_file, factory), accept))
    for module, kind, name, stand_in in _ATTRIBUTES:
        owner = sys.modules.get(module) if kind is None else _imported(module, kind)
        if _is_stock(theirs := getattr(owner, name, None)):
            read, write = functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
            yield _Override(read, write, theirs, _gated(stand_in, read()))
    registry = _imported(f"{_V2}.functional._utils", "_KERNEL_REGISTRY") or {}
    for name, input_types, stand_in in _V2_KERNELS:
        by_type = registry.get(_imported(f"{_V2}.functional", name), {})
        for key in itertools.starmap(_imported, input_types):
            if _is_stock(by_type.get(key)):
                yield _item(by_type, key, _gated(stand_in, by_type[key]))


class _Installation:
    """Counts the fetches under way in this process."""

    def __init__(self) -> None:
        self._overrides: list[_Override] = []
        self._modules = self._users = 0
        self._renew_lock()
        os.register_at_fork(after_in_child=self._renew_lock)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            has_imported = self._modules != len(sys.modules)
            if has_imported:
                self._take_out()
                self._overrides, self._modules = list(_find_overrides()), len(sys.modules)
            if has_imported or self._users == 1:
                for read, write, theirs, ours in self._overrides:
                    if read() is theirs:
                        write(ours)

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._take_out()

    def _take_out(self) -> None:
        for read, write, theirs, ours in self._overrides:
            if read() is ours:
                write(theirs)


installation = _Installation()


class Fusing:
    """Inside `with`, image code in this thread runs in our kernels where it can; or, if not `fuse`, as written.

    Putting the stand-ins in and out takes microseconds, which a program without images should not pay for each item.
    """

    __slots__ = ("_entries", "_rows", "fetch")

    def __init__(self, fuse: bool = True) -> None:
        self._rows = Rows()
        self.fetch = Fetch(self._rows) if fuse else None
        self._entries: list[tuple[Token[Fetch | None], bool]] = []

    @property
    def sees_images(self) -> bool:
        return self.fetch is not None and self.fetch.idle < MOST_IDLE_FETCHES

    def __enter__(self) -> None:
        fetch = self.fetch
        if installs := fetch is not None and fetch.idle < MOST_IDLE_FETCHES:
            fetch.idle += 1
            installation.acquire()
        self._entries.append((active_fetch.set(fetch), installs))

    def __exit__(self, *exception: object) -> None:
        token, installed = self._entries.pop()
        active_fetch.reset(token)
        if installed:
            installation.release()
            self._rows.separate()


class Fused:
    """What `fuse` returns."""

    def __init__(self, transform: Callable[..., Any]) -> None:
        self.transform = transform
        self._steps = fusion.fuse_transform(transform)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with Fusing() if active_fetch.get() is None else contextlib.nullcontext():
            if self._steps is not None and len(arguments) == 1 and not options:
                return self._steps(arguments[0])
            return self.transform(*arguments, **options)

    def __repr__(self) -> str:
        return f"fuse({self.transform!r})"


def fuse(transform: Callable[..., Any]) -> Fused:
    """Gives any function of images the speed that it has in fastshard's loader, wherever it is called.

    Args:
        transform: The function. If it opens the JPEG itself, only the part that it keeps is decoded.

    Examples:
        >>> thumbnail = fuse(lambda image: image.resize((32, 24)))
        >>> thumbnail(PIL.Image.new("RGB", (500, 375))).size
        (32, 24)
    """
    if not callable(transform):
        raise TypeError(f"fuse takes a transform or another function, not {type(transform).__name__}")
    return Fused(transform)
