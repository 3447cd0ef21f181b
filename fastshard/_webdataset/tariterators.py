"""The names of `webdataset.tariterators`."""

from fastshard._webdataset.cache import cached_tarfile_to_samples
from fastshard.stages.handlers import reraise_exception
from fastshard.stages.tars import (
    TarfileToSamples as tarfile_to_samples,
    base_plus_ext,
    group_by_keys,
    tar_file_expander,
    tar_file_iterator,
    tarfile_samples,
    url_opener,
    valid_sample,
)

__all__ = [
    "base_plus_ext",
    "cached_tarfile_to_samples",
    "group_by_keys",
    "reraise_exception",
    "tar_file_expander",
    "tar_file_iterator",
    "tarfile_samples",
    "tarfile_to_samples",
    "url_opener",
    "valid_sample",
]
