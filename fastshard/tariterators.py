"""The names of `webdataset.tariterators`."""

from fastshard.pipeline.tarstages import (
    TarfileToSamples as tarfile_to_samples,
    base_plus_ext,
    group_by_keys,
    tar_file_expander,
    tarfile_samples,
    url_opener,
    valid_sample,
)

__all__ = [
    "base_plus_ext",
    "group_by_keys",
    "tar_file_expander",
    "tarfile_samples",
    "tarfile_to_samples",
    "url_opener",
    "valid_sample",
]
