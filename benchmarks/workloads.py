"""The table of workloads."""

from dataclasses import dataclass, field
from typing import Any, Literal

from benchmarks.contenders import LOCAL, PEERS, SUBJECT, TUNED
from benchmarks.data import SHARDS, Corpus
from benchmarks.servers import Server

NEVER_SLOWER = 1.0


@dataclass(frozen=True)
class Workload:
    name: str
    summary: str
    program: str  # a function in `programs`, named so that listing workloads needs no torch
    samples: int  # in one epoch; sized to keep the slowest peer near ten seconds on two cores
    target: float  # the least ratio to the fastest peer that fastshard aims for
    corpus: Corpus | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the program's keyword arguments
    epochs: int = 1  # multiplies --epochs
    peers: tuple[str, ...] = ("webdataset",)
    server: Server | None = None
    seconds: float = 0  # a timing repeats the epochs until this much has passed
    # Whether each timed epoch starts with an empty cache folder, or all follow an untimed one.
    timed: Literal["first", "later"] | None = None
    shorter: dict[str, int] = field(default_factory=dict)  # the samples in an epoch of each slow peer

    @property
    def caches(self) -> bool:
        return self.program == "cached"

    @property
    def writes(self) -> bool:
        return self.program in ("write", "pack")

    @property
    def reads_shards(self) -> bool:
        return self.corpus is not None and self.corpus.layout != "folders" and not self.writes

    def contenders(self, only: list[str]) -> list[str]:
        """Return fastshard and its peers here, or those of them that `only` names."""
        return [name for name in (SUBJECT, *self.peers) if name in only or not only]

    def samples_at(self, scale: float, contender: str) -> int:
        """Return the size of an epoch, which leaves no shard empty."""
        return max(round(self.shorter.get(contender, self.samples) * scale), 2 * SHARDS)


ORIGINALS, SMALL = Corpus("originals"), Corpus("160px")
TORCH = ("torch",)
TRAINING_PEERS = tuple(name for name in PEERS if name not in ("albumentations", TUNED))
FASTEST_PEERS = "dali", "ffcv", "torchdata"
TEXT_PEERS = "webdataset-pillow", "dali", "spdl", "litdata"
TENSOR_PEERS = "torch-dataloader", "spdl", "torchdata"


def _recipe(
    name: str, summary: str, samples: int, targets: tuple[float, float], peers: tuple[str, ...] = (), **options: Any
) -> list[Workload]:
    """A function of `recipes` on both sizes of photograph. It reads loose files if its peer is torch's loader."""
    options = {"name": options.pop("function", name).replace("-", "_"), **options}
    layout: Any = "folders" if peers == TORCH else "shards"
    return [
        Workload(
            f"{name}-{content}",
            f"{summary}; {content}",
            "recipe",
            count,
            target,
            Corpus(content, layout),
            options,
            peers=peers or ("webdataset",),
        )
        for content, count, target in zip(("originals", "160px"), (samples, 2 * samples), targets)
    ]


