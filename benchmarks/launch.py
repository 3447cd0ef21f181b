"""Runs a job in a fresh process, under a deadline, and watches an audit's memory from outside."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from benchmarks import servers
from benchmarks.contenders import LOCAL
from benchmarks.data import Store
from benchmarks.job import Job
from benchmarks.workloads import WORKLOADS

SAMPLING_PAUSE = 0.01


class TrialError(Exception):
    """A trial crashed or passed its deadline."""


def launch(job: Job, store: Store, deadline: float) -> dict:
    """Return the trial's result. An audit's also holds `peak_pss`, in bytes, for each epoch."""
    server = None if job.contender == LOCAL else WORKLOADS[job.workload].server
    with (
        store.scratch() as scratch,
        Path(scratch, "log").open("w+", errors="replace") as log,
        servers.serving(server, job.corpus, scratch) as url,
    ):
        result_file = Path(scratch, "result.json")
        order = json.dumps(asdict(replace(job, scratch=scratch, url=url)))
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.trial", order, str(result_file)],
            cwd=Path(__file__).parent.parent,
            # An empty cache folder: no trial gains from an index that an earlier one built.
            env={**os.environ, "OMP_NUM_THREADS": "1", "XDG_CACHE_HOME": scratch, "no_proxy": "127.0.0.1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            readings = _watch_memory(process, deadline) if job.audit else []
            process.wait(0 if job.audit else deadline)
        except subprocess.TimeoutExpired:
            raise TrialError(f"still running after {deadline:g} s; raise --deadline or lower --scale") from None
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            log.seek(0)
            raise TrialError(f"exit status {process.returncode}\n{log.read().strip()}")
        result = json.loads(result_file.read_text())
    if job.audit:
        ends = result.pop("epoch_ends")
        result["peak_pss"] = [
            max((pss for moment, pss in readings if start < moment <= end), default=None)
            for start, end in zip([0, *ends], ends)
        ]
    return result


def _watch_memory(process: subprocess.Popen, deadline: float) -> list[tuple[float, int]]:
    root, readings, end = psutil.Process(process.pid), [], time.monotonic() + deadline
    while process.poll() is None and (now := time.monotonic()) < end:
        # A reading during which a worker ends would count shared pages twice, so it is dropped.
        with suppress(psutil.Error):
            family = [root, *root.children(recursive=True)]
            sizes = [member.memory_full_info().pss for member in family]
            if all(member.memory_info().rss for member, size in zip(family, sizes) if size):
                readings.append((now, sum(sizes)))
        time.sleep(SAMPLING_PAUSE)
    return readings
