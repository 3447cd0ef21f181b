"""Check structure, checksums and keys, and list every problem."""

from __future__ import annotations

import argparse
import collections
import contextlib
import functools
import json
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fastshard.cli.output import counted, error_text, print_json, printable, progress
from fastshard.cli.shards import NO_SAMPLE, Items, add_shard_arguments, at_least, named_shards, read_rows, read_samples
from fastshard.errors import DecodingError, IndexWarning, redacted
from fastshard.shards.fields import fields_of

if TYPE_CHECKING:
    from fastshard.codecs import Decoder
    from fastshard.shards.grouping import ReadOptions

Problem = dict[str, Any]
_current = threading.local()  # `checked` is the shard that this thread is reading


@dataclass
class Checked:
    """What one shard holds. Its keys are kept as hashes. `keys_at` names the few that repeat, by their places."""

    url: str
    indexed: bool = False
    hashes: Any = None
    keys_at: Callable[[list[int]], list[str]] = field(init=False)
    undecoded: set[str] = field(default_factory=set)
    problems: dict[str, Problem] = field(default_factory=dict)  # by message, since two passes can meet one flaw

    def note(self, error: Exception) -> None:
        where = {name: getattr(error, source, None) for name, source in (("key", "key"), ("field", "k"))}
        message = error_text(error)
        self.problems[message] = _problem(self.url, message, offset=getattr(error, "offset", None), **where)


def _problem(url: str, message: str, **where: Any) -> Problem:
    return {"shard": redacted(url), "offset": None, "key": None, "field": None, **where, "message": message}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shard_arguments(parser)
    parser.add_argument("--decode", action="store_true", help="also decode every field; no code from a shard is run")
    parser.add_argument(
        "--jobs", type=at_least(1), metavar="N", help="shards to read at once (default: one a core, at least 8)"
    )


def run(args: argparse.Namespace) -> int:
    from fastshard.shards.indexing import reading_threads
    from fastshard.shards.threads import in_threads

    urls, options = named_shards(args)
    check = functools.partial(_check, options=options, decoder=_decoder() if args.decode else None)
    shards: list[Checked] = []
    problems: list[Problem] = []

    def report(problem: Problem) -> None:
        problems.append(problem)
        if not args.json:
            bar.clear()
            print(printable(problem["message"]))

    with _bad_indexes_noted(), progress(len(urls), "shard", "verifying") as bar:
        for shard in in_threads(check, urls, args.jobs or reading_threads()):
            shards.append(shard)
            for problem in shard.problems.values():
                report(problem)
            bar.update(1)
        for problem in *_lost_shards(args.shards, urls, options), *_repeated_keys(shards):
            report(problem)
    samples, indexed = sum(len(shard.hashes) for shard in shards), sum(shard.indexed for shard in shards)
    if not samples and not problems:
        report(_problem(urls[0], NO_SAMPLE))
    undecoded = sorted(set().union(*(shard.undecoded for shard in shards)))
    if args.json:
        totals = {"shards": len(urls), "indexed": indexed, "samples": samples}
        print_json({**totals, "fields_without_decoder": undecoded, "problems": problems})
    else:
        print(f"{counted(len(problems), 'problem')}; read {counted(samples, 'sample')} in", counted(len(urls), "shard"))
        if unchecked := sum(len(shard.hashes) > 0 and not shard.indexed for shard in shards):
            print(f"{counted(unchecked, 'shard')} had no checksums to compare; 'fastshard index' adds them")
        if undecoded:
            print(printable(f"not decoded, for want of a known format: {', '.join(undecoded)}"))
    return int(bool(problems))


def _decoder() -> Decoder:
    from fastshard.codecs import Decoder, torch_audio, torch_video

    return Decoder(["pil", torch_audio, torch_video])


@contextlib.contextmanager
def _bad_indexes_noted() -> Iterator[None]:
    """A reader at most warns of a stale or damaged index or file of seek points. Here it is a problem."""
    with warnings.catch_warnings():
        show = warnings.showwarning

        def note(message: Any, *details: Any) -> None:
            if isinstance(message, IndexWarning):
                _current.checked.note(message)
            else:
                show(message, *details)

        warnings.simplefilter("always", IndexWarning)
        warnings.showwarning = note  # type: ignore[assignment]
        yield


def _check(url: str, options: ReadOptions, decoder: Decoder | None) -> Checked:
    import numpy as np

    from fastshard.shards._samples import key_hash
    from fastshard.shards.seekpoints import check_seek_points

    checked = _current.checked = Checked(url)
    keys = []
    try:
        for item in _items(checked, options, decoder is not None):
            if isinstance(item, Exception):
                checked.note(item)
                continue
            keys.append(item["__key__"])
            if decoder is not None:
                _decode(item, decoder, checked)
        if not checked.problems:  # a damaged shard cannot say what its points should be
            check_seek_points(url, options)
    except (ValueError, OSError) as error:
        checked.note(error)
    if checked.hashes is None:
        checked.hashes = np.fromiter(map(key_hash, keys), np.int64, len(keys))
        checked.keys_at = functools.partial(_unpacked_keys, zlib.compress(json.dumps(keys).encode(), 1))
    return checked


