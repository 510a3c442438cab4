"""What a producer has for one partition, and what each answer means for it. No I/O.

A partition has one batch under way, and the messages that come meanwhile make the next. A batch that may be stored is
sent again only under the same id and sequence, so it is stored once. It fails with another code than `outcome_unknown`
only if it is not stored and never will be.
"""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, TypeAlias

from ._brokers import pauses
from ._errors import OutcomeUnknown, TidelogError, error_of, in_doubt, is_transient
from ._gate import promise
from ._messages import Published
from .v1 import messages_pb2

# What a message is counted as beside its own bytes. It bounds the number in a batch too.
OVERHEAD_BYTES = 64

# One message can cause these, and it must not take the others of its batch with it.
_OF_ONE_MESSAGE = ("invalid_argument", "invalid_timestamp", "too_large", "subscription_full")

Outcome: TypeAlias = "messages_pb2.PublishResponse | TidelogError | list[Delivery]"
"""A list says where each message has gone on in another batch."""


class Batch:
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.request = messages_pb2.PublishRequest()
        self.messages = self.request.messages
        self.count = self.size = 0
        self.is_sealed = self.is_in_doubt = False
        self.last_error: TidelogError | None = None
        self.outcome: Future[Outcome] = promise()
        self.whole = self.outcome
        """Is the same for all parts of a batch that has been split."""

    def add(self, message: messages_pb2.Message) -> "Delivery":
        self.messages.append(message)
        self.size += message.ByteSize() + OVERHEAD_BYTES
        self.count += 1
        return Delivery(self.outcome, self.count - 1)


class Delivery:
    """The outcome of one message. Call `result`, or await it."""

    __slots__ = ("_index", "_outcome")

    def __init__(self, outcome: Future[Outcome], index: int) -> None:
        self._outcome = outcome
        self._index = index

    def done(self) -> bool:
        if not self._outcome.done():
            return False
        outcome = self._outcome.result()
        return not isinstance(outcome, list) or outcome[self._index].done()

    def result(self, timeout: float | None = None) -> Published:
        """Waits until a majority has the message on disk. `TimeoutError` says nothing about the message."""
        outcome = self._outcome.result(timeout)
        if isinstance(outcome, list):
            return outcome[self._index].result(timeout)
        if isinstance(outcome, TidelogError):
            raise error_of(outcome.code, outcome.message)
        result = outcome.results[self._index]
        return Published(result.partition, result.offset, result.duplicate)

    def __await__(self) -> Generator[Any, None, Published]:
        if not self._outcome.done():
            yield from asyncio.wrap_future(self._outcome).__await__()
        if isinstance(outcome := self._outcome.result(), list):
            return (yield from outcome[self._index].__await__())
        return self.result()


class Lane:
    """Its methods return the batches that are done with, each with its outcome."""

    def __init__(self) -> None:
        self.batches: deque[Batch] = deque()
        self.is_busy = False
        self.resume_at = 0.0
        self._pauses = pauses()
        self._id, self._sequence = secrets.randbits(63), 0

    def request(self, topic: str, partitions: int) -> messages_pb2.PublishRequest:
        """For the oldest batch, which is under way from now on."""
        batch = self.batches[0]
        self.is_busy = batch.is_sealed = True
        batch.request.topic = topic
        batch.request.producer.CopyFrom(
            messages_pb2.Producer(id=self._id, sequence=self._sequence, partitions=partitions)
        )
        return batch.request

    def handle_answer(self, answer: messages_pb2.PublishResponse | TidelogError) -> list[tuple[Batch, Outcome]]:
        self.is_busy, batch = False, self.batches[0]
        if not isinstance(answer, TidelogError):
            self._sequence, self._pauses = (self._sequence + batch.count) % 2**31, pauses()
            return [(self.batches.popleft(), answer)]
        batch.last_error = answer
        if answer.code == "topic_grew":
            # The owner would have known the batch, so it is not stored whatever happened before.
            batch.is_in_doubt = False
        batch.is_in_doubt |= isinstance(answer, OutcomeUnknown)
        if is_transient(answer) or answer.code == "topic_grew":
            self.resume_at = time.monotonic() + next(self._pauses)
            return []
        if batch.is_in_doubt:
            return [self._fail(answer)]
        if answer.code in ("unknown_producer", "out_of_order_sequence") and self._sequence:
            self._start_over()
            return []
        if answer.code in _OF_ONE_MESSAGE and batch.count > 1:
            return [self._split()]
        failed = [self._fail(answer)]
        while answer.code == "subscription_full" and self.batches and self.batches[0].whole is batch.whole:
            failed.append(self._fail(answer))
        return failed

    def expire(self, now: float) -> list[tuple[Batch, Outcome]]:
        failed, cause = [], None
        while self.batches and not self.is_busy and self.batches[0].deadline <= now:
            cause = self.batches[0].last_error or cause
            why = "it was not confirmed within the delivery timeout" + (f" ({cause})" if cause else "")
            failed.append(self._fail(error_of("unavailable", why)))
        return failed

    def _fail(self, cause: TidelogError) -> tuple[Batch, Outcome]:
        batch = self.batches.popleft()
        if not batch.is_in_doubt:
            return batch, cause
        self._start_over()
        return batch, in_doubt("the message may or may not be stored", cause)

    def _split(self) -> tuple[Batch, Outcome]:
        batch = self.batches.popleft()
        halves = Batch(batch.deadline), Batch(batch.deadline)
        for half in reversed(halves):
            half.is_sealed, half.whole, half.last_error = True, batch.whole, batch.last_error
            self.batches.appendleft(half)
        return batch, [halves[2 * index >= batch.count].add(message) for index, message in enumerate(batch.messages)]

    def _start_over(self) -> None:
        self._id, self._sequence = secrets.randbits(63), 0
