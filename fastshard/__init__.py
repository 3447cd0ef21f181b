"""Feed PyTorch training from tar shards in the WebDataset format."""

import lazy_loader

# Imported now, or a later import of the module of the same name would hide the function.
from fastshard.gopen import gopen as gopen

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that a program that only writes shards never imports torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
