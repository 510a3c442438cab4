"""Waiting for state that the client's threads change, from a thread or from a task."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def promise() -> Future[T]:
    """A future that no waiter can cancel for the others."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    return future


class Gate:
    """A lock, and a condition of it. A `poll` is called under the lock until it returns something true."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._threads = threading.Condition(self.lock)
        self._tasks: Future[None] | None = None

    def notify(self) -> None:
        """Needs the lock."""
        self._threads.notify_all()
        if self._tasks:
            tasks, self._tasks = self._tasks, None
            tasks.set_result(None)

    def wait(self, poll: Callable[[], T], timeout: float | None = None) -> T:
        with self.lock:
            return self._threads.wait_for(poll, timeout)

    async def until(self, poll: Callable[[], T]) -> T:
        """Safe to cancel: what `poll` returns is never dropped."""
        while True:
            with self.lock:
                if outcome := poll():
                    return outcome
                changed = self._tasks = self._tasks or promise()
            await asyncio.wrap_future(changed)
