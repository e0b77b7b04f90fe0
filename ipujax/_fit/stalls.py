"""Gives up on a data source that stalls while a signal waits."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

Item = TypeVar("Item")

_GRACE_SECONDS = 2


class Stalled(BaseException):
    """Like Ctrl-C, it passes through a source's own `except Exception`."""


class StallWatch:
    def __init__(self) -> None:
        self._wait: object = None  # a new object for each wait
        self._overdue: object = None

    @contextmanager
    def watching(self, received: Sequence[int]) -> Iterator[None]:
        """In this block, a wait that outlasts one of the `received` signals by the grace raises `Stalled`."""
        # Only a signal wakes the main thread from any wait. This one is ignored by default, so may come late.
        nudge, main = getattr(signal, "SIGURG", None), threading.main_thread()
        if nudge is None or threading.current_thread() is not main or signal.getsignal(nudge) != signal.SIG_DFL:
            yield
            return
        done = threading.Event()

        def watch() -> None:
            seen = None
            while not done.wait(_GRACE_SECONDS if seen else 0.1):
                if seen is not None and seen is self._wait:
                    self._overdue = seen
                    signal.pthread_kill(main.ident or 0, nudge)
                seen = self._wait if received else None

        signal.signal(nudge, self._give_up)
        threading.Thread(target=watch, name="ipujax-stalls", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            signal.signal(nudge, signal.SIG_DFL)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._wait = object()
        try:
            yield
        finally:
            self._wait = None

    def reading(self, source: Iterable[Item]) -> Iterator[Item]:
        with self.waiting():
            items = iter(source)
        while True:
            with self.waiting():
                try:
                    item = next(items)
                except StopIteration:
                    return
            yield item

    def _give_up(self, *_: object) -> None:
        if self._wait is not None and self._wait is self._overdue:
            self._wait = None
            raise Stalled
