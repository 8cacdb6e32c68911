"""Lets Ctrl-C and SIGTERM wait for the end of the step, where the state can be saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_stop() -> Iterator[threading.Event]:
    """The event is set by the first signal. Ctrl-C then stops at once. Schedulers may send SIGTERM twice."""
    requested = threading.Event()
    if threading.current_thread() is not threading.main_thread():  # Only that one may handle signals.
        yield requested
        return

    def request(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    previous = {number: signal.signal(number, request) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
