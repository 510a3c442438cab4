"""A member of a group, as the application sees it."""

import contextlib
import socket
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Self, TypedDict

from ._brokers import Brokers
from ._messages import Message
from ._session import Stopped
from ._settings import Duration, Position, duration, position, seconds
from ._standing import Share, Standing
from .v1 import groups_pb2, messages_pb2


class ConsumerOptions(TypedDict, total=False):
    start: Position
    """Where the group begins in a topic for which it has no offsets. Default "earliest"."""
    instance: str
    """A name that outlasts restarts, so that a restart moves no partition."""
    session_timeout: Duration
    """How long the member may be out of reach before others get its partitions. Default 10 seconds."""
    processing_timeout: Duration
    """How long a message or a batch may take before they do. Default 5 minutes."""
    batch_size: int
    """The most messages in a batch. Default 100."""
    idle_timeout: Duration | None
    """Stops after so long without a message. Default: never."""
    retry_timeout: Duration
    """How long all brokers may be out of reach. Default 2 minutes."""


class Consumer:
    """Reads its share of a group's partitions, in order, at least once. It is for one thread at a time.

    A message counts as done when the next is asked for. So the one in hand comes again after an exception or a `break`,
    unless `commit` was called.
    """

    def __init__(
        self,
        brokers: Brokers,
        topics: Sequence[str],
        group: str,
        start: Position = "earliest",
        instance: str = "",
        session_timeout: Duration = 10,
        processing_timeout: Duration = 300,
        batch_size: int = 100,
        idle_timeout: Duration | None = None,
        retry_timeout: Duration = 120,
    ) -> None:
        if batch_size < 1:
            raise ValueError("`batch_size` must be at least 1")
        hello = groups_pb2.Hello(
            group=group,
            topics=topics,
            instance=instance,
            session_timeout=duration(session_timeout),
            processing_timeout=duration(processing_timeout),
            max_messages=batch_size,
            label=socket.gethostname(),
        )
        getattr(hello, "from").CopyFrom(messages_pb2.Position(**position(start)))
        self._batch_size = batch_size
        self._standing = Standing(
            brokers, hello, seconds(retry_timeout), None if idle_timeout is None else seconds(idle_timeout)
        )
        self._standing.start()

    def __iter__(self) -> Iterator[Message]:
        for (message,) in self._batches(1):
            yield message

    def batches(self) -> Iterator[list[Message]]:
        """Whatever has come, up to `batch_size` messages of any of the partitions."""
        return self._batches(self._batch_size)

    def commit(self) -> None:
        """Counts what is in hand as done, and waits until the group's offsets say so."""
        self._standing.gate.wait(partial(self._standing.has_committed, self._begin_commit()))

    def stop(self) -> None:
        """Ends the loop after the message in hand. Any thread may call it, and so may a signal handler."""
        self._standing.is_stopping = True

    def close(self) -> None:
        """Commits what is done, and leaves the group."""
        self._standing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_done(self) -> bool:
        return self._standing.has_ended

    def _batches(self, most: int) -> Iterator[list[Message]]:
        take = partial(self._standing.take, most)
        with contextlib.suppress(Stopped):
            while True:
                yield self._standing.gate.wait(take)

    def _begin_commit(self) -> list[tuple[Share, int]]:
        with self._standing.gate.lock:
            self._standing.finish()
            return self._standing.hurry()
