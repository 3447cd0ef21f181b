"""What the manual's reference holds, and in which order."""

import argparse
import types

import fastshard
from fastshard.cli.main import build_parser
from fastshard.datasets.mixing import Mixture
from fastshard.loader.stats import Stats
from fastshard.packing.report import PackReport

# A name goes into the first section that lists the module which defines it, or a package of that module.
SECTIONS = {
    "Datasets": "datasets.webdataset datasets.shard_dataset datasets.mixing datasets.pipeline",
    "Loaders": "loader ranks integrations",
    "Making shards": "packing shards",
    "Images": "vision",
    "Decoding": "codecs",
    "Errors and handlers": "errors stages.handlers",
    "webdataset's building blocks": "datasets.combining datasets.shardlists stages.splitting stages.tars _webdataset",
    "Stages": "stages",
    "Other names": "",
}
SHOWN_LAST = "webdataset's building blocks", "Other names"
RETURNED = Mixture, Stats, PackReport  # users meet these, but never name them
# The classes' other members are for the package itself.
MEMBERS = {
    "WebDataset": "num_samples",
    "ShardDataset": "position compose",
    "DataPipeline": "compose set_epoch with_length with_epoch repeat",
    "Mixture": "set_weights",
    "DataLoader": "state_dict load_state_dict explain stats last_keys",
    "WebLoader": "state_dict load_state_dict",
    "Stats": "wait_fraction worker_utilization",
    "PackReport": "python",
    "TarWriter": "write close abort",
    "ShardWriter": "write finish next_stream close abort",
    "PipelineStage": "run",
    "Stage": "count",
    "AudioClip": "duration",
    "VideoClip": "duration",
    "FluidInterface": " ".join(name for name in vars(fastshard.FluidInterface) if name[0] != "_" and name != "compose"),
}
# Objects that have no docstring of their own.
VALUES = {
    "gopen_schemes": "Your own openers by scheme, each a function of `(url, mode, bufsize)` that returns a stream.",
    "gzfilter": "The decoder that unpacks `.gz` fields for the later ones.",
    "torch_audio": "A decoder that gives `(waveform, rate)` for a sound file.",
    "torch_video": "A decoder that gives `(frames, waveform, info)` for a video file.",
}


def public() -> dict[str, object]:
    """All but webdataset's modules, by name."""
    named = {name: getattr(fastshard, name) for name in fastshard.__all__} | {kind.__name__: kind for kind in RETURNED}
    return {name: value for name, value in named.items() if not isinstance(value, types.ModuleType)}


def _place(value: object) -> tuple[str, int]:
    module = getattr(value, "__module__", "").removeprefix("fastshard.")
    listed = ((title, *entry) for title, own in SECTIONS.items() for entry in enumerate(own.split(" ")))
    return next((title, number) for title, number, start in listed if module.startswith(start))


def _directive(name: str, value: object) -> str:
    if name in VALUES:
        return f".. py:data:: {name}\n   :module: fastshard\n\n   {VALUES[name]}"
    path = f"{value.__module__}.{name}()" if value in RETURNED else f"fastshard.{name}"
    if name[0].islower():  # also a stage's class, which users call like a function
        return f".. autofunction:: {path}"
    members = ", ".join(MEMBERS.get(name, "").split())
    return f".. autoclass:: {path}" + f"\n   :members: {members}" * bool(members)


def api() -> str:
    parts, ordered = [], sorted(public().items(), key=lambda entry: _place(entry[1]))
    for title in sorted(SECTIONS, key=SHOWN_LAST.__contains__):
        entries = [_directive(name, value) for name, value in ordered if _place(value)[0] == title]
        parts.append(f"## {title}\n\n```{{eval-rst}}\n" + "\n\n".join(entries) + "\n```\n")
    modules = ", ".join(f"`{name}`" for name in fastshard.__all__ if name not in public())
    return "\n".join([*parts, f"webdataset's modules: {modules}. `__version__` is the release, as a string.\n"])


def command_options() -> str:
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    helps = (f"### fastshard {name}\n\n```text\n{one.format_help()}```\n" for name, one in commands.choices.items())
    return "\n".join(["## Options\n", *helps])
