"""What the fork server imports for our workers. No other process imports this module."""

import importlib
import os
import sys

# These seed a global generator when they are imported. The server also starts the program's own processes, which
# would each have imported them, and so must not all draw the same numbers now.
_RESEED = {"numpy.random": lambda module: module.seed(), "torch": lambda module: module.default_generator.seed()}
_ours = [name for name in _RESEED if name not in sys.modules]


def _reseed() -> None:
    while _ours:  # emptied, since a child's own children inherit its generators as usual
        name = _ours.pop()
        if name in sys.modules:
            _RESEED[name](sys.modules[name])


os.register_at_fork(after_in_child=_reseed)
importlib.import_module("fastshard.loader.dataloader")