def _unpacked_keys(packed: bytes, places: list[int]) -> list[str]:
    keys = json.loads(zlib.decompress(packed))
    return [keys[place] for place in places]


def _read_keys(url: str, options: ReadOptions, places: list[int]) -> list[str]:
    from fastshard.shards.scan import scan_shard

    samples = read_rows(url, options, scan_shard(url, options), places)
    return [sample["__key__"] for sample in samples if not isinstance(sample, Exception)]


def _items(checked: Checked, options: ReadOptions, wanted: bool) -> Items:
    """Walks a local shard's headers whatever is recorded of it. An index also leads past a damaged header.

    A sound shard's samples are not built, unless they are `wanted`.
    """
    import numpy as np

    from fastshard.shards.indexfile import CHECKSUM, KEY_HASH, mismatch
    from fastshard.shards.indexing import summed_scan
    from fastshard.shards.scan import Scan, scan_headers
    from fastshard.shards.sidecars import sidecar_table, stream_index
    from fastshard.storage.files import local_path
    from fastshard.storage.streams import is_stream

    url = checked.url
    if is_stream(url):
        checked.indexed = (index := stream_index(url, options))[0] is not None
        return read_samples(url, options, index)
    with open(local_path(url), "rb") as file:
        scan = (scan_headers if wanted else summed_scan)(file.fileno(), url, options)
        table = sidecar_table(file.fileno(), url, options.require_end)
    checked.indexed = table is not None
    if scan.table.shape[1] > CHECKSUM and (table is None or np.array_equal(scan.table, table)):
        checked.hashes = scan.table[:, KEY_HASH].copy()
        checked.keys_at = functools.partial(_read_keys, url, options)
        return iter(())
    if table is None:
        return read_rows(url, options, scan)
    if scan.first_damage is not None:
        checked.note(scan.first_damage)
    elif not np.array_equal(scan.table[:, :CHECKSUM], table[:, :CHECKSUM]):
        checked.note(mismatch(url))
    return read_rows(url, options, Scan(table, scan.stamp))


def _decode(sample: dict[str, Any], decoder: Decoder, checked: Checked) -> None:
    for name, data in fields_of(sample).items():
        try:
            if decoder.decode_field(sample, name) is data:
                checked.undecoded.add(name)
        except DecodingError as error:
            if isinstance(error.__cause__, ImportError):  # this machine's fault, and the same for every sample
                raise error.__cause__ from None
            checked.note(error)


def _lost_shards(arguments: Sequence[str], urls: Sequence[str], options: ReadOptions) -> Iterator[Problem]:
    """What pack.json lists, but a folder that was named whole, as `shards` or `shards/*`, does not hold."""
    from fastshard.packing.companions import packed_names
    from fastshard.storage.files import local_path
    from fastshard.storage.urls import MANIFEST

    folders: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for url in urls:
        folder, name = os.path.split(local_path(url))
        folders[folder][name] = url
    paths = [os.path.expanduser(local_path(part)) for argument in arguments for part in argument.split("::")]
    whole = {os.path.dirname(path) if os.path.basename(path) in ("", "*", MANIFEST) else path for path in paths}
    for folder in sorted(whole & folders.keys()):
        for name in packed_names(next(iter(folders[folder].values())), options.store):
            if name not in folders[folder]:
                lost = os.path.join(folder, name)
                yield _problem(lost, f"{redacted(lost)} is missing, but {MANIFEST} lists it. Copy or pack it again.")


def _repeated_keys(shards: Sequence[Checked]) -> Iterator[Problem]:
    import numpy as np

    hashes = np.concatenate([shard.hashes for shard in shards])
    hashes.sort()
    repeated = np.unique(hashes[1:][hashes[1:] == hashes[:-1]])
    places = collections.defaultdict(list)
    for shard in shards if len(repeated) else ():
        nearest = repeated.take(repeated.searchsorted(shard.hashes), mode="clip")
        if len(rows := np.flatnonzero(nearest == shard.hashes)):
            for key in shard.keys_at(rows.tolist()):
                places[key].append(shard.url)
    for key, urls in places.items():
        if len(urls) > 1:  # else two keys only shared a hash
            names = ", ".join(map(redacted, dict.fromkeys(urls)))
            message = f"{len(urls):,} samples have the key {key!r}, in {names}. Give each sample its own key."
            yield _problem(urls[1], message, key=key)
