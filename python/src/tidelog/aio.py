"""The client for asyncio. Each class is its namesake of `tidelog`, and has its description.

    async with await tidelog.aio.connect("127.0.0.1:7650") as client:
        worker = await client.worker("orders", "mail", concurrency=20)
        await worker.run(send_mail)

Heartbeats, extensions and sending run on threads of their own, so a busy event loop loses no message and no partition.
"""

import asyncio
import contextlib
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from . import _client, _consumer, _producer, _worker
from ._admin import Admin
from ._brokers import Tls
from ._holdings import Job
from ._lanes import Delivery
from ._messages import Data, Message, MessageOptions
from ._session import Stopped
from ._transaction import Draft

__all__ = ["Client", "Consumer", "Producer", "Transaction", "Worker", "connect"]

Arguments = ParamSpec("Arguments")
T = TypeVar("T")
Closable = TypeVar("Closable", bound=_client.Client | _producer.Producer | _consumer.Consumer | _worker.Worker)


async def connect(
    servers: str | Sequence[str] | None = None,
    *,
    token: str | Callable[[], str] | None = None,
    tls: Tls | None = None,
    zone: str = "",
) -> "Client":
    return Client(await _open(partial(_client.connect, servers, token=token, tls=tls, zone=zone)))


async def _open(make: Callable[[], Closable]) -> Closable:
    """If the caller is cancelled, what is made all the same is closed, since it would hold partitions or jobs."""
    loop = asyncio.get_running_loop()
    making = loop.run_in_executor(None, make)
    try:
        return await asyncio.shield(making)
    except asyncio.CancelledError:
        making.add_done_callback(lambda made: made.exception() or loop.run_in_executor(None, made.result().close))
        raise


class _Closing(ABC):
    @abstractmethod
    async def close(self) -> None: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class Producer(_Closing):
    def __init__(self, plain: _producer.Producer) -> None:
        self._plain = plain

    async def send(self, body: Data, key: Data = None, **options: Unpack[MessageOptions]) -> Delivery:
        """Waits only for room in the buffer. Await the delivery for the message's outcome."""
        if not self._plain._has_room():
            await self._plain._gate.until(self._plain._has_room)
        return self._plain.send(body, key, **options)

    async def flush(self) -> None:
        await self._plain._gate.until(partial(self._plain._is_flushed, time.monotonic() + self._plain._timeout))

    async def close(self) -> None:
        self._plain._refuse_more()
        await self.flush()


class Consumer(_Closing):
    def __init__(self, plain: _consumer.Consumer) -> None:
        self._plain, self._standing = plain, plain._standing

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        """Safe to cancel, as by a timeout."""
        try:
            return (await self._standing.gate.until(partial(self._standing.take, 1)))[0]
        except Stopped:
            raise StopAsyncIteration from None

    async def batches(self) -> AsyncIterator[list[Message]]:
        with contextlib.suppress(Stopped):
            while True:
                yield await self._standing.gate.until(partial(self._standing.take, self._plain._batch_size))

    async def commit(self) -> None:
        await self._standing.gate.until(partial(self._standing.has_committed, self._plain._begin_commit()))

    def stop(self) -> None:
        self._plain.stop()

    async def close(self) -> None:
        await asyncio.to_thread(self._plain.close)


class Worker(_Closing):
    def __init__(self, plain: _worker.Worker) -> None:
        self._plain, self._holdings = plain, plain._holdings

    async def run(self, handler: Callable[[Job], Awaitable[object]]) -> None:
        """The handlers are tasks. Signals are the application's to handle, by calling `stop`."""
        async with self:
            outcomes = await asyncio.gather(
                *(self._work(handler) for _ in range(self._plain._concurrency)), return_exceptions=True
            )
        for outcome in outcomes:
            if outcome:
                raise outcome

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Job:
        """Safe to cancel, as by a timeout."""
        with contextlib.suppress(Stopped):
            if job := await self._holdings.gate.until(self._holdings.take):
                return job
        raise StopAsyncIteration

    def stop(self) -> None:
        self._plain.stop()

    async def close(self) -> None:
        await asyncio.to_thread(self._plain.close)

    async def _work(self, handler: Callable[[Job], Awaitable[object]]) -> None:
        try:
            async for job in self:
                try:
                    if inspect.isawaitable(outcome := handler(job)):
                        await outcome
                except Exception as error:  # noqa: BLE001
                    _worker.fail(job, error)
                else:
                    job.ack()
        finally:
            self.stop()


class Transaction(Draft):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        try:
            await asyncio.to_thread(self._end, failure)
        except asyncio.CancelledError as cancelled:
            self._give_back(cancelled)
            raise


def _in_thread(
    method: Callable[Concatenate[Admin, Arguments], T],
) -> Callable[Concatenate["Client", Arguments], Coroutine[Any, Any, T]]:
    @wraps(method)
    async def call(client: "Client", /, *arguments: Arguments.args, **named: Arguments.kwargs) -> T:
        return await asyncio.to_thread(method, client._plain, *arguments, **named)

    return call


class Client(_Closing):
    def __init__(self, plain: _client.Client) -> None:
        self._plain = plain

    async def producer(self, topic: str, **options: Unpack[_producer.ProducerOptions]) -> Producer:
        return Producer(await _open(partial(self._plain.producer, topic, **options)))

    async def consumer(
        self, topics: str | Sequence[str], group: str, **options: Unpack[_consumer.ConsumerOptions]
    ) -> Consumer:
        return Consumer(await _open(partial(self._plain.consumer, topics, group, **options)))

    async def worker(self, topic: str, subscription: str, **options: Unpack[_worker.WorkerOptions]) -> Worker:
        return Worker(await _open(partial(self._plain.worker, topic, subscription, **options)))

    def transaction(self) -> Transaction:
        return Transaction(self._plain._transactor)

    async def close(self) -> None:
        await asyncio.to_thread(self._plain.close)

    call = _in_thread(Admin.call)
    cluster = _in_thread(Admin.cluster)
    create_topic = _in_thread(Admin.create_topic)
    update_topic = _in_thread(Admin.update_topic)
    topic = _in_thread(Admin.topic)
    topics = _in_thread(Admin.topics)
    delete_topic = _in_thread(Admin.delete_topic)
    restore_topic = _in_thread(Admin.restore_topic)
    fetch = _in_thread(Admin.fetch)
    create_subscription = _in_thread(Admin.create_subscription)
    update_subscription = _in_thread(Admin.update_subscription)
    subscription = _in_thread(Admin.subscription)
    subscriptions = _in_thread(Admin.subscriptions)
    delete_subscription = _in_thread(Admin.delete_subscription)
    restore_subscription = _in_thread(Admin.restore_subscription)
    seek_subscription = _in_thread(Admin.seek_subscription)
    redrive = _in_thread(Admin.redrive)
    purge = _in_thread(Admin.purge)
    explain = _in_thread(Admin.explain)
    group = _in_thread(Admin.group)
    groups = _in_thread(Admin.groups)
    seek_group = _in_thread(Admin.seek_group)
    delete_group = _in_thread(Admin.delete_group)
