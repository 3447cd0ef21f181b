"""The names of `webdataset.extradatasets`."""

from fastshard.datasets.combining import MockDataset, with_epoch, with_length

__all__ = [
    "MockDataset",
    "with_epoch",
    "with_length",
]
