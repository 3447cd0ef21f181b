"""The names of `webdataset.pytorch`."""

from torch import Tensor as TorchTensor
from torch.utils.data import DataLoader, IterableDataset

__all__ = [
    "DataLoader",
    "IterableDataset",
    "TorchTensor",
]
