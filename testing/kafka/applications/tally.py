"""Judges an application that counts orders by item exactly once.

An order has its name as the key and its item as the value. For each, the application puts out the item as the key, and
"COUNT ORDER" as the value.
"""

import signal
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from confluent_kafka import KafkaException

from .rig.checks import Failure, expect
from .rig.cluster import Cluster, Record
from .rig.sandbox import Command, Sandbox

PARTITIONS = 3
ITEMS = 17
ORDERS_PER_SECOND = 200
# A kill may fall between two transactions, and then proves nothing.
MOST_KILLS = 5


def order(number: int) -> Record:
    return Record(f"order-{number}", f"item-{number % ITEMS}")


def faults(orders: list[Record], results: list[Record]) -> dict[str, int]:
    """How often each kind of fault is in the results. It is empty if they are exact."""
    wanted = Counter((order.value, order.key) for order in orders)
    found: Counter[tuple[str | None, str]] = Counter()
    last: Counter[str] = Counter()
    miscounted = 0
    for result in results:
        count, name = str(result.value).split()
        found[result.key, name] += 1
        miscounted += int(count) != last[result.key] + 1
        last[result.key] = int(count)
    kinds = {"missing": (wanted - found).total(), "surplus": (found - wanted).total(), "miscounted": miscounted}
    return {kind: times for kind, times in kinds.items() if times}


class Follower:
    """Reads the committed results as they come, so it would also see one that a broker takes back later."""

    def __init__(self, sandbox: Sandbox, cluster: Cluster, topic: str) -> None:
        self._sandbox, self._cluster, self._topic = sandbox, cluster, topic
        self._consumer = cluster.reader(topic, {"isolation.level": "read_committed"})
        self._results: list[Record] = []

    def close(self) -> None:
        self._consumer.close()

    def wait_for(self, count: int) -> None:
        def has_enough() -> bool:
            for message in self._consumer.consume(10_000, 0):
                if message.error():
                    raise KafkaException(message.error())
                self._results.append(Record.of(message))
            return len(self._results) >= count

        self._sandbox.wait_until(f"{count} results in {self._topic}", has_enough)

    def expect_exact(self, orders: list[Record]) -> None:
        expect(f"faults in {self._topic}, read as it grew", faults(orders, self._results), {})
        expect(f"faults in {self._topic}, read afterwards", faults(orders, self._cluster.read(self._topic)), {})


@contextmanager
def following(sandbox: Sandbox, cluster: Cluster, topics: list[str]) -> Iterator[list[Follower]]:
    """Creates the topics for results, and follows each."""
    with ExitStack() as stack:
        followers = []
        for topic in topics:
            cluster.create(topic, PARTITIONS)
            followers.append(Follower(sandbox, cluster, topic))
            stack.callback(followers[-1].close)
        yield followers


@contextmanager
def ordering(cluster: Cluster) -> Iterator[list[Record]]:
    """Publishes to `orders` on another thread. The list grows meanwhile, and all of it is confirmed afterwards."""
    orders: list[Record] = []
    ended = threading.Event()

    def paced() -> Iterator[Record]:
        while not ended.wait(1 / ORDERS_PER_SECOND):
            orders.append(order(len(orders)))
            yield orders[-1]

    with ThreadPoolExecutor() as threads:
        publishing = threads.submit(cluster.publish, "orders", paced())
        try:
            yield orders
        finally:
            ended.set()
        publishing.result()


def check_through_crashes(sandbox: Sandbox, cluster: Cluster, name: str, command: Command, outputs: list[str]) -> str:
    """Kills the application, and then each broker, since any may be a coordinator. Orders come all the while."""

    def catch_up(more: int = ORDERS_PER_SECOND) -> None:
        goal = len(orders) + more
        for follower in followers:
            follower.wait_for(goal)

    def repeated(topic: str) -> int:
        """The results that a reader would get twice if it did not keep to what is committed."""
        results = cluster.read(topic, "read_uncommitted")
        return faults(orders, results).get("surplus", 0)

    cluster.create("orders", PARTITIONS)
    with following(sandbox, cluster, outputs) as followers:
        application = sandbox.start(name, command)
        with ordering(cluster) as orders:
            catch_up()
            for _ in range(MOST_KILLS):
                # A commit has just been seen, and the applications commit each second.
                time.sleep(0.5)
                sandbox.stop(application, signal.SIGKILL)
                application = sandbox.start(name, command)
                catch_up()
                if all(map(repeated, outputs)):
                    break
            else:
                raise Failure(f"none of {MOST_KILLS} kills has left results of an aborted transaction")
            for broker in range(len(cluster.brokers)):
                cluster.crash(broker)
                catch_up()
        catch_up(more=0)
        sandbox.stop(application)
        for follower in followers:
            follower.expect_exact(orders)
    aborted = sum(map(repeated, outputs))
    return f"{len(orders)} counts are exact after kill -9 of it and of each broker, beside {aborted} aborted ones"
