"""Every way by which a shard's samples reach a user, so that a table of shards can be sent along each."""

import gzip
import json
import shlex
import warnings
from collections import defaultdict

import torch

import fastshard
from fastshard import DataPipeline, SimpleShardList, WebDataset

PLACES = ["file", "gzip", "pipe", "http"]
READERS = ["direct", "ours", "torch", "stage", "steps"]


def store(nginx, place, archives, indexed=False):
    """Writes the archives, given by name, and returns their URLs by name."""
    urls = {}
    for name, data in archives.items():
        path = nginx.root / f"{name}.tar{'.gz' * (place == 'gzip')}"
        path.write_bytes(gzip.compress(data, 1) if place == "gzip" else data)
        if indexed:
            fastshard.build_index(path)
        remote = {"pipe": f"pipe:cat {shlex.quote(str(path))}", "http": f"{nginx.url}/{path.name}"}
        urls[name] = remote.get(place, str(path))
    return urls


def unchanged(sample):
    return sample


def samples_by(reader, urls, handler=fastshard.reraise_exception):
    if reader == "random":
        return fastshard.ShardDataset(urls)
    if reader == "stage":
        return DataPipeline(SimpleShardList(urls), fastshard.tarfile_to_samples(handler=handler))
    if reader == "steps":
        files = fastshard.tariterators.tar_file_expander
        opened = fastshard.tariterators.url_opener(({"url": url} for url in urls), handler)
        return fastshard.tariterators.group_by_keys(files(opened, handler), handler=handler)
    dataset = WebDataset(urls, handler=handler)
    loader = {"ours": fastshard.DataLoader, "torch": torch.utils.data.DataLoader}.get(reader)
    return loader(dataset, batch_size=None, num_workers=2, collate_fn=unchanged) if loader else dataset


def by_shard(samples, urls):
    """Each shard's samples, in an order that does not depend on the workers."""
    names, found = {url: name for name, url in urls.items()}, {name: [] for name in urls}
    for sample in samples:
        found[names[sample.pop("__url__")]].append((sample.pop("__key__"), sample))
    return {name: sorted(pairs, key=lambda pair: (pair[0], sorted(pair[1].items()))) for name, pairs in found.items()}


def skipping(reader, urls, log):
    """Each shard's samples, and the messages that a skipping handler got about it in any process."""

    def record(error):
        with open(log, "a") as file:
            file.write(json.dumps([error.url, str(error)]) + "\n")
        return True

    log.write_text("")
    samples, messages = samples_by(reader, list(urls.values()), record), defaultdict(list)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*skipped")
        found = by_shard(samples, urls)
    lines = log.read_text().splitlines()
    for url, message in map(json.loads, lines):
        messages[url].append(message)
    if reader == "ours":
        assert samples.stats.skipped == len(lines)
    return {name: (found[name], messages[url]) for name, url in urls.items()}
