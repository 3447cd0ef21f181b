"""The classes and functions that a pickle may name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

AllowClasses = str | Callable[..., Any] | Iterable[str | Callable[..., Any]]
EVERYTHING = "all"

_NUMPY_CORE = {"multiarray": "_reconstruct scalar", "numeric": "_frombuffer"}
# Each of these only builds a value from its arguments. None looks up attributes, opens files or unpickles.
_BY_MODULE = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "_codecs": "encode",
    "argparse": "Namespace",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath PurePath PurePosixPath PureWindowsPath",
    "types": "SimpleNamespace",
    "uuid": "UUID",
    "numpy": "dtype ndarray",
    **{f"numpy.{core}.{module}": names for core in ("core", "_core") for module, names in _NUMPY_CORE.items()},
    "PIL.Image": "Image",
    "PIL.TiffImagePlugin": "IFDRational",
    "torch": "Size Tensor device",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_tensor _rebuild_tensor_v2 "
    "_rebuild_tensor_v3 _rebuild_device_tensor_from_numpy",
    "torch.nn.parameter": "Parameter",
    "torch.storage": "TypedStorage UntypedStorage",
}
_DEFAULTS = frozenset(f"{module}.{name}" for module, names in _BY_MODULE.items() for name in names.split())
_TORCH_DTYPE = re.compile(r"torch\.(bool|(b?float|complex|u?int)\d+(_e\dm\d\w*)?)")


def allowed_names(allow_classes: AllowClasses) -> frozenset[str]:
    """Turns the `allow_classes` argument into dotted names."""
    items = [allow_classes] if isinstance(allow_classes, str) or callable(allow_classes) else allow_classes
    try:
        return frozenset(item if isinstance(item, str) else f"{item.__module__}.{item.__qualname__}" for item in items)
    except (AttributeError, TypeError):
        raise TypeError(
            f"allow_classes takes classes, functions, their dotted names or {EVERYTHING!r}, got {allow_classes!r}"
        ) from None


def is_allowed_by_default(name: str) -> bool:
    return name in _DEFAULTS or _TORCH_DTYPE.fullmatch(name) is not None
