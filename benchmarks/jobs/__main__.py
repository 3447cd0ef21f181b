"""Times the loading of whole jobs. Install the peers first:

python -m benchmarks.setup_peers datasets energon lhotse litdata
"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from benchmarks import environments, options
from benchmarks.contenders import FLOOR, SUBJECT
from benchmarks.data import Store
from benchmarks.jobs import resuming, waste
from benchmarks.jobs.corpora import Corpora
from benchmarks.jobs.job import Job
from benchmarks.launch import IdleProcess

# One thread for each worker, on every side.
VARIABLES = {"TOKENIZERS_PARALLELISM": "false"}
VARIABLES["PYTHONHASHSEED"] = "0"  # Energon names a join's index by the order of a set of the excluded keys


@dataclass(frozen=True)
class Row:
    program: str
    corpus: Callable[[Corpora], Path]
    unit: str
    others: tuple[str, ...]


ROWS = {
    "language": Row("language", Corpora.text, "tokens", ("datasets", "energon", FLOOR)),
    "tokens": Row("tokens", Corpora.tokens, "tokens", ("datasets", "energon", "litdata")),
    "speech": Row("speech", lambda corpora: corpora.speech(16_000), "seconds", ("lhotse", "energon", FLOOR)),
    "resampled": Row("speech", lambda corpora: corpora.speech(48_000), "seconds", ("lhotse", "energon", FLOOR)),
    "captions": Row("captions", Corpora.captions, "images", ("datasets", "energon")),
}
OURS = {"waste": waste.measure, "resume": resuming.measure}  # have no peers


class Contender(IdleProcess):
    """An idle `benchmarks.jobs.trial`."""

    def __init__(self, name: str, python: Path, deadline: float) -> None:
        self.name, self.deadline = name, deadline
        super().__init__(python, "benchmarks.jobs.trial", name, VARIABLES)

    def answer(self) -> object:
        with suppress(EOFError):
            if self.connection.poll(self.deadline):
                return self.connection.recv()
        self.log.seek(0)
        raise SystemExit(
            f"{self.log.read()}\n{self.name} failed, or took more than the --deadline of {self.deadline:g} s"
        )

    def run(self, job: Job, store: Store) -> object:
        with store.scratch() as scratch:
            self.connection.send(replace(job, scratch=scratch))
            result = self.answer()
            self.answer()  # its workers have ended
        return result


def measure(row: Row, corpora: Corpora, args: argparse.Namespace) -> dict[str, list]:
    """Each contender's rounds. The contenders take turns."""
    job = Job(row.program, str(row.corpus(corpora)), args.workers, args.seconds)
    with ExitStack() as stack:
        contenders = []
        for name in SUBJECT, *row.others:
            folder = environments.folder_of(name, args.data)
            python = Path(sys.executable) if name in (SUBJECT, FLOOR) else folder / "bin/python"
            if args.only and name not in args.only:
                continue
            if python.exists():
                contenders.append(stack.enter_context(closing(Contender(name, python, args.deadline))))
            else:
                print(f"{name} is not installed, so it is left out", file=sys.stderr)
        for contender in contenders:
            contender.answer()  # so that no import overlaps a timing
        rounds: dict[str, list] = {contender.name: [] for contender in contenders}
        for number in range(args.rounds):
            for contender in reversed(contenders) if number % 2 else contenders:
                rounds[contender.name].append(contender.run(job, corpora.store))
    return rounds


def summary(name: str, rounds: dict[str, list]) -> Iterator[str]:
    rates = {contender: [each["rate"] for each in results] for contender, results in rounds.items()}
    for contender, own in rates.items():
        line = (
            f"{name}, {contender}: {median(own):,.0f} {ROWS[name].unit} a second ({min(own):,.0f} to {max(own):,.0f})"
        )
        if padding := median(each["padding"] for each in rounds[contender]):
            line += f", {padding:.1%} padding"
        if contender != SUBJECT and SUBJECT in rates:
            line += f"; {SUBJECT} has {median(rates[SUBJECT]) / median(own):.2f}x"
        yield line


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.jobs", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", metavar="JOB", help=f"of {', '.join([*ROWS, *OURS])} (default: all)")
    add("--only", nargs="+", metavar="CONTENDER", help="leave the others out")
    add("--rounds", type=options.at_least(1, int), default=3)
    add("--seconds", type=options.at_least(0, float), default=3.0, help="of a timing (default: %(default)s)")
    add("--tokenizer", default="openai-community/gpt2", help="a tokenizer.json, or a model on the hub")
    options.add_shared(parser, fewest_workers=1, deadline=600)
    args = parser.parse_args()
    if unknown := set(args.rows) - {*ROWS, *OURS}:
        parser.error(f"no job is named {min(unknown)}; choose from {', '.join([*ROWS, *OURS])}")
    corpora, results = Corpora(Store(args.data, args.images), args.scale, args.tokenizer), {}
    for name in args.rows or [*ROWS, *OURS]:
        if name in OURS:
            results[name] = OURS[name](corpora, args.workers)
            lines = [f"{name}, {what}: {figure:.3g}" for what, figure in results[name].items()]
        else:
            results[name] = measure(ROWS[name], corpora, args)
            lines = list(summary(name, results[name]))
        print(*lines, sep="\n", flush=True)
    if args.json:
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
