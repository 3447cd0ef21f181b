from ._webdataset import (
    autodecode as autodecode,
    cache as cache,
    compat as compat,
    extradatasets as extradatasets,
    filters as filters,
    handlers as handlers,
    pipeline as pipeline,
    pytorch as pytorch,
    replace_webdataset as replace_webdataset,
    shardlists as shardlists,
    tariterators as tariterators,
    tenbin as tenbin,
    utils as utils,
    writer as writer,
)
from ._webdataset.filters import (
    Cached as Cached,
    associate as associate,
    batched as batched,
    binned as binned,
    blocks as blocks,
    bucketed as bucketed,
    budgeted as budgeted,
    decode as decode,
    detshuffle as detshuffle,
    extract_keys as extract_keys,
    getfirst as getfirst,
    info as info,
    join as join,
    listed as listed,
    map as map,
    map_batched as map_batched,
    map_dict as map_dict,
    map_tuple as map_tuple,
    pipelinefilter as pipelinefilter,
    rename as rename,
    rename_keys as rename_keys,
    rsample as rsample,
    select as select,
    shuffle as shuffle,
    slice as slice,
    subset as subset,
    to_tuple as to_tuple,
    transform_with as transform_with,
    unbatched as unbatched,
    unlisted as unlisted,
    xdecode as xdecode,
)
from ._webdataset.gopen import gopen as gopen, gopen_schemes as gopen_schemes
from ._webdataset.handlers import (
    ignore_and_continue as ignore_and_continue,
    ignore_and_stop as ignore_and_stop,
    reraise_exception as reraise_exception,
    warn_and_continue as warn_and_continue,
    warn_and_stop as warn_and_stop,
)
from ._webdataset.mix import mix as mix
from ._webdataset.shardlists import (
    ResampledShards as ResampledShards,
    SimpleShardList as SimpleShardList,
    non_empty as non_empty,
    resampled as resampled,
    shardspec as shardspec,
    single_node_only as single_node_only,
    split_by_node as split_by_node,
    split_by_worker as split_by_worker,
)
from ._webdataset.tariterators import (
    cached_tarfile_to_samples as cached_tarfile_to_samples,
    tarfile_samples as tarfile_samples,
    tarfile_to_samples as tarfile_to_samples,
)
from .codecs import (
    Continue as Continue,
    Decoder as Decoder,
    gzfilter as gzfilter,
    handle_extension as handle_extension,
    imagehandler as imagehandler,
    numpy_dumps as numpy_dumps,
    torch_audio as torch_audio,
    torch_dumps as torch_dumps,
    torch_loads as torch_loads,
    torch_video as torch_video,
)
from .codecs.clips.audio import AudioClip as AudioClip
from .codecs.clips.video import VideoClip as VideoClip
from .datasets.combining import (
    FluidWrapper as FluidWrapper,
    MockDataset as MockDataset,
    RandomMix as RandomMix,
    RoundRobin as RoundRobin,
    repeatedly as repeatedly,
    with_epoch as with_epoch,
    with_length as with_length,
)
from .datasets.pipeline import DataPipeline as DataPipeline
from .datasets.shard_dataset import ShardDataset as ShardDataset
from .datasets.webdataset import WebDataset as WebDataset
from .errors import DecodingError as DecodingError, ShardError as ShardError, WorkerError as WorkerError
from .integrations.replacing import replace_dataloader as replace_dataloader
from .loader.dataloader import DataLoader as DataLoader
from .loader.padding import padded as padded
from .loader.webloader import WebLoader as WebLoader
from .packing.choices import AmbiguousSourceError as AmbiguousSourceError
from .packing.packer import pack as pack
from .ranks.place import set_data_parallel as set_data_parallel
from .shards.indexing import build_index as build_index
from .shards.writer import ShardWriter as ShardWriter, TarWriter as TarWriter
from .stages.fluent import FluidInterface as FluidInterface
from .stages.padded_collation import padded_collation_fn as padded_collation_fn
from .stages.stage import PipelineStage as PipelineStage, Stage as Stage
from .vision.overrides import fuse as fuse
from .vision.steps import ScaledDecoding as ScaledDecoding
from .vision.transform import ImageTransform as ImageTransform

__version__: str
