"""Time fastshard and its peers in turn, and print a Markdown table.

The exit status is 1 if a contender fails or delivers other work than its peers; speed never affects it.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import measure, photos, report, servers, workloads
from benchmarks.contenders import CONTENDERS, SUBJECT
from benchmarks.data import Store


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.list:
        print(report.listing())
        return 0
    chosen = _choose(parser, args)
    if args.images and not photos.find(args.images):
        parser.error(f"--images: no .jpg or .jpeg files under {args.images}")
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")

    knobs = {name: getattr(args, name) for name in ("workers", "epochs", "rounds", "scale")}
    settings = measure.Settings(Store(args.data, args.images), deadline=args.deadline, only=args.only, **knobs)
    if args.memory:
        results = [
            measure.growth(workload, name, settings)
            for workload in chosen
            for name in workload.contenders(args.only or [SUBJECT])
        ]
    else:
        results = [measure.speed(workload, settings) for workload in chosen]
    outcome = {
        "experiment": "memory" if args.memory else "speed",
        "machine": report.machine(),
        "settings": {**knobs, "images": args.images.name if args.images else "generated"},
        "results": results,
    }
    print(report.markdown(outcome))
    if args.json:
        args.json.write_text(json.dumps(outcome, indent=2) + "\n")
    return int(any(result["problems"] for result in results))


def _choose(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[workloads.Workload]:
    try:
        chosen = workloads.select(args.names or (["160px"] if args.memory else list(workloads.GROUPS)))
    except KeyError as error:
        parser.error(f"no workload or group is named {error}; --list shows them")
    if args.memory and (unfit := [w.name for w in chosen if not w.reads_shards]):
        parser.error(f"--memory needs workloads that read shards, unlike {', '.join(unfit)}")
    if not (chosen := [workload for workload in chosen if workload.contenders(args.only)]):
        parser.error(f"--only: {', '.join(args.only)} runs none of these workloads")
    for workload in list(chosen):
        if program := servers.missing(workload.server, workload.contenders(args.only)):
            print(f"{workload.name}: skipped, because {program} is not installed", file=sys.stderr)
            chosen.remove(workload)
    return chosen


def _parser() -> argparse.ArgumentParser:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fastshard-benchmarks")
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="workloads or groups (default: all; with --memory, 160px)")
    add("--images", type=_path, metavar="DIR", help="use these JPEGs, repeated to fill an epoch, not generated ones")
    add("--workers", type=_at_least(0, int), default=2, help="worker processes (default: %(default)s)")
    add("--epochs", type=_at_least(1, int), default=1, help="epochs in each trial (default: %(default)s)")
    add("--rounds", type=_at_least(1, int), default=3, help="timed trials; the median counts (default: %(default)s)")
    add("--scale", type=_at_least(0, float), default=1.0, help="multiplies the samples in an epoch")
    add("--deadline", type=_at_least(0, float), default=600, help="seconds allowed to a trial (default: %(default)s)")
    add("--only", action="append", default=[], choices=CONTENDERS, help="run this contender alone; may be repeated")
    add("--data", type=_path, default=str(cache), metavar="DIR", help="keeps prepared data (default: %(default)s)")
    add("--json", type=_path, metavar="FILE", help="also write the results there, with every round")
    add("--list", action="store_true", help="list the workloads")
    add("--memory", action="store_true", help="show whether PSS stays flat over epochs and with ten times the shards")
    return parser


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _at_least(least: int, kind: type) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not kind(text) >= least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return kind(text)

    return number


if __name__ == "__main__":
    sys.exit(main())
