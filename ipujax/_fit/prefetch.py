"""Reads an iterator ahead on a thread."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_END: Any = object()


class Prefetcher(Generic[T]):
    """Nothing read is lost: a later `read` begins with what an earlier one had not yielded."""

    def __init__(self, source: Iterator[T]) -> None:
        self._source = source
        self._ahead: deque[Future[T]] = deque()

    def read(self, depth: int) -> Generator[T, None, None]:
        wait(self._ahead)
        orders: SimpleQueue[Future[T] | None] = SimpleQueue()
        if depth:  # a daemon, so that a source that blocks cannot keep the process alive
            threading.Thread(target=self._serve, args=(orders,), name="ipujax-prefetch", daemon=True).start()
        try:
            while True:
                while depth and len(self._ahead) <= depth:
                    self._ahead.append(Future())
                    orders.put(self._ahead[-1])
                item = self._ahead[0].result() if self._ahead else next(self._source, _END)
                if item is _END:
                    return
                if self._ahead:
                    self._ahead.popleft()
                yield item
        finally:
            while self._ahead and self._ahead[-1].cancel():
                self._ahead.pop()
            orders.put(None)
            wait(self._ahead, timeout=1)  # so that the caller can use the source again

    def _serve(self, orders: "SimpleQueue[Future[T] | None]") -> None:
        while (order := orders.get()) is not None:
            if order.set_running_or_notify_cancel():
                try:
                    order.set_result(next(self._source, _END))
                except BaseException as error:
                    order.set_exception(error)
