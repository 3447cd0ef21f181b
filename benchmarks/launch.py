"""Runs each job in a fresh fork of a process that has done its contender's imports, under a deadline."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path

import psutil

from benchmarks import environments, footprint, servers
from benchmarks.contenders import LOCAL, PEERS
from benchmarks.data import Store
from benchmarks.job import LOG, Job
from benchmarks.workloads import WORKLOADS

# Reading a footprint walks page tables, so the pause grows with that cost.
LEAST_PAUSE, PAUSE_PER_READING = 0.01, 5


class TrialError(Exception):
    """A trial crashed or passed its deadline."""


class Launcher:
    """Keeps one idle `benchmarks.trial` for each contender that it has met, until it is closed."""

    def __init__(self, store: Store, deadline: float) -> None:
        self.store = store
        self.deadline = deadline
        self._parents: dict[str, _Parent] = {}

    def start(self, contender: str) -> "_Parent":
        """Begin the contender's imports, unless they are done, and do not wait for them."""
        if contender not in self._parents:
            self._parents[contender] = _Parent(contender, self.store.root)
        return self._parents[contender]

    def run(self, job: Job) -> dict:
        """Return the trial's result. An audit's also holds `peak_pss`, in bytes, for each epoch."""
        parent = self.start(job.contender)
        server = None if job.contender == LOCAL else WORKLOADS[job.workload].server
        with self.store.scratch() as scratch, servers.serving(server, job.corpus, scratch) as url:
            try:
                return parent.run(replace(job, scratch=scratch, url=url), self.deadline)
            except BaseException:
                self._parents.pop(job.contender).close()
                raise

    def close(self) -> None:
        while self._parents:
            self._parents.popitem()[1].close()


class IdleProcess:
    """Runs `python -m module name FD` in a session of its own. FD is the other end of `connection`."""

    def __init__(self, python: Path | str, module: str, name: str, variables: Mapping[str, str]) -> None:
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [python, "-m", module, name, str(theirs.fileno())],
                cwd=Path(__file__).parent.parent,
                env={**os.environ, **environments.OFFLINE, **variables, "OMP_NUM_THREADS": "1"},
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self.log.close()


class _Parent(IdleProcess):
    def __init__(self, contender: str, data: Path) -> None:
        variables = {**(PEERS[contender].variables if contender in PEERS else {}), "no_proxy": "127.0.0.1"}
        super().__init__(environments.python_of(contender, data), "benchmarks.trial", contender, variables)

    def run(self, job: Job, deadline: float) -> dict:
        end = time.monotonic() + deadline
        try:
            self.connection.send(job)
            readings = self._watch_memory(end, 0 if job.every_epoch else PAUSE_PER_READING) if job.audit else []
            if not self.connection.poll(max(end - time.monotonic(), 0)):
                raise TrialError(f"still running after {deadline:g} s; raise --deadline or lower --scale")
            status, result = self.connection.recv()
        except (EOFError, ConnectionError):
            status = self.process.wait()
            self.log.seek(0)
            raise TrialError(f"exit status {status}\n{self.log.read().strip()}") from None
        if status:
            raise TrialError(f"exit status {status}\n{Path(job.scratch, LOG).read_text(errors='replace').strip()}")
        if job.audit:
            ends = result.pop("epoch_ends")
            result["peak_pss"] = [
                max((pss for moment, pss in readings if start < moment <= end), default=None)
                for start, end in zip([result.pop("start"), *ends], ends)
            ]
        return result

    def _watch_memory(self, end: float, pause_per_reading: float) -> list[tuple[float, int]]:
        parent, readings, pause = psutil.Process(self.process.pid), [], LEAST_PAUSE
        while not self.connection.poll(pause) and (now := time.monotonic()) < end:
            cpu = time.thread_time()
            if pss := footprint.of_trial(parent):
                readings.append((now, pss))
            pause = max(pause_per_reading * (time.thread_time() - cpu), LEAST_PAUSE)
        return readings
