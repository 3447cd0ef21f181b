"""Many short epochs, left early or with a process killed. `--soak-epochs 2000 --timeout 3600` makes it the long run."""

import gc
import gzip
import os
import random
import shutil
import signal
import threading
from pathlib import Path

import psutil
import torch
from shardlib import image_fields, make_shards
from torchvision import transforms as T

from fastshard import DataLoader, ShardDataset, WebDataset, WorkerError

SAMPLES, BATCH = 96, 8
AUGMENT = T.Compose([T.RandomResizedCrop(64), T.ToTensor()])


def makers(paths, urls):
    def stages(dataset):
        return dataset.decode("pil").to_tuple("jpg", "cls").map_tuple(AUGMENT, None)

    sources = paths, urls, [f"{path}.gz" for path in paths], [f"pipe:cat {path}" for path in paths]
    datasets = [*(stages(WebDataset(source).shuffle(20)) for source in sources), stages(ShardDataset(paths))]
    return [
        lambda dataset=dataset, workers=workers, persistent=persistent: DataLoader(
            dataset, BATCH, num_workers=workers, persistent_workers=persistent, timeout=60 if workers else 0
        )
        for dataset in datasets
        for workers, persistent in ((0, False), (2, False), (2, True))
    ]


def run_epoch(loader, rng):
    """Returns whether the loader can be used again."""
    fate = rng.choice(["finish", "finish", "leave", "leave", "kill"])
    moment, batches, labels = rng.randrange(SAMPLES // BATCH), iter(loader), []
    try:
        for step, (_, batch) in enumerate(batches):
            labels += batch.tolist()
            if step == moment and fate == "leave":
                return True
            if step == moment and fate == "kill" and batches.pools:
                os.kill(rng.choice(rng.choice(batches.pools).processes).pid, signal.SIGKILL)
    except WorkerError:
        assert fate == "kill"
        return False
    assert sorted(labels) == list(range(SAMPLES))
    return fate != "kill"


def footprint(others):
    gc.collect()
    me = psutil.Process()
    assert not psutil.wait_procs(set(me.children(recursive=True)) - others, timeout=30)[1]
    for thread in threading.enumerate():
        if thread.name.startswith("fastshard"):
            thread.join(10)
    gc.collect()
    return me.num_fds(), len(me.memory_maps(grouped=False)), me.memory_info().rss


def test_no_hang_and_flat_memory_and_descriptors(nginx, request):
    paths = make_shards(nginx.root, [SAMPLES // 3] * 3, image_fields)
    for path in paths:
        with open(path, "rb") as plain, gzip.open(f"{path}.gz", "wb") as packed:
            shutil.copyfileobj(plain, packed)
    kinds = makers(paths, [f"{nginx.url}/{Path(path).name}" for path in paths])
    list(DataLoader(range(1), num_workers=1))  # a fork server, if that is the start method, stays
    rng, others, footprints = random.Random(0), set(psutil.Process().children(recursive=True)), []
    torch.manual_seed(0)
    for _ in range(4):
        for make in kinds:
            loader = make()
            for _ in range(-(-request.config.getoption("soak_epochs") // (4 * len(kinds)))):
                if not run_epoch(loader, rng):
                    loader = make()
        del loader
        footprints.append(footprint(others))
    print("descriptors, mappings and resident bytes after each quarter:", footprints)
    (descriptors, mappings, resident), last = footprints[1], footprints[-1]
    assert last[0] <= descriptors and last[1] <= mappings + 50 and last[2] <= resident + 30e6
