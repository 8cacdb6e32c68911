"""Work done on other threads."""

import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_POOL_NAME = "parelm-pool"


@functools.cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """A forked `process` has none of its parent's threads."""
    return ThreadPoolExecutor(threads, _POOL_NAME)


def on_threads(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """As `map`, on one lasting pool of as many threads as PyTorch has. Work that is already on it stays there."""
    threads = torch.get_num_threads()
    if threads == 1 or len(items) == 1 or threading.current_thread().name.startswith(_POOL_NAME):
        return list(map(work, items))
    return list(_pool(threads, os.getpid()).map(work, items))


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
