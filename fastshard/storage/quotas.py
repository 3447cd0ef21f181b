"""What servers say about their limits on requests."""

from __future__ import annotations

import email.utils
import re
import time
from collections.abc import Mapping

_PLENTY = 2 / 3  # of a quota; the ranks of a job share it, and each sees only what all have left
_scarce_until: dict[str, dict[str, float]] = {}  # by origin and policy


def _policies(header: str | None) -> dict[str, dict[str, int]]:
    """Reads `"api";r=0;t=55` and `"fixed window";"api";q=500;w=300`. Older drafts' `reset=55` has no name."""
    policies: dict[str, dict[str, int]] = {}
    for item in (header or "").split(","):
        name = ["", *re.findall(r'"([^"]*)"', item)][-1]
        policies.setdefault(name, {}).update((key, int(n)) for key, n in re.findall(r"(\w+) *= *(\d{1,12})", item))
    return policies


def announced_wait(status: int, headers: Mapping[str, str]) -> float:
    """The seconds after which a refused request is to be repeated, or 0."""
    value = headers.get("Retry-After", "").strip()
    date = email.utils.parsedate_tz(value)
    waits = [float(value) if value.isdecimal() else email.utils.mktime_tz(date) - time.time() if date else 0.0]
    if status == 429:  # other answers have the header too, and then it says only when the window ends
        used_up = (policy for policy in _policies(headers.get("RateLimit")).values() if not policy.get("r"))
        waits += [policy.get("t", policy.get("reset", 0)) for policy in used_up]
    return max(waits)


def note_quotas(origin: str, headers: Mapping[str, str]) -> None:
    if "RateLimit" in headers:
        quotas = _policies(headers.get("RateLimit-Policy"))
        for name, state in _policies(headers["RateLimit"]).items():
            scarce = state.get("r", 0) < _PLENTY * quotas.get(name, {}).get("q", 0)
            _scarce_until.setdefault(origin, {})[name] = time.monotonic() + state.get("t", 0) if scarce else 0


def is_scarce(origin: str) -> bool:
    """Whether requests had better wait until their answers are needed."""
    return time.monotonic() < max(_scarce_until.get(origin, {}).copy().values(), default=0)
