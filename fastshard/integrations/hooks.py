"""Every function of another library that we wrap. It is wrapped when that library is imported, before or after us.

A wrapper is called with the original first, and passes on to it whatever does not concern fastshard.
"""

from __future__ import annotations

import functools
import importlib
import sys
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import wrapt
from packaging.version import Version


class Library(NamedTuple):
    """`wrappers` maps "module:function" to a name in the module `adapter`. Later minor versions are taken too."""

    adapter: str
    tested: str
    wrappers: dict[str, str]


_LIGHTNING = {
    "trainer.connectors.data_connector:_process_dataloader": "process_loader",
    "loops.evaluation_loop:_EvaluationLoop._evaluation_step": "evaluation_step",
    "trainer.connectors.logger_connector.result:_ResultMetric.update": "update_logged",
    "trainer.connectors.logger_connector.result:_ResultMetric.compute": "compute_logged",
    "utilities.combined_loader:CombinedLoader.__iter__": "start_epoch",
    "utilities.combined_loader:CombinedLoader._state_dicts": "loader_states",
}
_FABRIC = {"fabric:Fabric._setup_dataloader": "set_up_for_fabric"}
LIBRARIES = {
    "accelerate": Library(
        "accelerate",
        "1.16",
        {
            "accelerator:Accelerator._prepare_one": "prepare_one",
            "accelerator:Accelerator.prepare_data_loader": "prepare_and_register",
            "accelerator:Accelerator.backward": "backward",
            "accelerator:Accelerator.gather": "gather",
            "accelerator:Accelerator.gather_for_metrics": "gather_for_metrics",
            "data_loader:prepare_data_loader": "prepare_data_loader",
            "data_loader:skip_first_batches": "skip",
        },
    ),
    "transformers": Library(
        "transformers",
        "5.27",
        {
            "trainer:Trainer._get_dataloader": "get_loader",
            "trainer:Trainer.set_initial_training_values": "note_training_loader",
            "trainer:Trainer.evaluation_loop": "evaluation_loop",
            "trainer:Trainer._save_rng_state": "save_position",
            "trainer:Trainer._load_optimizer_and_scheduler": "load_position",
            "trainer_utils:has_length": "ask_for_length",
        },
    ),
    "lightning": Library(
        "lightning",
        "2.6",
        {
            **{f"pytorch.{place}": name for place, name in _LIGHTNING.items()},
            **{f"fabric.{place}": name for place, name in _FABRIC.items()},
        },
    ),
    "lightning_fabric": Library("lightning", "2.6", _FABRIC),
    "pytorch_lightning": Library("lightning", "2.6", _LIGHTNING),
    "torchdata": Library(
        "torchdata",
        "0.11",
        {
            "stateful_dataloader.stateful_dataloader:StatefulDataLoader._get_iterator": "start_iterator",
            "stateful_dataloader.stateful_dataloader:_StatefulMultiProcessingDataLoaderIter._reset": "restart_iterator",
            "stateful_dataloader.stateful_dataloader:StatefulDataLoader.state_dict": "save_epochs",
            "stateful_dataloader.stateful_dataloader:StatefulDataLoader.load_state_dict": "load_epochs",
        },
    ),
}

_wrapped: defaultdict[str, set[str]] = defaultdict(set)


def _redirected(*args: Any, _fastshard_wrapper: Callable[..., Any], **kw: Any) -> Any:
    return _fastshard_wrapper(*args, **kw)


def wrap(module: types.ModuleType, path: str, wrapper: Callable[..., Any]) -> bool:
    """Returns whether the module has that function or method."""
    owner_name, _, name = path.rpartition(".")
    owner = getattr(module, owner_name, None) if owner_name else module
    function: Any = getattr(owner, name, None)
    if not isinstance(function, types.FunctionType) or (owner is module and function.__closure__):
        return False
    if function.__closure__ or name not in vars(owner):
        setattr(owner, name, functools.wraps(function)(lambda *args, **kw: wrapper(function, *args, **kw)))
        return True
    # The function object itself changes, since `from module import function` may have run, or a method been bound.
    original = types.FunctionType(function.__code__, function.__globals__, name, function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    function.__code__, function.__defaults__ = _redirected.__code__, None
    function.__kwdefaults__ = {"_fastshard_wrapper": functools.partial(wrapper, original)}
    vars(function)["__wrapped__"] = original
    return True


def _call_adapter(adapter: str, name: str, /, *args: Any, **kw: Any) -> Any:
    # Imported late, as the adapters import the loader, which installs these hooks.
    return getattr(importlib.import_module(f"{__package__}.{adapter}"), name)(*args, **kw)


def _attach(package: str, place: str, module: types.ModuleType) -> None:
    library = LIBRARIES[package]
    wrapper = functools.partial(_call_adapter, library.adapter, library.wrappers[place])
    if wrap(module, place.partition(":")[2], wrapper):
        _wrapped[package].add(place)


@functools.cache
def install() -> None:
    for package, library in LIBRARIES.items():
        for place in library.wrappers:
            module = f"{package}.{place.partition(':')[0]}"
            wrapt.register_post_import_hook(functools.partial(_attach, package, place), module)


def why_untested(package: str) -> str | None:
    library = LIBRARIES[package]
    version, tested = Version(sys.modules[package].__version__), Version(library.tested)
    if version.major != tested.major or version.minor < tested.minor:
        return f"this is {package} {version}"
    missing = [place for place in library.wrappers if place not in _wrapped[package]]
    return f"{package} {version} has no {missing[0]}" if missing else None


def require_tested(package: str) -> None:
    if (reason := why_untested(package)) is not None:
        tested = LIBRARIES[package].tested
        raise RuntimeError(
            f"fastshard works with {package} {tested} and its later minor versions, but {reason}, which might repeat "
            f"or miss samples. Install '{package}=={tested}.*', or upgrade fastshard."
        )
