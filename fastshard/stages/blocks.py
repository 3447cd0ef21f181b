"""Joins token sequences and cuts them into blocks of one length."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastshard.stages._loops import with_keys
from fastshard.stages.fields import getfirst
from fastshard.stages.handlers import Handler, Losses, reraise_exception
from fastshard.stages.packers import Measured, Packer, Picks, Slices, checked, this_sample
from fastshard.stages.trace import current_trace

Integers = NDArray[np.integer[Any]]


class Tokens(NamedTuple):
    """Documents end to end: those with `keys` begin at `starts`."""

    ids: Integers
    starts: Integers
    keys: list[Any]

    def between(self, start: int, stop: int) -> Tokens:
        first, last = self.starts.searchsorted([start, stop]).tolist()
        return Tokens(self.ids[start:stop], self.starts[first:last] - start, self.keys[first:last])


def _joined(pieces: Sequence[Tokens], dtype: np.dtype[Any]) -> Tokens:
    offsets = itertools.accumulate((len(piece.ids) for piece in pieces), initial=0)
    return Tokens(
        np.concatenate([piece.ids for piece in pieces], dtype=dtype, casting="unsafe"),
        np.concatenate([piece.starts + offset for piece, offset in zip(pieces, offsets)]),
        [key for piece in pieces for key in piece.keys],
    )


class Blocks(Packer):
    """Joins token sequences end to end and cuts them into blocks of `length`, for language pre-training.

    Only what does not fill a last block at the epoch's end is left out. A block counts as the samples that begin in it.

    Args:
        length: The tokens in a block.
        separator: A token, or a list of them, that follows each sample.
        field: The name or tuple position of the tokens, for samples that have several fields. Without it a sample is
            a list, array or tensor of integers, or has only that field.
        positions: Makes a block a dict of `input_ids` and `position_ids`, which start from 0 in each block and at
            each document, as attention over packed sequences takes them.
        documents: Makes it a dict with `document_ids`, which number the block's documents from 0, for a mask.
        pad: A token to fill the last block with, so that nothing is left out. It counts as one more document.
        dtype: An integer type of numpy's for arrays, or of torch's for tensors.
        handler: Decides about a sample that is no sequence of such integers.

    Examples:
        >>> documents = fastshard.FluidWrapper([[1, 2], [3, 4, 5, 6], [7]])
        >>> [block.tolist() for block in documents.blocks(4, separator=0)]
        [[1, 2, 0, 3], [4, 5, 6, 0]]
    """

    def __init__(
        self,
        length: int,
        separator: int | Sequence[int] | None = None,
        *,
        field: str | int | None = None,
        positions: bool = False,
        documents: bool = False,
        pad: int | None = None,
        dtype: Any = np.int64,
        handler: Handler = reraise_exception,
    ) -> None:
        if operator.index(length) < 1:
            raise ValueError(f"blocks() needs a length of at least 1, but got {length}")
        super().__init__(length, None, handler)
        self.length, self.field, self.positions, self.documents = int(length), field, positions, documents
        self.tensors = isinstance(dtype, torch.dtype)
        self.dtype = torch.empty(0, dtype=dtype).numpy().dtype if self.tensors else np.dtype(dtype)
        if self.dtype.kind not in "iu":
            raise ValueError(f"blocks() needs an integer dtype, but got {dtype}")
        self.separator, self.pad = self._constant(separator, "the separator"), self._constant(pad, "pad")[:1]
        self.window, self.shown = 128, (length,)

    def _constant(self, tokens: Any, name: str) -> Integers:
        if isinstance(tokens, str):
            raise TypeError(f"{name} must be a token's id, such as tokenizer.eos_token_id, but is {tokens!r}")
        ids = self._as_ids([] if tokens is None else np.atleast_1d(tokens), name)
        # The narrowest type, so that it does not widen the documents that it is joined with.
        return ids.astype(np.result_type(np.uint8, *map(np.min_scalar_type, ids.tolist())))

    def _as_ids(self, tokens: Any, name: str | None = None) -> Integers:
        ids = np.asarray(tokens)
        if ids.ndim == 2 and len(ids) == 1:  # as a tokenizer returns one text's tensor
            ids = ids[0]
        if ids.ndim == 1 and not len(ids):
            return np.empty(0, np.uint8)
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            kind = f"{ids.dtype} of shape {ids.shape}" if ids.ndim else type(tokens).__name__
            raise TypeError(
                f"blocks() takes sequences of token ids, but {name or this_sample()} is {kind}. Decode or tokenize "
                "it first."
            )
        if not np.can_cast(ids.dtype, self.dtype):
            limits = np.iinfo(self.dtype)
            if ids.min() < limits.min or ids.max() > limits.max:
                raise ValueError(f"{name or this_sample()} has token ids that {self.dtype} cannot hold")
        return ids.astype(np.int64) if ids.dtype == np.uint64 else ids  # which numpy joins with others as floats

    def _document(self, sample: Any) -> Integers | None:
        if isinstance(sample, Mapping):
            names = [self.field] if self.field is not None else [name for name in sample if str(name)[:2] != "__"]
            if len(names) != 1:
                raise ValueError(f"{this_sample()} has the fields {names}; name that of the tokens: blocks(field=...)")
            sample = getfirst(sample, str(names[0]))
        elif isinstance(self.field, str):
            raise TypeError(f"blocks(field={self.field!r}) takes dicts, but {this_sample()} is {type(sample).__name__}")
        elif self.field is not None:
            sample = sample[self.field]
        elif type(sample) is tuple and sample and not isinstance(sample[0], (int, np.integer)):
            if len(sample) > 1:
                raise ValueError(f"{this_sample()} has {len(sample)} fields; name that of the tokens: blocks(field=0)")
            sample = sample[0]
        ids = self._as_ids(sample)
        return ids if len(ids) or len(self.separator) else None

    def measured(self, items: Iterator[Any], losses: Losses) -> Measured | None:
        documents, keys = checked(items, self._document, losses)
        if not documents:
            return None
        lengths = np.array(list(map(len, documents))) + len(self.separator)
        if len(self.separator):
            documents = [part for document in documents for part in (document, self.separator)]
        ids = np.concatenate(documents)
        return Measured(len(ids), Tokens(ids, lengths.cumsum() - lengths, keys))

    def built(self, pieces: Sequence[Tokens]) -> Iterator[Any]:
        """The blocks of these tokens, in memory of their own. If they do not fill the last, the epoch has ended."""
        length, trace, count = self.length, current_trace(), sum(len(piece.ids) for piece in pieces)
        padding = Tokens(np.repeat(self.pad, -count % length), np.empty(0, np.int64), [])
        ids, starts, keys = _joined([*pieces, padding], self.dtype)
        edges = np.arange(0, len(ids) + 1, length)
        cuts = starts.searchsorted(edges).tolist()
        trace.filtered += len(keys) - cuts[-1]
        fields = {"input_ids": ids[: edges[-1]]}
        if self.positions or self.documents:
            bounds = np.union1d(np.append(starts[: cuts[-1]], min(count, edges[-1])), edges)
            runs = np.diff(bounds)
            if self.positions:
                fields["position_ids"] = np.arange(edges[-1]) - np.repeat(bounds[:-1], runs)
            if self.documents:
                in_block = np.arange(len(runs)) - bounds.searchsorted(bounds[:-1] // length * length)
                fields["document_ids"] = np.repeat(in_block, runs)
        rows = [values.reshape(-1, length) for values in fields.values()]
        columns = [list(torch.from_numpy(values) if self.tensors else values) for values in rows]
        blocks = [dict(zip(fields, block)) for block in zip(*columns)] if len(fields) > 1 else columns[0]
        return with_keys(blocks, [keys[start:stop] for start, stop in itertools.pairwise(cuts)], trace)

    def built_from(self, content: Callable[[Any], Any], slices: Slices, picks: Picks) -> Iterator[Any]:
        return self.built([content(address).between(start, stop) for address, start, stop in slices])

    def run(self, source: Iterable[Any]) -> Iterator[Any]:
        pieces, waiting = list[Tokens](), 0
        # One sample at a time, so that whoever stops reading has not made this read further.
        for units, tokens, _ in self._measured_in_turn(source, 1):
            if waiting + units >= self.length:
                whole = units - (waiting + units) % self.length
                yield from self.built([*pieces, tokens.between(0, whole)])
                pieces, waiting, units, tokens = [], 0, units - whole, tokens.between(whole, units)
            pieces.append(tokens)
            waiting += units
        yield from self.built(pieces)
