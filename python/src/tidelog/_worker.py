"""A worker of a subscription, as the application sees it."""

import contextlib
import inspect
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypedDict

from ._brokers import Brokers
from ._errors import log
from ._holdings import Holdings, Job
from ._session import Stopped
from ._settings import Duration, seconds
from .v1 import subscriptions_pb2


class WorkerOptions(TypedDict, total=False):
    concurrency: int
    """How many handlers `run` has at work. Default 1."""
    prefetch: int | None
    """How many messages it holds. Default: twice its concurrency. Raise it for jobs of a few milliseconds."""
    processing_timeout: Duration
    """How long a job's visibility is extended. Default 1 hour."""
    idle_timeout: Duration | None
    """Stops after so long without a message. Default: never."""
    retry_timeout: Duration
    """How long all brokers may be out of reach. Default 2 minutes."""


class Worker:
    """Works off a subscription, at least once, and extends the visibility of all that it holds."""

    def __init__(
        self,
        brokers: Brokers,
        topic: str,
        subscription: str,
        concurrency: int = 1,
        prefetch: int | None = None,
        processing_timeout: Duration = 3600,
        idle_timeout: Duration | None = None,
        retry_timeout: Duration = 120,
    ) -> None:
        credit = subscriptions_pb2.Credit(messages=max(2 * concurrency if prefetch is None else prefetch, 0))
        if not 1 <= concurrency <= credit.messages:
            raise ValueError("`concurrency` must be at least 1, and `prefetch` no less than that")
        label = f"Python, process {os.getpid()} on {socket.gethostname()}"
        opening = subscriptions_pb2.Open(topic=topic, subscription=subscription, credit=credit, label=label)
        idle = None if idle_timeout is None else seconds(idle_timeout)
        self._concurrency = concurrency
        self._holdings = Holdings(brokers, opening, seconds(processing_timeout), seconds(retry_timeout), idle)
        self._holdings.start()

    def run(self, handler: Callable[[Job], object]) -> None:
        """Calls `handler` for each job until the worker is stopped, and closes it.

        A return acks the job, and an exception nacks it. In the main thread, the first SIGINT or SIGTERM stops the
        worker. With a concurrency of 1, the handler runs in the calling thread.
        """
        with self, stopped_by_signals(self.stop), ThreadPoolExecutor(self._concurrency, "tidelog-handler") as threads:
            others = [threads.submit(self._work, handler) for _ in range(self._concurrency - 1)]
            self._work(handler)
            for other in others:
                other.result()

    def __iter__(self) -> Iterator[Job]:
        """The jobs, for the caller to settle."""
        with contextlib.suppress(Stopped):
            while job := self._holdings.gate.wait(self._holdings.take):
                yield job

    def stop(self) -> None:
        """Lets running jobs finish, and gives the others back. Any thread may call it, and so may a signal handler."""
        self._holdings.is_stopping = True

    def close(self) -> None:
        """Waits until all settlements are durable. Jobs that are unsettled come again."""
        self._holdings.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_done(self) -> bool:
        return self._holdings.has_ended

    def _work(self, handler: Callable[[Job], object]) -> None:
        try:
            for job in self:
                try:
                    outcome = handler(job)
                except Exception as error:  # noqa: BLE001
                    fail(job, error)
                    continue
                if inspect.iscoroutine(outcome):
                    outcome.close()
                    job.release()
                    raise TypeError("an async handler needs a worker of `tidelog.aio`")
                job.ack()
        finally:
            self.stop()


def fail(job: Job, error: Exception) -> None:
    log.error("attempt %d at %s has failed", job.attempt, job, exc_info=error)
    job.nack(f"{type(error).__name__}: {error}")


@contextlib.contextmanager
def stopped_by_signals(stop: Callable[[], None]) -> Iterator[None]:
    """A second signal does what it did before."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if is_main}

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def handle(*_: object) -> None:
        restore()
        stop()

    for number in before:
        signal.signal(number, handle)
    try:
        yield
    finally:
        restore()
