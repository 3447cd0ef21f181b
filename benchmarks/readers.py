"""open_clip's and timm's own webdataset readers, unmodified, on whichever library stands in for webdataset."""

import functools
import importlib
import multiprocessing
from collections.abc import Callable, Iterable
from types import SimpleNamespace

import torch


def stand_in(library: str) -> None:
    """Makes `import webdataset` give `library`. Call it before importing either reader."""
    if library == "fastshard":
        importlib.import_module(library).replace_webdataset()
    else:
        # Its 1.0.2 marks the end of each shard with an empty dict, on which open_clip's training reader fails.
        steps = importlib.import_module("webdataset.tariterators")
        steps.tar_file_expander = functools.partial(steps.tar_file_expander, eof_value=None)
        multiprocessing.set_start_method("fork", force=True)  # or the workers would not have that change


def tokenize(text: str) -> torch.Tensor:
    return torch.tensor([[int(text)]])  # the captions are the labels


def open_clip_loader(
    shards: list[str],
    samples: int,
    batch_size: int,
    workers: int,
    transform: object,
    train: bool,
    tokenizer: Callable = tokenize,
) -> Iterable:
    from open_clip_train.data import get_wds_dataset

    args = SimpleNamespace(
        train_data="::".join(shards),
        val_data="::".join(shards),
        train_num_samples=samples,
        val_num_samples=samples,
        train_data_upsampling_factors=None,
        text_key="cls",
        batch_size=batch_size,
        workers=workers,
        world_size=1,
        seed=0,
    )
    traits = SimpleNamespace(naflex_text_in_token_budget=False, variable_text=False)
    return get_wds_dataset(args, transform, train, tokenizer=tokenizer, model_traits=traits).dataloader


def timm_dataset(shards: list[str], samples: int, batch_size: int, transform: object, train: bool) -> Iterable:
    from timm.data import IterableImageDataset
    from timm.data.readers.reader_wds import ReaderWds

    reader = ReaderWds("/", split=f"{'::'.join(shards)}|{samples}", is_training=train, batch_size=batch_size)
    return IterableImageDataset("/", reader=reader, transform=transform)
