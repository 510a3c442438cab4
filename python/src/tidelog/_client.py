"""Connecting, and what a client makes."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Self, TypeVar, Unpack

from ._admin import Admin
from ._brokers import Brokers, Tls
from ._consumer import Consumer, ConsumerOptions
from ._producer import Producer, ProducerOptions
from ._transaction import Transaction, Transactor
from ._worker import Worker, WorkerOptions

Part = TypeVar("Part", bound=Producer | Consumer | Worker)


def connect(
    servers: str | Sequence[str] | None = None,
    *,
    token: str | Callable[[], str] | None = None,
    tls: Tls | None = None,
    zone: str = "",
) -> "Client":
    """Raises `Unavailable` if no broker answers within three seconds.

    One of the `servers` is enough, as HOST:PORT. The default is `TIDELOG_SERVER`, or else 127.0.0.1:7650. The default
    `token` is `TIDELOG_TOKEN`; a function is asked before every call, so it should remember its answer. In a `zone`,
    messages without a key prefer the partitions that are owned there.
    """
    servers = os.environ.get("TIDELOG_SERVER") or "127.0.0.1:7650" if servers is None else servers
    addresses = [it.strip() for it in (servers.split(",") if isinstance(servers, str) else servers)]
    for address in addresses or [""]:
        if not re.fullmatch(r"([\w.-]+|\[[\w:.%]+\]):\d+", address):
            raise ValueError(f"a broker's address is HOST:PORT, such as 127.0.0.1:7650, and not {address!r}")
    secret = os.environ.get("TIDELOG_TOKEN", "") if token is None else token
    brokers = Brokers(addresses, tls, secret if callable(secret) else lambda: secret)
    try:
        brokers.make_first_contact()
    except BaseException:
        brokers.close()
        raise
    return Client(brokers, zone)


class Client(Admin):
    """The connections to a cluster. Threads may share one, but it does not outlast a `fork`."""

    def __init__(self, brokers: Brokers, zone: str) -> None:
        super().__init__(brokers)
        self._zone = zone
        self._transactor = Transactor(brokers)
        self._lock = threading.Lock()
        self._parts: list[Producer | Consumer | Worker] = []

    def producer(self, topic: str, **options: Unpack[ProducerOptions]) -> Producer:
        return self._keep(Producer(self._brokers, topic, self._zone, **options))

    def consumer(self, topics: str | Sequence[str], group: str, **options: Unpack[ConsumerOptions]) -> Consumer:
        """Joins a group, and creates it if need be."""
        return self._keep(Consumer(self._brokers, [topics] if isinstance(topics, str) else topics, group, **options))

    def worker(self, topic: str, subscription: str, **options: Unpack[WorkerOptions]) -> Worker:
        return self._keep(Worker(self._brokers, topic, subscription, **options))

    def transaction(self) -> Transaction:
        return Transaction(self._transactor)

    def close(self) -> None:
        """Closes its producers, consumers and workers first, and raises what they raise."""
        with contextlib.ExitStack() as closing:
            closing.callback(self._brokers.close)
            for part in self._parts:
                closing.callback(part.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self, part: Part) -> Part:
        with self._lock:
            self._parts = [*(it for it in self._parts if not it._is_done()), part]
        return part
