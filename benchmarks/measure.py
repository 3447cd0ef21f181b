"""The two experiments: speed against the peers, and the growth of memory."""

import sys
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.contenders import SUBJECT
from benchmarks.data import SHARDS, Store
from benchmarks.job import Job
from benchmarks.launch import TrialError, launch
from benchmarks.work import Work, differences
from benchmarks.workloads import Workload

GROWTH_EPOCHS = 4
GROWTH_FACTOR = 10
# Peaks of the same program differ by a batch of images. In bytes, because importing torch dwarfs any share.
FLAT_WITHIN = 40_000_000


@dataclass(frozen=True)
class Settings:
    store: Store
    workers: int
    epochs: int
    rounds: int
    scale: float
    deadline: float
    only: list[str]


def speed(workload: Workload, settings: Settings) -> dict:
    """Audit each contender once, which also warms the page cache, then time them in turn."""
    names = workload.contenders(settings.only)
    jobs = [_job(workload, name, settings) for name in names]
    problems: list[str] = []
    audits = {job.contender: _attempt(replace(job, audit=True), settings, problems) for job in jobs}
    timings: dict[str, list[dict]] = {name: [] for name, audit in audits.items() if audit}
    for number in range(settings.rounds):
        for job in reversed(jobs) if number % 2 else jobs:
            if job.contender in timings:
                if timing := _attempt(job, settings, problems):
                    timings[job.contender].append(timing)
                else:
                    del timings[job.contender]

    samples, epochs = jobs[0].samples, jobs[0].epochs
    mismatches = _mismatches({name: audits[name] for name in timings}, timings, samples)
    figures = {name: _figures(audits[name], rounds, samples * epochs) for name, rounds in timings.items()}
    rates = {name: figure["samples_per_second"] for name, figure in figures.items()}
    ours = rates.pop(SUBJECT, None)
    return {
        "workload": workload.name,
        "samples": samples,
        "epochs": epochs,
        "contenders": {name: figures.get(name) for name in names},
        "same_work": not mismatches and not problems,
        "ratio": ours / max(rates.values()) if ours and rates and not mismatches else None,
        "target": workload.target,
        "problems": problems + mismatches,
    }


def growth(workload: Workload, contender: str, settings: Settings) -> dict:
    """Take each epoch's peak PSS with the usual shards, and with ten times as many of the same size."""
    problems: list[str] = []
    peaks = {}
    for factor in 1, GROWTH_FACTOR:
        job = _job(workload, contender, settings, factor)
        if audit := _attempt(replace(job, audit=True, epochs=max(job.epochs, GROWTH_EPOCHS)), settings, problems):
            peaks[SHARDS * factor] = audit["peak_pss"]
    if any(None in run for run in peaks.values()):
        problems.append("an epoch ended between two readings of memory; raise --scale")
    result = {"workload": workload.name, "contender": contender, "peak_pss": peaks, "problems": problems}
    if not problems:
        few, many = peaks.values()
        over_epochs, over_shards = max(run[-1] - run[0] for run in (few, many)), max(many) - max(few)
        result.update(over_epochs=over_epochs, over_shards=over_shards)
        result["flat"] = max(over_epochs, over_shards) <= FLAT_WITHIN
    return result


def _job(workload: Workload, contender: str, settings: Settings, factor: int = 1) -> Job:
    samples = workload.samples_at(settings.scale) * factor
    corpus = settings.store.prepare(workload.corpus, samples, SHARDS * factor) if workload.corpus else ""
    return Job(workload.name, contender, samples, workload.epochs * settings.epochs, settings.workers, str(corpus))


def _attempt(job: Job, settings: Settings, problems: list[str]) -> dict | None:
    print(f"{job.workload}: {'auditing' if job.audit else 'timing'} {job.contender}", file=sys.stderr)
    try:
        return launch(job, settings.store, settings.deadline)
    except TrialError as error:
        print(error, file=sys.stderr)
        problems.append(f"{job.contender} failed: {str(error).splitlines()[-1]}")
        return None


def _mismatches(audits: dict[str, dict], timings: dict[str, list[dict]], samples: int) -> list[str]:
    found = []
    for epoch in zip(*(audit["works"] for audit in audits.values())):
        found = found or differences({name: Work(**work) for name, work in zip(audits, epoch)}, samples)
    for name, audit in audits.items():
        if counts := {timing["items"] for timing in timings[name]} - {audit["items"]}:
            found.append(f"{name} delivered {audit['items']} items when audited but {min(counts)} when timed")
    return found


def _figures(audit: dict, rounds: list[dict], samples: int) -> dict:
    return {
        "samples_per_second": median(samples / timing["seconds"] for timing in rounds),
        "cpu_seconds_per_sample": median(timing["cpu_seconds"] / samples for timing in rounds),
        "peak_pss": max(filter(None, audit["peak_pss"]), default=None),
        "first_batch_seconds": median(timing["first_batch"] for timing in rounds),
        "data_requests": max((run["data_requests"] for run in rounds if "data_requests" in run), default=None),
        "work": audit["works"][0],
        "rounds": rounds,
    }
