"""The names of `webdataset.filters`."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from fastshard.stages.batches import (
    Batched as batched,
    Bucketed as bucketed,
    Unbatched as unbatched,
    Unlisted as unlisted,
    default_collation_fn,
    listed,
)
from fastshard.stages.blocks import Blocks as blocks
from fastshard.stages.fields import (
    Associate as associate,
    Decode as decode,
    Map as map,
    MapDict as map_dict,
    MapTuple as map_tuple,
    Rename as rename,
    ToTuple as to_tuple,
    getfirst,
    transform_with,
)
from fastshard.stages.filters import (
    Cached,
    Rsample as rsample,
    Select as select,
    Slice as slice,
)
from fastshard.stages.handlers import reraise_exception
from fastshard.stages.joins import Join as join
from fastshard.stages.patterns import ExtractKeys as extract_keys, RenameKeys as rename_keys, Xdecode as xdecode
from fastshard.stages.several import MapBatched as map_batched
from fastshard.stages.shuffles import Detshuffle as detshuffle, Shuffle as shuffle, shuffle_items as _shuffle
from fastshard.stages.sized import Binned as binned, Budgeted as budgeted
from fastshard.stages.stage import identity, pipelinefilter
from fastshard.stages.subsets import Subset as subset
from fastshard.stages.watching import info, log_keys

__all__ = [
    "Cached",
    "_associate",
    "_batched",
    "_decode",
    "_extract_keys",
    "_info",
    "_log_keys",
    "_map",
    "_map_dict",
    "_map_tuple",
    "_rename",
    "_rename_keys",
    "_rsample",
    "_select",
    "_shuffle",
    "_to_tuple",
    "_unbatched",
    "_unlisted",
    "_xdecode",
    "associate",
    "batched",
    "binned",
    "blocks",
    "bucketed",
    "budgeted",
    "compose",
    "compose2",
    "decode",
    "default_collation_fn",
    "detshuffle",
    "extract_keys",
    "getfirst",
    "identity",
    "info",
    "join",
    "listed",
    "log_keys",
    "map",
    "map_batched",
    "map_dict",
    "map_tuple",
    "pipeline",
    "pipelinefilter",
    "rename",
    "rename_keys",
    "reraise_exception",
    "rsample",
    "select",
    "shuffle",
    "slice",
    "subset",
    "to_tuple",
    "transform_with",
    "unbatched",
    "unlisted",
    "xdecode",
]

Function = Callable[[Any], Any]


def pipeline(source: Any, *args: Function) -> Any:
    """Passes `source` through each function in turn."""
    return _through(args, source)


def compose(*args: Function) -> Function:
    """One function that applies each in turn, from the left.

    >>> compose(str.strip, len)(" ab ")
    2
    """
    return args[0] if len(args) == 1 else functools.partial(_through, args)


def _through(functions: Sequence[Function], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


def _run(make_stage: Callable[..., Any], data: Iterable[Any], /, *args: Any, **kw: Any) -> Any:
    return make_stage(*args, **kw)(data)


compose2 = compose

# The stages as plain functions, whose first argument is the source.
_associate = functools.partial(_run, associate)
_batched = functools.partial(_run, batched)
_decode = functools.partial(_run, decode)
_extract_keys = functools.partial(_run, extract_keys)
_info = functools.partial(_run, info)
_log_keys = functools.partial(_run, log_keys)
_map = functools.partial(_run, map)
_map_dict = functools.partial(_run, map_dict)
_map_tuple = functools.partial(_run, map_tuple)
_rename = functools.partial(_run, rename)
_rename_keys = functools.partial(_run, rename_keys)
_rsample = functools.partial(_run, rsample)
_select = functools.partial(_run, select)
_to_tuple = functools.partial(_run, to_tuple)
_unbatched = functools.partial(_run, unbatched)
_unlisted = functools.partial(_run, unlisted)
_xdecode = functools.partial(_run, xdecode)
