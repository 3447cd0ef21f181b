"""Feed PyTorch training from tar shards in the WebDataset format."""

import sys

import lazy_loader

from fastshard._webdataset import PublicPaths

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that a program that only writes shards never imports torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
sys.meta_path.insert(0, PublicPaths())
