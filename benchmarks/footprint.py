"""The PSS that a trial and its workers would have if they were alone on the machine."""

import re
from pathlib import Path

import psutil


def of_trial(parent: psutil.Process) -> int | None:
    """Return it in bytes, or None if no trial runs or a worker ended during the reading.

    Plain PSS would split pages with the idle parent, and torch's libraries with every other contender. So the parent's
    share of what it still has in common with the trial is added, and mapped files count as the most that one holds.
    """
    try:
        family = [child for child in parent.children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]
        idle, *sizes = (_sizes(member.pid, "smaps_rollup") for member in (parent, *family))
        # A process that has ended has no such line. Its shared pages would have counted twice.
        files = max(_sizes(member.pid, "status")["RssFile"] for member in (parent, *family))
        own = sum(size["Pss_Anon"] + size["Pss_Shmem"] for size in sizes)
        return own + idle["Pss_Anon"] - idle["Private_Dirty"] + files if family else None
    except (psutil.Error, OSError, KeyError):
        return None


def _sizes(pid: int, file: str) -> dict[str, int]:
    lines = re.findall(r"^(\w+):\s+(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE)
    return {name: 1024 * int(size) for name, size in lines}