# fmt: off
GROUPS = {
    "shards": [
        Workload("originals", "shuffle, decode and augment ImageNet-sized JPEGs", "training", 5120, 2.8, ORIGINALS),
        Workload("160px", "the same on 160 px copies", "training", 12_288, 8, SMALL),
        Workload("raw", "undecoded 1 KB samples in one process", "raw", 100_000, 60, Corpus("1kb")),
    ],
    "loader": [
        Workload("tensors", "ready 3x224x224 float tensors, batches of 64", "ready_tensors", 32_768, 3.3, peers=TORCH),
        Workload("small-samples", "small samples from a plain dataset, batches of 4", "small_samples", 40_000, 5,
                 peers=TORCH),
        Workload("rows-3", "TensorDataset, 3 floats a row, shuffled batches of 256, no workers", "rows", 500_000, 30,
                 options={"width": 3}, epochs=4, peers=TORCH),
        Workload("rows-784", "the same with 784 floats a row", "rows", 60_000, 8,
                 options={"width": 784}, epochs=20, peers=TORCH),
        Workload("folder-originals", "ImageFolder with the training transform", "image_folder", 5120, 2.2,
                 Corpus("originals", "folders"), peers=TORCH),
        Workload("folder-160px", "the same on 160 px copies", "image_folder", 12_288, 6,
                 Corpus("160px", "folders"), peers=TORCH),
        Workload("tokens", "padded token batches of 32 from a custom collate_fn", "tokens", 131_072, 2, peers=TORCH),
        Workload("tensors-no-workers", "ready tensors without workers", "ready_tensors", 16_384, NEVER_SLOWER,
                 options={"num_workers": 0}, peers=TORCH),
        Workload("short-epochs", "50 epochs of 16 small batches", "small_samples", 64, NEVER_SLOWER,
                 epochs=50, peers=TORCH),
        Workload("plain-no-workers", "small samples without workers", "small_samples", 400_000, NEVER_SLOWER,
                 options={"num_workers": 0}, peers=TORCH),
        Workload("iterable", "small samples from an IterableDataset, batches of 64", "iterable", 262_144, NEVER_SLOWER,
                 peers=TORCH),
    ],
    "webdataset": [
        Workload("write-1kb", "ShardWriter, 1 KB samples", "write", 100_000, 15, Corpus("1kb")),
        Workload("write-jpeg", "ShardWriter, 110 KB JPEG bytes", "write", 5120, 2, ORIGINALS, epochs=2),
        Workload("text", "decoded text and labels, batches of 256", "text", 131_072, 35, Corpus("text")),
        Workload("opaque-map", "the training transform inside .map(fn)", "opaque_map", 5120, 1.2, ORIGINALS),
        Workload("pipeline", "a hand-built DataPipeline under WebLoader, 160 px", "pipeline", 12_288, NEVER_SLOWER,
                 SMALL),
        Workload("torch-loader", "WebDataset under torch's own DataLoader, 160 px", "training", 12_288, NEVER_SLOWER,
                 SMALL, options={"torch_loader": True}),
        Workload("open-clip", "open_clip's training reader, 160 px", "open_clip", 8192, NEVER_SLOWER, SMALL),
        Workload("timm", "timm's training reader under torch's DataLoader, 160 px", "timm", 8192, NEVER_SLOWER, SMALL),
    ],
    "recipes": [
        *_recipe("hand-written", "a Dataset that calls Image.open, then self.transform", 4096, (2.8, 6), TORCH),
        *_recipe("weights", "ResNet50_Weights.DEFAULT.transforms() on an ImageFolder", 4096, (2.8, 6), TORCH),
        *_recipe("reference", "torchvision's training preset, with mixup in collate_fn", 4096, (2.6, 4.5), TORCH),
        *_recipe("timm-transform", "timm's create_transform with RandAugment and erasing", 4096, (2.4, 4)),
        *_recipe("timm-loader", "timm's create_loader", 4096, (2.4, 4), TORCH),
        *_recipe("timm-bytes", "the same with fast_collate", 4096, (2.4, 4), TORCH, function="timm_loader", fast=True),
        *_recipe("timm-reader", "timm's shard reader and RandAugment", 4096, (2.4, 4)),
        *_recipe("timm-torch", "the same with torch's loader on both sides", 4096, (NEVER_SLOWER, NEVER_SLOWER),
                 function="timm_reader", torch_loader=True),
        *_recipe("moco", "MoCo v2: two views, Pillow's blur", 1024, (4.5, 5), function="views", method="moco"),
        *_recipe("simclr", "SimCLR: two views, torchvision's blur", 512, (4.5, 5), function="views", method="simclr"),
        *_recipe("dino", "DINO: two large views and eight small", 512, (4.5, 5), function="views", method="dino"),
        *_recipe("clip", "open_clip's reader, transform and tokenizer", 4096, (3, 5)),
        *_recipe("diffusers", "resize, crop and to_tensor inside .map(fn), at 512 px", 1024, (4, 6)),
        *_recipe("lanczos", "the same with LANCZOS", 1024, (4, 6), function="diffusers", interpolation="lanczos"),
        *_recipe("buckets", "Pillow's own resize and crop to the nearest of five shapes", 1024, (4, 6)),
        *_recipe("mask", "v2 transforms on an image and its mask", 4096, (3, 4), function="annotated", kind="mask"),
        *_recipe("boxes", "v2 transforms on an image and its boxes", 4096, (3, 4), function="annotated", kind="boxes"),
        *_recipe("processor", "Hugging Face's CLIPImageProcessor on each sample", 2048, (2, 3)),
        *[Workload(name, f"torchvision's {title}, batches of 128", "recipe", 50_000, 4, options={"name": name},
                   peers=TORCH) for name, title in (("cifar", "CIFAR-10 with a padded crop"), ("mnist", "MNIST"))],
        *_recipe("peers-randaugment", "RandAugment, against those who bring their own", 4096, (2, 2),
                 ("dali", "albumentations"), function="timm_transform"),
        *_recipe("peers-views", "MoCo's two views, against the same", 2048, (2, 2), ("dali", "albumentations"),
                 function="views", method="moco"),
    ],
    "packing": [
        Workload("pack", "class folders of 110 KB JPEGs into shards, against a ShardWriter loop", "pack", 20_000, 2,
                 Corpus("originals", "folders")),
        Workload("pack-tar", "the same against tar cf, which neither shuffles nor indexes", "pack", 20_000,
                 NEVER_SLOWER, Corpus("originals", "folders"), peers=("tar",)),
        Workload("pack-parquet", "110 KB JPEGs in Parquet, against a pyarrow loop into ShardWriter", "pack", 10_000, 2,
                 Corpus("originals", "parquet")),
        Workload("pack-parquet-text", "the same with short texts", "pack", 65_536, 2, Corpus("text", "parquet")),
        Workload("pack-jsonl", "the same texts in JSON Lines", "pack", 65_536, 2, Corpus("text", "jsonl")),
    ],
    "peers": [
        Workload("peers-originals-first", "training transform, ImageNet-sized JPEGs, first epoch", "training", 5120,
                 2.6, ORIGINALS, peers=FASTEST_PEERS, seconds=3, timed="first",
                 shorter=dict.fromkeys(FASTEST_PEERS, 2560)),
        Workload("peers-originals", "training transform, ImageNet-sized JPEGs, later epochs", "training", 5120, 3.5,
                 ORIGINALS, peers=TRAINING_PEERS, seconds=3, timed="later", shorter=dict.fromkeys(PEERS, 2560)),
        Workload("peers-160px", "training transform, 160 px JPEGs", "training", 12_288, 3, SMALL, peers=TRAINING_PEERS,
                 seconds=3, shorter={name: 5120 for name in PEERS if name not in ("ffcv", "floor")}),
        Workload("peers-text", "text and labels, shuffled batches of 256", "shuffled_text", 262_144, 3, Corpus("text"),
                 peers=TEXT_PEERS, seconds=3, shorter={"webdataset-pillow": 65_536}),
        Workload("peers-tensors", "ready tensors, with workers", "ready_tensors", 16_384, 2,
                 peers=TENSOR_PEERS, seconds=3, shorter=dict.fromkeys(TENSOR_PEERS, 8192)),
        Workload("peers-tensors-tuned", "ready tensors, against a tuned allocator", "ready_tensors", 16_384,
                 NEVER_SLOWER, peers=(TUNED,), seconds=3),
        Workload("peers-tensors-no-workers", "ready tensors, in one process", "ready_tensors", 16_384, 2,
                 options={"num_workers": 0}, peers=TENSOR_PEERS, seconds=3, shorter=dict.fromkeys(TENSOR_PEERS, 8192)),
    ],
    "steps": [
        Workload(f"step-{corpus.content}", f"peak memory, with a training step as the bottleneck; {corpus.content}",
                 "stepping", 2560, NEVER_SLOWER, corpus, options={"seconds": seconds})
        for corpus, seconds in ((ORIGINALS, 0.15), (SMALL, 0.08))
    ],
    "commands": [
        Workload(f"{name}-{corpus.content}", f"fastshard {name} on {what}, from the page cache", "command", samples,
                 NEVER_SLOWER, corpus, options={"name": name}, epochs=4, peers=("plain-read",))
        for name in ("index", "verify")
        for what, samples, corpus in (("110 KB JPEGs", 5120, ORIGINALS), ("1 KB samples", 100_000, Corpus("1kb")))
    ],
    "streams": [
        Workload("http-originals", "training from nginx, against the local rate", "training", 5120, 0.85, ORIGINALS,
                 peers=(LOCAL, "webdataset"), server="nginx"),
        Workload("http-160px", "the same on 160 px copies", "training", 12_288, 0.85, SMALL,
                 peers=(LOCAL, "webdataset"), server="nginx"),
        Workload("http-raw", "undecoded 110 KB samples from nginx, in one process", "raw", 5120, 2, ORIGINALS,
                 epochs=4, server="nginx"),
        Workload("http-distant", "the same through workers, at 50 ms a request and 10 MB/s a connection",
                 "raw_batches", 2048, 4, ORIGINALS, server="distant"),
        Workload("gzip", "undecoded 110 KB samples from .tar.gz, in one process", "raw", 2048, 2,
                 Corpus("originals", "gzipped"), epochs=4),
        Workload("gzip-text", "the same with short texts", "raw", 65_536, 2, Corpus("text", "gzipped")),
        Workload("http-cached", "http-raw after a first epoch has filled cache_dir", "cached", 5120, NEVER_SLOWER,
                 ORIGINALS, epochs=4, server="nginx"),
    ],
}
# fmt: on

WORKLOADS = {workload.name: workload for group in GROUPS.values() for workload in group}


def select(names: list[str]) -> list[Workload]:
    """Return the workloads that `names` or their groups stand for, each once. Raises KeyError on an unknown name."""
    chosen = [workload for name in names for workload in GROUPS.get(name) or [WORKLOADS[name]]]
    return list({workload.name: workload for workload in chosen}.values())
