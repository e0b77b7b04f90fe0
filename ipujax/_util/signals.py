"""Defers Ctrl-C and SIGTERM until the training state is whole."""

import math
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def deferring(*numbers: signal.Signals, patience: float = math.inf) -> Iterator[list[int]]:
    """Yields the signals received so far, and delivers the first when the block ends.

    Ctrl-C pressed more often than `patience` interrupts at once.
    """
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        if received.count(signal.SIGINT) > patience:
            received.clear()
            raise KeyboardInterrupt

    # Only the main thread gets signals, and a handler installed outside Python cannot be put back.
    on_main = threading.current_thread() is threading.main_thread()
    ours = [n for n in numbers if on_main and signal.getsignal(n) not in (None, signal.SIG_IGN)]
    handlers = {n: signal.signal(n, note) for n in ours}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])
