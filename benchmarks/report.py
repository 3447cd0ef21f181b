"""Describes the machine and lays results out as Markdown."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.contenders import PEERS, SUBJECT
from benchmarks.environments import RECIPES, folder_of
from benchmarks.workloads import GROUPS, NEVER_SLOWER, WORKLOADS

PACKAGES = "fastshard", "webdataset", "torch", "torchvision", "Pillow", "Pillow-SIMD", "numpy", "isal"


def machine(data: Path, contenders: set[str]) -> dict:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = {found.name: found.version for name in PACKAGES for found in metadata.distributions(name=name)}
    for name in sorted({PEERS[contender].environment for contender in contenders & set(PEERS)} - {None}):
        path = list(map(str, folder_of(name, data).glob("lib/*/site-packages")))
        package = RECIPES[name].pip[-1].split()[-1]
        versions.update({found.name: found.version for found in metadata.distributions(name=package, path=path)})
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
        "versions": {"Python": platform.python_version(), **versions},
    }


def listing() -> str:
    rows = [[group, w.name, w.summary, _target(w.target)] for group, members in GROUPS.items() for w in members]
    return _table(["group", "workload", "what it runs", "target"], rows)


def markdown(report: dict) -> str:
    host = report["machine"]
    sections = [
        f"{host['cpu']}, {host['cores']} cores, {host['memory'] / 2**30:.0f} GiB, {host['system']}\n"
        + ", ".join(f"{name} {version}" for name, version in host["versions"].items())
        + "\n"
        + ", ".join(f"{name}: {value}" for name, value in report["settings"].items()),
        tables(report["experiment"], report["results"]),
    ]
    return "\n\n".join(sections)


def tables(experiment: str, results: list[dict]) -> str:
    sections = [
        _growth_table(results) if experiment == "memory" else _speed_table(results),
        "\n".join(_request_counts(results)),
        "\n".join(f"- {result['workload']}: {problem}" for result in results for problem in result["problems"]),
    ]
    return "\n\n".join(filter(None, sections))


def marks(figures: dict, notes: dict[str, int]) -> str:
    """Return the footnote marks of a contender's declared differences, and number the new ones in `notes`."""
    return "".join(f" [{notes.setdefault(note, len(notes) + 1)}]" for note in figures["notes"])


def _speed_table(results: list[dict]) -> str:
    rows, notes = [], {}
    for result in results:
        has_batches = not WORKLOADS[result["workload"]].writes
        for name, figures in result["contenders"].items():
            row = [result["workload"], name]
            if figures is None:
                row.append("failed")
            else:
                row[1] += marks(figures, notes)
                row += [
                    f"{figures['samples_per_second']:,.0f}",
                    f"{figures['cpu_seconds_per_sample'] * 1e6:,.2f}",
                    _megabytes(figures["peak_pss"]),
                    f"{figures['first_batch_seconds'] * 1e3:,.1f}" if has_batches else "",
                ]
                if name == SUBJECT and (ratio := result["ratio"]):
                    verdict = "met" if ratio >= result["target"] else "missed"
                    row += [f"**{ratio:.2f}x**", f"{_target(result['target'])}, {verdict}"]
            rows.append(row)
    header = ["workload", "contender", "samples/s", "CPU µs/sample", "peak PSS, MB", "first batch, ms"]
    legend = "".join(f"\n- [{number}] {note}" for note, number in notes.items())
    return _table([*header, "ratio", "target"], rows) + (legend and f"\n{legend}")


def _request_counts(results: list[dict]) -> Iterator[str]:
    for result in results:
        for name, figures in result.get("contenders", {}).items():
            if figures and (count := figures["data_requests"]) is not None:
                verdict = f" (target 0, {'missed' if count else 'met'})" if name == SUBJECT else ""
                yield f"- {result['workload']}: {name} made {count} requests for data after the first epoch{verdict}"


def _growth_table(results: list[dict]) -> str:
    rows = []
    for result in results:
        for shards, peaks in result["peak_pss"].items():
            rows.append([result["workload"], result["contender"], str(shards), " / ".join(map(_megabytes, peaks))])
        if "flat" in result:
            verdict = "flat" if result["flat"] else "grows"
            rows[-1] += [*(f"{round(result[axis] / 1e6):+,} MB" for axis in ("over_epochs", "over_shards")), verdict]
    header = ["workload", "contender", "shards", "peak PSS by epoch, MB", "over epochs", "over shards", "verdict"]
    return _table(header, rows)


def _target(ratio: float) -> str:
    return "never slower" if ratio == NEVER_SLOWER else f"{ratio:g}x"


def _megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    rows = [header, *(row + [""] * (len(header) - len(row)) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows)
