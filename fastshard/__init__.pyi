from .codecs import Continue as Continue
from .codecs import Decoder as Decoder
from .codecs import gzfilter as gzfilter
from .codecs import handle_extension as handle_extension
from .codecs import imagehandler as imagehandler
from .errors import DecodingError as DecodingError
from .errors import ShardError as ShardError
from .errors import WorkerError as WorkerError
from .loader.dataloader import DataLoader as DataLoader
from .pipeline.dataset import WebDataset as WebDataset
from .pipeline.handlers import ignore_and_continue as ignore_and_continue
from .pipeline.handlers import ignore_and_stop as ignore_and_stop
from .pipeline.handlers import reraise_exception as reraise_exception
from .pipeline.handlers import warn_and_continue as warn_and_continue
from .pipeline.handlers import warn_and_stop as warn_and_stop
from .pipeline.pipeline import DataPipeline as DataPipeline
from .pipeline.splitting import single_node_only as single_node_only
from .pipeline.splitting import split_by_node as split_by_node
from .pipeline.splitting import split_by_worker as split_by_worker
from .shards.writer import ShardWriter as ShardWriter
from .shards.writer import TarWriter as TarWriter
from .vision.transform import ImageTransform as ImageTransform

__version__: str
