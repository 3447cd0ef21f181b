"""Pickles and torch's pth files, loaded through the allow-list."""

from __future__ import annotations

import contextlib
import copyreg
import functools
import io
import pickle
import pkgutil
import re
import sys
from typing import IO, Any

from fastshard.codecs.allowlist import EVERYTHING, AllowClasses, allowed_names, is_allowed_by_default
from fastshard.codecs.tensors import load_plain_tensors
from fastshard.security import forbid

# Fixed, because Python's default changes with its version, and the bytes with it.
_PROTOCOL = 4
_FRAMED = (b"\x80\x04", b"\x80\x05")
_ZIP_MAGIC = b"PK\x03\x04"
# Protocol 2, which torch.save uses, spells these as Python 2 did.
_PYTHON2_BUILTINS = {"long": "int", "unicode": "str", "xrange": "range"}
_IMAGE_FILE = re.compile(r"PIL\.(Avif|Bmp|Gif|Jpeg|Jpeg2K|Mpo|Png|Ppm|Tiff|WebP)ImagePlugin\.\w+ImageFile")


class RestrictedPickle:
    """Loads pickles that name only the default classes and `allowed`. Also serves torch as its `pickle_module`."""

    def __init__(self, allowed: frozenset[str]) -> None:
        self.allowed = allowed
        find = functools.cache(self._find)

        # torch derives its own unpickler from this attribute, so the allow-list has to be part of a class.
        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                return find(module, name)

        self.Unpickler = pickle.Unpickler if EVERYTHING in allowed else Unpickler

    def load(self, file: IO[bytes], **options: Any) -> Any:
        return self.Unpickler(file, **options).load()

    def loads(self, data: bytes) -> Any:
        forbid("a pickle may not be loaded")
        stream = io.BytesIO(data)
        # Without frames, the unpickler calls read() for every opcode unless the stream has peek().
        return self.Unpickler(stream if data.startswith(_FRAMED) else io.BufferedReader(stream)).load()

    def torch_loads(self, data: bytes) -> Any:
        from fastshard.torch_private import PyTorchFileReader, legacy_load, load_archive

        forbid("a file from torch.save may not be loaded")
        # Not torch.load: it hands a TorchScript archive, which is code, to torch.jit.load, whatever the unpickler.
        if not data.startswith(_ZIP_MAGIC):
            return legacy_load(io.BytesIO(data), "cpu", self, encoding="utf-8")
        archive = PyTorchFileReader(io.BytesIO(data))
        if "constants.pkl" in archive.get_all_records():
            raise pickle.UnpicklingError("this is a TorchScript program; load it with handle_extension() if trusted")
        with contextlib.suppress(Exception):  # the general way gives the value, or the error that is due
            return load_plain_tensors(archive)
        return load_archive(archive, "cpu", self, encoding="utf-8")

    def _find(self, module: str, name: str) -> Any:
        if module == "__builtin__":
            module, name = "builtins", _PYTHON2_BUILTINS.get(name, name)
        elif module == "pathlib._local":  # Python 3.13 only
            module = "pathlib"
        dotted = f"{module}.{name}"
        if dotted == "torch.storage._load_from_bytes":
            # torch's own function would unpickle its argument with no restriction.
            return lambda data: self.torch_loads(data)
        if dotted in self.allowed or is_allowed_by_default(dotted):
            return pkgutil.resolve_name(f"{module}:{name}")
        if _IMAGE_FILE.fullmatch(dotted):
            return _without_constructor(pkgutil.resolve_name(f"{module}:{name}"))
        raise pickle.UnpicklingError(
            f"the pickle names {dotted}, which could run code; if you trust the data, pass allow_classes=[{dotted!r}] "
            "to decode()"
        )


@functools.cache
def restricted_pickle(allowed: frozenset[str]) -> RestrictedPickle:
    return RestrictedPickle(allowed)


def unpickle_loads(data: bytes, allow_classes: AllowClasses = ()) -> Any:
    """Returns the value in a pickle that names only allowed classes."""
    return restricted_pickle(allowed_names(allow_classes)).loads(data)


def torch_loads(data: bytes, allow_classes: AllowClasses = ()) -> Any:
    """Returns the value of a `pth` field, with its tensors on the CPU, if it names only allowed classes.

    Args:
        data: What `torch.save` wrote.
        allow_classes: As for `Decoder`.
    """
    return restricted_pickle(allowed_names(allow_classes)).torch_loads(data)


def pickle_dumps(value: Any) -> bytes:
    torch = sys.modules.get("torch")
    if torch is None:
        return pickle.dumps(value, _PROTOCOL)
    stream = io.BytesIO()
    pickler = pickle.Pickler(stream, _PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | _torch_reducers(torch)
    pickler.dump(value)
    return stream.getvalue()


def torch_dumps(data: Any) -> bytes:
    """Returns the bytes of a `pth` field.

    Args:
        data: Anything that `torch.save` takes.
    """
    import torch

    stream = io.BytesIO()
    torch.save(data, stream)
    return stream.getvalue()


@functools.cache
def _torch_reducers(torch: Any) -> dict[type, Any]:
    """torch's own reducers write each storage's address into the pickle, so two runs would differ."""
    from fastshard.torch_private import load_storage, rebuild_tensor_from_numpy, storage_bytes

    def reduce_storage(storage: Any) -> Any:
        return load_storage, (storage_bytes(storage),)

    def reduce_tensor(tensor: Any) -> Any:
        # The way through numpy is faster, and leaves out the part of the storage that a slice does not cover.
        if not tensor.__dict__:
            with contextlib.suppress(RuntimeError, TypeError):
                return rebuild_tensor_from_numpy, (tensor.numpy(), tensor.dtype, "cpu", False)
        return tensor.__reduce_ex__(_PROTOCOL)

    return {torch.Tensor: reduce_tensor, torch.TypedStorage: reduce_storage, torch.UntypedStorage: reduce_storage}


def _without_constructor(image_class: type) -> type:
    """A pickled image needs only a blank instance. The constructor would open any file that the pickle names."""
    return type(image_class.__name__, (), {"__new__": lambda _: object.__new__(image_class)})
