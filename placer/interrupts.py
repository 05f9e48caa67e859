"""Keeps Ctrl-C from landing between a finished result and its file."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 30.0
"""A Ctrl-C this long after the first is let through, since a write to a pipe may never end."""


@contextmanager
def interrupts_held() -> Iterator[list[float]]:
    """Ctrl-C does not stop the block. The list gets the time of each one."""
    pressed: list[float] = []
    handler = signal.getsignal(signal.SIGINT)
    # Only the main thread is ever interrupted, and only by a handler written in Python.
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield pressed
        return

    def hold(*_: object) -> None:
        pressed.append(time.monotonic())
        if pressed[-1] - pressed[0] > PATIENCE_SECONDS:
            raise KeyboardInterrupt

    signal.signal(signal.SIGINT, hold)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, handler)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """A Ctrl-C during the block takes effect once it has ended."""
    with interrupts_held() as pressed:
        yield
    if pressed:
        signal.raise_signal(signal.SIGINT)
