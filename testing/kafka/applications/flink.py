"""Flink counts exactly once through crashes, and then again from a time that lies in the bucket."""

import itertools
import time

from confluent_kafka import Producer

from . import tally
from .rig.checks import Failure, expect
from .rig.cluster import Cluster, Record, Tidelog
from .rig.java import java
from .rig.sandbox import PATIENCE, Command, Sandbox

HISTORY = "history"


def job(sandbox: Sandbox, cluster: Cluster, source: str, start: str) -> tuple[Command, list[str]]:
    """Its command, and the topics of its two sinks."""
    command = java("flink", "Tally", cluster.bootstrap, sandbox.host, sandbox.folder / source, source, start)
    return command, [f"{source}-incrementing", f"{source}-pooling"]


class History:
    """Orders from two producers whose transactions overlap. One commits them all, and the other every second one."""

    def __init__(self, sandbox: Sandbox, cluster: Cluster) -> None:
        self._sandbox, self._cluster = sandbox, cluster
        cluster.create(HISTORY, tally.PARTITIONS)
        self._steady, self._fickle = map(cluster.transactional_producer, ("steady", "fickle"))
        self._numbers = itertools.count()
        self.committed: list[Record] = []

    def extend(self) -> tuple[int, int]:
        """Returns a time in the middle of an aborted transaction, and how many orders were committed before it."""
        self._fickle.begin_transaction()
        self._send(self._fickle)
        self._commit(self._steady)
        time.sleep(0.01)
        middle = int(time.time() * 1000), len(self.committed)
        self._send(self._fickle)
        self._commit(self._steady)
        self._fickle.abort_transaction(PATIENCE)
        self._commit(self._fickle)
        # Markers may follow the answer to a commit.
        self._sandbox.wait_until("every marker", lambda: len(self._cluster.read(HISTORY)) >= len(self.committed))
        return middle

    def _commit(self, producer: Producer) -> None:
        producer.begin_transaction()
        self.committed += self._send(producer)
        producer.commit_transaction(PATIENCE)

    def _send(self, producer: Producer) -> list[Record]:
        orders = [tally.order(number) for number in itertools.islice(self._numbers, 60)]
        for place, order in enumerate(orders):
            producer.produce(HISTORY, order.value, order.key, partition=place % tally.PARTITIONS)
        expect("publishes without an answer", producer.flush(PATIENCE), 0)
        return orders


def offload(cluster: Cluster) -> None:
    if isinstance(cluster, Tidelog):
        ends = cluster.ends(HISTORY)
        expect("the ends of what is in the bucket", cluster.offload(HISTORY), ends)


def replay(sandbox: Sandbox, cluster: Cluster) -> str:
    """It starts in the first of two tiered segments, and reads on into one on the bookies."""
    history = History(sandbox, cluster)
    history.extend()
    start, passed = history.extend()
    for _ in range(2):
        offload(cluster)
        history.extend()
    # No broker may answer from its memory.
    for broker in range(len(cluster.brokers)):
        cluster.crash(broker)

    orders = history.committed[passed:]
    command, outputs = job(sandbox, cluster, HISTORY, str(start))
    with tally.following(sandbox, cluster, outputs) as followers:
        application = sandbox.start("replay", command)
        for follower in followers:
            follower.wait_for(len(orders))
        sandbox.stop(application)
        for follower in followers:
            follower.expect_exact(orders)
    if isinstance(cluster, Tidelog) and not cluster.tiered_read_bytes():
        raise Failure("the replay has read nothing from the bucket")
    return f"so are {len(orders)} of a replay from within an aborted transaction"


def check(sandbox: Sandbox, cluster: Cluster) -> str:
    counted = tally.check_through_crashes(sandbox, cluster, "flink", *job(sandbox, cluster, "orders", "earliest"))
    return f"{counted}; {replay(sandbox, cluster)}"
