"""The names of `webdataset.filters`."""

from fastshard.pipeline.batching import (
    Batched as batched,
    Bucketed as bucketed,
    Unbatched as unbatched,
    Unlisted as unlisted,
    default_collation_fn,
    listed,
)
from fastshard.pipeline.fields import (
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
from fastshard.pipeline.flow import (
    Cached,
    Detshuffle as detshuffle,
    Rsample as rsample,
    Select as select,
    Shuffle as shuffle,
    Slice as slice,
    shuffle_items as _shuffle,
)
from fastshard.pipeline.handlers import reraise_exception
from fastshard.pipeline.patterns import ExtractKeys as extract_keys, RenameKeys as rename_keys, Xdecode as xdecode
from fastshard.pipeline.stage import identity, pipelinefilter
from fastshard.pipeline.watching import info, log_keys

__all__ = [
    "Cached",
    "_shuffle",
    "associate",
    "batched",
    "bucketed",
    "decode",
    "default_collation_fn",
    "detshuffle",
    "extract_keys",
    "getfirst",
    "identity",
    "info",
    "listed",
    "log_keys",
    "map",
    "map_dict",
    "map_tuple",
    "pipelinefilter",
    "rename",
    "rename_keys",
    "reraise_exception",
    "rsample",
    "select",
    "shuffle",
    "slice",
    "to_tuple",
    "transform_with",
    "unbatched",
    "unlisted",
    "xdecode",
]
