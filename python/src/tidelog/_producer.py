"""Batching, routing and back-pressure, and the thread that sends."""

import random
import threading
import time
from collections import defaultdict
from functools import partial
from typing import Self, TypedDict, Unpack

from ._brokers import ANSWER_SECONDS, CALL_SECONDS, Brokers
from ._errors import TidelogError, error_of, log
from ._gate import Gate
from ._lanes import OVERHEAD_BYTES, Batch, Delivery, Lane, Outcome
from ._messages import Data, MessageOptions, as_bytes, hash_of, to_wire
from ._settings import Duration, seconds
from .v1 import messages_pb2, topics_pb2

BATCH_BYTES = 1 << 20
# A message may have 8 MiB, which the broker checks. One that is far larger it would not even read.
SENDABLE_BYTES = 16 << 20
# Hashing a key takes as long as all the rest of a `send`.
REMEMBERED_KEYS = 16_384
REMEMBERED_KEY_BYTES = 128
LOOKUP_SECONDS = 5.0
IDLE_SECONDS = 0.5


class ProducerOptions(TypedDict, total=False):
    buffer_bytes: int
    """How much may be without an outcome before `send` waits. Default 32 MiB."""
    delivery_timeout: Duration
    """How long a message is tried. Default 2 minutes."""


class Producer:
    """Stores each message once, and those of a partition in the order of `send`. Threads may share one."""

    def __init__(
        self, brokers: Brokers, topic: str, zone: str, buffer_bytes: int = 32 << 20, delivery_timeout: Duration = 120
    ) -> None:
        self.topic = topic
        self._brokers, self._zone = brokers, zone
        self._room, self._timeout = max(buffer_bytes, 1), seconds(delivery_timeout)
        self._gate = Gate()
        self._lanes: defaultdict[int, Lane] = defaultdict(Lane)
        self._waiting: dict[int, Lane] = {}
        self._routes: dict[bytes, int] = {}
        self._is_sending = self._is_closed = self._has_news = self._is_looking_up = False
        self._failure: TidelogError | None = None
        self._lookup = topics_pb2.GetTopicRequest(name=topic, without_ends=True, for_publishing=True, zone=zone)
        self._learn(brokers.call(self._lookup, topics_pb2.GetTopicResponse))
        self._routed_by = len(self._owners)
        self._anywhere = random.choice(self._nearby)

    def send(self, body: Data, key: Data = None, **options: Unpack[MessageOptions]) -> Delivery:
        """Waits only for room in the buffer. The next `flush` raises if the message fails."""
        if self._room <= 0:
            self._gate.wait(self._has_room)
        data = body if type(body) is bytes else as_bytes(body)
        if options or data is None:
            return self._add_built(to_wire(data, key, options))
        # A plain message is built in its batch, which takes half the time of building it first.
        size = len(data) + OVERHEAD_BYTES
        with self._gate.lock:
            if (name := key if key is None or type(key) is bytes else as_bytes(key)) is None:
                partition = self._anywhere
            else:
                size += len(name)
                if (partition := self._routes.get(name, -1)) < 0:
                    partition = self._partition_of(name)
            lane = self._waiting.get(partition)
            if not lane or (batch := lane.batches[-1]).is_sealed or batch.size + size > BATCH_BYTES or self._is_closed:
                return self._add_built(messages_pb2.Message(body=data, key=name))
            message = batch.messages.add()
            message.body = data
            if name is None:
                message.partition = partition
            else:
                message.key = name
            batch.size += size
            batch.count += 1
            self._room -= size
            return Delivery(batch.outcome, batch.count - 1)

    def flush(self) -> None:
        """Waits for all earlier messages, and raises the first failure since the last flush."""
        self._gate.wait(partial(self._is_flushed, time.monotonic() + self._timeout))

    def close(self) -> None:
        """Flushes, and takes no more messages."""
        self._refuse_more()
        self.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _is_done(self) -> bool:
        return self._is_closed and not self._waiting

    def _has_room(self) -> bool:
        return self._room > 0

    def _is_flushed(self, deadline: float) -> bool:
        if any(batch.deadline <= deadline for lane in self._waiting.values() for batch in lane.batches):
            return False
        failure, self._failure = self._failure, None
        if failure:
            raise failure
        return True

    def _refuse_more(self) -> None:
        with self._gate.lock:
            self._is_closed = self._has_news = True
            self._gate.notify()

    def _partition_of(self, key: bytes) -> int:
        partition = hash_of(key) % self._routed_by
        if len(key) <= REMEMBERED_KEY_BYTES and len(self._routes) < REMEMBERED_KEYS:
            self._routes[key] = partition
        return partition

    def _add_built(self, message: messages_pb2.Message) -> Delivery:
        if (size := message.ByteSize()) > SENDABLE_BYTES:
            raise error_of("too_large", f"a message may have 8 MiB, and this one has {size} bytes")
        with self._gate.lock:
            if self._is_closed:
                raise ValueError("the producer is closed")
            return self._place(message, time.monotonic() + self._timeout)

    def _place(self, message: messages_pb2.Message, deadline: float) -> Delivery:
        """Adds a message to its partition's last batch, or to a new one."""
        size = message.ByteSize() + OVERHEAD_BYTES
        if message.HasField("partition"):
            partition = message.partition
        elif message.HasField("key") or message.id:
            partition = hash_of(message.key if message.HasField("key") else message.id.encode()) % self._routed_by
        else:
            if not self._open_batch(self._anywhere, size):
                self._anywhere = next((it for it in self._nearby if it > self._anywhere), self._nearby[0])
            partition = message.partition = self._anywhere
        batch = self._open_batch(partition, size) or self._begin_batch(partition, deadline)
        batch.deadline = min(batch.deadline, deadline)
        self._room -= size
        return batch.add(message)

    def _open_batch(self, partition: int, size: int) -> Batch | None:
        last = lane.batches[-1] if (lane := self._waiting.get(partition)) else None
        return last if last and not last.is_sealed and last.size + size <= BATCH_BYTES else None

    def _begin_batch(self, partition: int, deadline: float) -> Batch:
        lane = self._waiting[partition] = self._lanes[partition]
        lane.batches.append(batch := Batch(deadline))
        if not self._is_sending:
            # No daemon, so a program that ends without a flush loses nothing.
            threading.Thread(target=self._keep_sending, name="tidelog-producer", daemon=False).start()
            self._is_sending = True
        elif not lane.is_busy:
            self._has_news = True
            self._gate.notify()
        return batch

    def _keep_sending(self) -> None:
        while True:
            with self._gate.lock:
                requests = self._take_requests()
                if not requests and not self._wait_for_news():
                    self._is_sending = False
                    return
                owners = self._owners
            for partition, request in requests:
                broker = self._brokers.pick(owners[partition] if partition < len(owners) else "")
                broker.start(request, messages_pb2.PublishResponse, partial(self._answered, partition), ANSWER_SECONDS)
            if requests and not self._is_looking_up and time.monotonic() >= self._lookup_at:
                self._is_looking_up = True
                self._brokers.pick().start(self._lookup, topics_pb2.GetTopicResponse, self._learn, CALL_SECONDS)
                self._brokers.keep_up()

    def _wait_for_news(self) -> bool:
        """Returns whether there is a reason to go on."""
        now, self._has_news = time.monotonic(), False
        paused = [lane.resume_at - now for lane in self._waiting.values() if lane.resume_at > now]
        if self._waiting or not self._is_closed:
            self._gate.wait(lambda: self._has_news, min([IDLE_SECONDS, *paused]))
        return bool(self._waiting)

    def _take_requests(self) -> list[tuple[int, messages_pb2.PublishRequest]]:
        now = time.monotonic()
        for partition, lane in list(self._waiting.items()):
            self._finish(partition, lane.expire(now))
        lanes = self._waiting.items()
        if self._routed_by != len(self._owners):
            # A key may go to its new partition only once it is known what its old one has stored.
            unsettled = {number: lane for number, lane in lanes if lane.is_busy or lane.batches[0].is_in_doubt}
            if not unsettled:
                self._route_again()
            lanes = (unsettled or self._waiting).items()
        ready = [(partition, lane) for partition, lane in lanes if not lane.is_busy and lane.resume_at <= now]
        return [(partition, lane.request(self.topic, self._routed_by)) for partition, lane in ready]

    def _route_again(self) -> None:
        batches = [batch for lane in self._waiting.values() for batch in lane.batches]
        for lane in self._waiting.values():
            lane.batches.clear()
        self._routes.clear()
        self._waiting, self._routed_by, self._anywhere = {}, len(self._owners), self._nearby[0]
        for batch in batches:
            self._room += batch.size
            batch.outcome.set_result([self._place(message, batch.deadline) for message in batch.messages])

    def _answered(self, partition: int, answer: messages_pb2.PublishResponse | TidelogError) -> None:
        with self._gate.lock:
            if isinstance(answer, TidelogError):
                self._lookup_at = 0.0
            self._finish(partition, self._lanes[partition].handle_answer(answer))
            self._has_news = True
            self._gate.notify()

    def _finish(self, partition: int, done: list[tuple[Batch, Outcome]]) -> None:
        for batch, outcome in done:
            self._room += batch.size
            if isinstance(outcome, list):
                self._room -= sum(message.ByteSize() + OVERHEAD_BYTES for message in batch.messages)
            elif isinstance(outcome, TidelogError) and not self._failure:
                self._failure = outcome
                log.warning("a message for topic %r has failed: %s", self.topic, outcome)
            batch.outcome.set_result(outcome)
        if done:
            if not self._lanes[partition].batches:
                del self._waiting[partition]
            self._gate.notify()

    def _learn(self, answer: topics_pb2.GetTopicResponse | TidelogError) -> None:
        with self._gate.lock:
            self._is_looking_up, self._lookup_at = False, time.monotonic() + LOOKUP_SECONDS
            if not isinstance(answer, TidelogError):
                partitions = answer.topic.partitions
                self._owners = [it.owner for it in partitions]
                in_zone = [it.partition for it in partitions if self._zone and it.zone == self._zone]
                self._nearby = in_zone or list(range(len(partitions)))
                self._has_news = True
                self._gate.notify()
