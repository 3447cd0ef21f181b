"""Fetches many scattered stretches of one object, over several connections, in order."""

from __future__ import annotations

import functools
import queue
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence

from fastshard.storage.ahead import Feed
from fastshard.storage.download import CONNECTIONS, FAR_PART, crew
from fastshard.storage.ranges import Remote, fetch
from fastshard.storage.retry import Cancel

Span = Sequence[int]  # start, stop

BRIDGED_GAP = 64 << 10  # a request costs more than receiving this much in vain
_JOB_REQUESTS = 4  # in turn on one thread, which costs as much to start and to hear from as a request


def _requests(spans: Iterable[Span]) -> Iterator[list[Span]]:
    request: list[Span] = []
    for span in spans:
        if request and (span[0] - request[-1][1] > BRIDGED_GAP or span[1] - request[0][0] > FAR_PART):
            yield request
            request = []
        request.append(span)
    if request:
        yield request


def _jobs(requests: Iterable[list[Span]]) -> Iterator[tuple[list[list[Span]], int]]:
    """Each with the bytes that it asks for."""
    job, size = list[list[Span]](), 0
    for request in requests:
        job.append(request)
        size += request[-1][1] - request[0][0]
        if len(job) == _JOB_REQUESTS or size >= FAR_PART // 2:
            yield job, size
            job, size = [], 0
    if job:
        yield job, size


def _cut_out(remote: Remote, request: Sequence[Span], cancel: Cancel) -> Generator[bytes]:
    """The bytes of the spans, from one request for them and their gaps."""
    spans, position = deque(request), request[0][0]
    for piece in fetch(remote, position, request[-1][1], cancel):
        view, end, kept = memoryview(piece), position + len(piece), []
        while spans and spans[0][0] < end:
            start, stop = spans[0]
            kept.append(view[max(0, start - position) : stop - position])
            if stop > end:
                break
            spans.popleft()
        position = end
        if kept:
            yield b"".join(kept)


def span_pieces(remote: Remote, spans: Sequence[Span], window: int, feed: Feed) -> Generator[bytes]:
    """The spans, which ascend, end to end. Once the reader asks, requests for up to `window` bytes are under way."""
    requests, cancel = _requests(spans), feed.cancel
    pending: deque[tuple[int, queue.SimpleQueue[list[bytes] | Exception]]] = deque()

    def run(job: list[list[Span]], answer: queue.SimpleQueue[list[bytes] | Exception]) -> None:
        try:
            answer.put([piece for request in job for piece in _cut_out(remote, request, cancel)])
        except Exception as error:
            answer.put(error.with_traceback(None))

    def oldest() -> list[bytes]:
        answer = pending.popleft()[1]
        with cancel.by(functools.partial(answer.put, [])):
            pieces = answer.get()
        cancel.check()
        if isinstance(pieces, Exception):
            raise pieces
        return pieces

    yield from _cut_out(remote, first := next(requests), cancel)
    feed.wait_for_reader()
    if not remote.ranged and len(first) < len(spans):  # each request would start from the top
        yield from _cut_out(remote, spans[len(first) :], cancel)
        return
    for job, size in _jobs(requests):
        while len(pending) >= CONNECTIONS or (pending and sum(asked for asked, _ in pending) + size > window):
            yield from oldest()
        pending.append((size, queue.SimpleQueue()))
        crew().submit(functools.partial(run, job, pending[-1][1]))
    while pending:
        yield from oldest()
