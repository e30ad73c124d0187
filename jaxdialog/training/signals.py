"""Turns Ctrl-C and SIGTERM into a request that the loop answers between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields the signals received so far. Repeats are deferred too: wrappers such as `timeout` send one twice."""
    received: list[int] = []

    def note(number: int, frame: Any) -> None:
        received.append(number)

    can_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, note) for number in _STOP_SIGNALS if can_handle}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
