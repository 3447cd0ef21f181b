"""The two experiments: speed against the peers, and the growth of memory."""

import sys
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.contenders import FLOOR, PEERS, SUBJECT
from benchmarks.data import SHARDS
from benchmarks.job import Job
from benchmarks.launch import Launcher, TrialError
from benchmarks.work import Work, departures, differences
from benchmarks.workloads import WORKLOADS, Workload

GROWTH_EPOCHS = 4
GROWTH_FACTOR = 10
# Peaks of the same program differ by a batch of images. In bytes, because importing torch dwarfs any share.
FLAT_WITHIN = 40_000_000


@dataclass(frozen=True)
class Settings:
    launcher: Launcher
    workers: int
    epochs: int
    rounds: int
    scale: float
    seconds: float | None


def speed(workload: Workload, names: list[str], settings: Settings) -> dict:
    """Audit each contender once, which also warms the page cache, then time them in turn."""
    for name in names:
        settings.launcher.start(name)  # all at once; the audits wait for them, so no import overlaps a timing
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

    finished = [job for job in jobs if job.contender in timings]
    mismatches = _mismatches(finished, audits, timings)
    figures = {job.contender: _figures(job, audits[job.contender], timings[job.contender]) for job in finished}
    rates = {name: figure["samples_per_second"] for name, figure in figures.items() if name != FLOOR}
    ours = rates.pop(SUBJECT, None)
    return {
        "workload": workload.name,
        "summary": workload.summary,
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
        job = replace(job, audit=True, every_epoch=True, epochs=max(job.epochs, GROWTH_EPOCHS))
        if audit := _attempt(job, settings, problems):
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
    samples, corpus = workload.samples_at(settings.scale, contender) * factor, workload.corpus
    if corpus and contender in PEERS and PEERS[contender].loose_files:
        corpus = replace(corpus, layout="folders")
    folder = str(settings.launcher.store.prepare(corpus, samples, SHARDS * factor)) if corpus else ""
    seconds = workload.seconds * settings.scale if settings.seconds is None else settings.seconds
    epochs = workload.epochs * settings.epochs
    return Job(workload.name, contender, samples, epochs, settings.workers, folder, seconds=seconds)


def _attempt(job: Job, settings: Settings, problems: list[str]) -> dict | None:
    print(f"{job.workload}: {'auditing' if job.audit else 'timing'} {job.contender}", file=sys.stderr)
    try:
        return settings.launcher.run(job)
    except TrialError as error:
        print(error, file=sys.stderr)
        problems.append(f"{job.contender} failed: {str(error).splitlines()[-1]}")
        return None


def _mismatches(jobs: list[Job], audits: dict[str, dict], timings: dict[str, list[dict]]) -> list[str]:
    found: list[str] = []
    for epoch in zip(*(audits[job.contender]["works"] for job in jobs)):
        found = found or _compare({job: Work(**work) for job, work in zip(jobs, epoch)})
    for job in jobs:
        audited = audits[job.contender]["items"] / job.epochs
        if counts := {timing["items"] / timing["epochs"] for timing in timings[job.contender]} - {audited}:
            found.append(f"{job.contender} delivered {audited:g} items an epoch audited, but {min(counts):g} timed")
    return found


def _compare(works: dict[Job, Work]) -> list[str]:
    """Contenders that share a program must agree. Those with their own may read less, or declare a difference."""
    program = WORKLOADS[next(iter(works)).workload].program
    patterns = {job: PEERS[job.contender].first_field.get(program) for job in works if job.contender in PEERS}
    if not patterns:
        return differences({job.contender: work for job, work in works.items()}, next(iter(works)).samples)
    usual = next((work.fields for job, work in works.items() if not patterns.get(job)), None)
    return [
        problem
        for job, work in works.items()
        for problem in departures(job.contender, work, job.samples, usual or work.fields, patterns.get(job))
    ]


def _figures(job: Job, audit: dict, rounds: list[dict]) -> dict:
    notes = PEERS[job.contender].notes if job.contender in PEERS else {}
    return {
        "samples_per_second": median(job.samples * timing["epochs"] / timing["seconds"] for timing in rounds),
        "cpu_seconds_per_sample": median(timing["cpu_seconds"] / (job.samples * timing["epochs"]) for timing in rounds),
        "notes": notes.get(WORKLOADS[job.workload].program, []),
        "peak_pss": max(filter(None, audit["peak_pss"]), default=None),
        "first_batch_seconds": median(timing["first_batch"] for timing in rounds),
        "data_requests": max((run["data_requests"] for run in rounds if "data_requests" in run), default=None),
        "work": audit["works"][0],
        "rounds": rounds,
    }
