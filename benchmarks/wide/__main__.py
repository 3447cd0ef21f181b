"""Time each feature through each interface, and print how many times as fast as webdataset with torch's loader it is.

Epochs are whole, start-up included. The ratio of CPU time, workers included, stands in brackets. The exit status is 1
if a contender fails or the two deliver different samples; speed never affects it.
"""

import argparse
import gc
import json
import signal
import sys
from dataclasses import replace

from benchmarks import report
from benchmarks.contenders import SUBJECT, Library
from benchmarks.data import Store
from benchmarks.options import add_shared, at_least
from benchmarks.wide import corpora
from benchmarks.wide.cell import Cell, CellError, difference
from benchmarks.wide.rows import COLUMNS, INCUMBENT, ROWS, Row


def main() -> int:
    args = _arguments()
    store = Store(args.data, args.images)
    rows = {name: _scaled(ROWS[name], args.scale, args.workers) for name in args.rows or ROWS}
    shards = {name: corpora.prepare(store, row.content, row.samples, row.shards) for name, row in rows.items()}
    if args.prepare:
        return 0
    libraries = {name: Library(name) for name in (SUBJECT, INCUMBENT)}
    for name in "WebDataset", "ShardDataset", "WebLoader":  # imported once, not in every cell
        getattr(libraries[SUBJECT], name)
    settings = {name: getattr(args, name) for name in ("workers", "seconds", "scale")}
    settings["images"] = args.images.name if args.images else "generated"
    outcome = {"experiment": "wide", "machine": report.machine(args.data, set(libraries)), "settings": settings}
    results = outcome["results"] = []
    gc.collect()  # or each fork would inherit a collection that is due, and pay for it
    print(f"| feature | {' | '.join(args.column)} |\n|---|{'--:|' * len(args.column)}", flush=True)
    for name, row in rows.items():
        results.append({"row": name, "summary": row.summary, **_measure(row, shards[name], libraries, store, args)})
        cells = [_shown(results[-1]["columns"].get(column)) for column in args.column]
        print(f"| `{name}`: {row.summary} | {' | '.join(cells)} |", flush=True)
        if args.json:
            args.json.write_text(json.dumps(outcome, indent=2) + "\n")
    problems = [f"{result['row']}, {problem}" for result in results for problem in result["problems"]]
    sys.stderr.writelines(f"{problem}\n" for problem in problems)
    return int(bool(problems))


def _measure(row: Row, shards: list[str], libraries: dict, store: Store, args: argparse.Namespace) -> dict:
    measured, columns, problems = {}, {}, []

    def once(contender: str, interface: str) -> tuple:
        if (contender, interface) not in measured:
            cell = Cell(libraries[contender], row, interface, shards, args.workers, args.seconds)
            with store.scratch() as scratch:
                try:
                    measured[contender, interface] = cell.run(scratch, args.deadline)
                except CellError as error:
                    raise CellError(f"{contender} failed: {error}") from None
        return measured[contender, interface]

    if not row.cold:
        corpora.warm(shards)
    for column in args.column:
        if row.start_method and column == "direct":  # which starts no worker
            continue
        try:
            (theirs, reference), (ours, audit) = once(INCUMBENT, COLUMNS[column]), once(SUBJECT, column)
            if found := difference(audit, reference, row.tolerance):
                raise CellError(found)
        except CellError as error:
            columns[column] = {"ratio": None}
            problems.append(f"{column}: {error}")
        else:
            ratio, cpu_ratio = (theirs[clock] / ours[clock] for clock in ("seconds", "cpu_seconds"))
            columns[column] = {"ratio": ratio, "cpu_ratio": cpu_ratio, SUBJECT: ours, INCUMBENT: theirs}
    return {"samples": row.samples, "shards": row.shards, "columns": columns, "problems": problems}


def _shown(cell: dict | None) -> str:
    if cell is None:
        return "n/a"
    return "failed" if cell["ratio"] is None else f"{cell['ratio']:.2f} ({cell['cpu_ratio']:.2f})"


def _scaled(row: Row, scale: float, workers: int) -> Row:
    shards = max(workers, round(row.shards * min(scale, 1)))  # webdataset refuses to leave a worker without a shard
    return replace(row, samples=max(shards, round(row.samples * scale)), shards=shards)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wide", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)} (default: all)")
    add("--column", action="append", choices=list(COLUMNS), help="time this interface alone; may be repeated")
    add_shared(parser, fewest_workers=1, deadline=300)
    add("--seconds", type=at_least(0, float), default=1.0, help="repeat an epoch while it fits in this (default: 1)")
    add("--prepare", action="store_true", help="only build the shards")
    args = parser.parse_args()
    if unknown := [name for name in args.rows if name not in ROWS]:
        parser.error(f"no row is named {unknown[0]!r}; choose from {', '.join(ROWS)}")
    args.column = args.column or list(COLUMNS)
    return args


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that `timeout` also ends the cell
    sys.exit(main())
