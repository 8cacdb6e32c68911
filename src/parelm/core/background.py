"""Work done ahead of its consumer, on other threads."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def mapped_ahead(work: Callable[[T], R], items: Iterable[T], workers: int) -> Iterator[R]:
    """As `map`, in order. Only a few items are ever in hand, so the input may be endless."""
    if workers == 0:
        yield from map(work, items)
        return
    pool, pending = ThreadPoolExecutor(workers, "parelm-loader"), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
