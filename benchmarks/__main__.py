"""Time fastshard and its peers in turn, and print a Markdown table.

The exit status is 1 if a contender fails or delivers other work than its peers; speed never affects it.
"""

import argparse
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import closing

from benchmarks import environments, measure, report, servers, workloads
from benchmarks.contenders import CONTENDERS, PEERS, SUBJECT
from benchmarks.data import Store
from benchmarks.launch import Launcher
from benchmarks.options import add_shared, at_least


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    if args.list:
        print(report.listing())
        return 0
    chosen = _choose(parser, args)

    knobs = {name: getattr(args, name) for name in ("workers", "epochs", "rounds", "scale")}
    outcome = {
        "experiment": "memory" if args.memory else "speed",
        "machine": report.machine(args.data, {name for names in chosen.values() for name in names}),
        "settings": {**knobs, "images": args.images.name if args.images else "generated"},
        "results": [],
    }
    with closing(Launcher(Store(args.data, args.images), args.deadline)) as launcher:
        for result in _results(chosen, measure.Settings(launcher, seconds=args.seconds, **knobs), args.memory):
            # Shown and saved at once, so that a run that is cut short keeps what it has.
            outcome["results"].append(result)
            if args.json:
                args.json.write_text(json.dumps(outcome, indent=2) + "\n")
            if len(chosen) > 1:
                print(report.tables(outcome["experiment"], [result]), end="\n\n", file=sys.stderr)
    print(report.markdown(outcome))
    return int(any(result["problems"] for result in outcome["results"]))


def _results(chosen: dict[str, list[str]], settings: measure.Settings, memory: bool) -> Iterator[dict]:
    for name, contenders in chosen.items():
        if memory:
            yield from (measure.growth(workloads.WORKLOADS[name], contender, settings) for contender in contenders)
        else:
            yield measure.speed(workloads.WORKLOADS[name], contenders, settings)


def _choose(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, list[str]]:
    """Return the contenders of each workload that can run here."""
    try:
        chosen = workloads.select(args.names or (["160px"] if args.memory else list(workloads.GROUPS)))
    except KeyError as error:
        parser.error(f"no workload or group is named {error}; --list shows them")
    if args.memory and (unfit := [w.name for w in chosen if not w.reads_shards]):
        parser.error(f"--memory needs workloads that read shards, unlike {', '.join(unfit)}")
    if not (chosen := [workload for workload in chosen if workload.contenders(args.only)]):
        parser.error(f"--only: {', '.join(args.only)} runs none of these workloads")
    runnable = {}
    for workload in chosen:
        names = workload.contenders(args.only or ([SUBJECT] if args.memory else []))
        if absent := [name for name in names if not environments.python_of(name, args.data)]:
            remedy = "python -m benchmarks.setup_peers installs them"
            print(f"{workload.name}: skipped {', '.join(absent)}; {remedy}", file=sys.stderr)
        if program := servers.missing(workload.server, names):
            print(f"{workload.name}: skipped, because {program} is not installed", file=sys.stderr)
        elif names != absent:
            runnable[workload.name] = [name for name in names if name not in absent]
    return runnable


def _parser() -> argparse.ArgumentParser:
    contenders = [*CONTENDERS, *PEERS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="workloads or groups (default: all; with --memory, 160px)")
    add_shared(parser, fewest_workers=0, deadline=600)
    add("--epochs", type=at_least(1, int), default=1, help="epochs in each trial (default: %(default)s)")
    add("--rounds", type=at_least(1, int), default=3, help="timed trials; the median counts (default: %(default)s)")
    add("--seconds", type=at_least(0, float), help="repeat a timing's epochs this long (default: 3 in `peers`, or 0)")
    add("--only", action="append", default=[], choices=contenders, help="run this contender alone; may be repeated")
    add("--list", action="store_true", help="list the workloads")
    add("--memory", action="store_true", help="show whether PSS stays flat over epochs and with ten times the shards")
    return parser


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` also ends the trials
    sys.exit(main())
