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


def _requests(spans: Iterable[Span]) -> Iterator[list[Span]]:
    request: list[Span] = []
    for span in spans:
        if request and (span[0] - request[-1][1] > BRIDGED_GAP or span[1] - request[0][0] > FAR_PART):
            yield request
            request = []
        request.append(span)
    if request:
        yield request


def _extent(request: Sequence[Span]) -> int:
    return request[-1][1] - request[0][0]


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

    def job(request: list[Span], answer: queue.SimpleQueue[list[bytes] | Exception]) -> None:
        try:
            answer.put(list(_cut_out(remote, request, cancel)))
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
    for request in requests:
        while len(pending) >= CONNECTIONS or (pending and sum(size for size, _ in pending) + _extent(request) > window):
            yield from oldest()
        pending.append((_extent(request), queue.SimpleQueue()))
        crew().submit(functools.partial(job, request, pending[-1][1]))
    while pending:
        yield from oldest()
