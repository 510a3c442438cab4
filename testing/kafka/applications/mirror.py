"""MirrorMaker 2 moves a running application from Kafka to the cluster and back, as the docs tell users to."""

import itertools
import re
from collections.abc import Callable
from typing import Any

from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from .rig.checks import Failure, expect
from .rig.cluster import Cluster, Kafka, Record
from .rig.java import java
from .rig.sandbox import PATIENCE, REPOSITORY, Sandbox

GUIDE = REPOSITORY / "docs/moving-from-kafka.md"
GROUP = "billing"
PARTITIONS = {"orders": 3, "customers": 2}


class Application:
    """A producer and a consumer of `orders`, which take a step whenever a condition is looked at."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._numbers = sandbox, itertools.count()
        self._producer: Producer | None = None
        self._consumer: Consumer | None = None
        self.confirmed: set[bytes] = set()
        self.read: list[bytes] = []

    def start_producer(self, cluster: Cluster) -> None:
        self._producer = Producer(cluster.client_settings | {"enable.idempotence": True})

    def stop_producer(self) -> None:
        assert self._producer is not None
        expect("publishes without an answer", self._producer.flush(PATIENCE), 0)
        self._producer = None

    def start_consumer(self, cluster: Cluster, without_offset: str) -> None:
        settings = {"group.id": GROUP, "auto.offset.reset": without_offset, "auto.commit.interval.ms": 500}
        self._consumer = Consumer(cluster.client_settings | settings)
        self._consumer.subscribe(["orders"])

    def stop_consumer(self) -> None:
        if self._consumer is not None:
            self._consumer.close()
        self._consumer = None

    def run_until(self, what: str, condition: Callable[[], object]) -> None:
        def step_and_look() -> object:
            self._step()
            return condition()

        self._sandbox.wait_until(what, step_and_look)

    def run_for(self, messages: int) -> None:
        goal = len(self.confirmed) + messages
        self.run_until(f"{messages} more messages to be read", lambda: len(set(self.read)) >= goal)

    def _step(self) -> None:
        if self._producer is not None:
            for partition in range(PARTITIONS["orders"]):
                body = str(next(self._numbers))
                self._producer.produce("orders", body, body, partition=partition, on_delivery=self._on_delivery)
            self._producer.poll(0)
        if self._consumer is not None:
            for message in self._consumer.consume(1000, 0.01):
                if message.error():
                    raise KafkaException(message.error())
                self.read.append(message.value() or b"")

    def _on_delivery(self, error: object, message: Any) -> None:
        if error:
            raise Failure(f"a publish has failed: {error}")
        self.confirmed.add(message.value())


def properties(clusters: dict[str, Cluster], source: str, target: str) -> dict[str, object]:
    """Those of the guide, with the direction, the addresses and the numbers of replicas of this run."""
    [block] = re.findall(r"```properties\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    lines = block.replace("kafka->tidelog", f"{source}->{target}")
    values: dict[str, object] = dict(re.findall(r"^([^#\s]\S*) = (.*)$", lines, re.MULTILINE))
    for name, cluster in clusters.items():
        values[f"{name}.bootstrap.servers"] = cluster.bootstrap
    for key in values:
        if key.endswith("replication.factor"):
            values[key] = clusters[source if key.startswith("offset-syncs") else target].replicas
    return values


def lengths(cluster: Cluster, topic: str) -> dict[int, int]:
    starts = cluster.starts(topic)
    return {partition: end - starts[partition] for partition, end in cluster.ends(topic).items()}


class Journey:
    def __init__(self, sandbox: Sandbox, clusters: dict[str, Cluster], application: Application) -> None:
        self._sandbox, self._clusters, self._application = sandbox, clusters, application
        self.settings = {"orders": {"retention.ms": "86400000"}, "customers": {"cleanup.policy": "compact"}}

    def move(self, source_name: str, target_name: str) -> None:
        sandbox, application = self._sandbox, self._application
        source, target, name = self._clusters[source_name], self._clusters[target_name], f"mirror-to-{target_name}"
        self._shift_offsets(source)
        file = sandbox.properties(name, properties(self._clusters, source_name, target_name))
        mirror = sandbox.start(name, java("mirror", "org.apache.kafka.connect.mirror.MirrorMaker", file))

        # The group's offsets come last, so the topics are there by then. An offset of 0 would prove nothing.
        application.run_until(
            f"the group's offsets on {target_name}",
            lambda: sum(offset > 0 for offset in target.committed(GROUP, "orders").values()) == PARTITIONS["orders"],
        )
        self._check_settings(source, target)

        application.stop_consumer()
        application.start_consumer(target, without_offset="error")
        application.run_for(30)

        application.stop_producer()
        application.run_until(
            f"the last messages on {target_name}",
            lambda: all(lengths(target, topic) == lengths(source, topic) for topic in PARTITIONS),
        )
        sandbox.stop(mirror)
        for topic in PARTITIONS:
            expect(f"the copy of {topic} on {target_name}", target.read(topic), source.read(topic))
        application.start_producer(target)
        application.run_for(30)

    def _shift_offsets(self, source: Cluster) -> None:
        """Deletes some messages that have been read, so that an offset which is copied untranslated skips others."""
        self._application.run_until(
            "the consumer to commit 20 messages of each partition",
            lambda: sum(offset >= 20 for offset in source.committed(GROUP, "orders").values()) == PARTITIONS["orders"],
        )
        cuts = [TopicPartition("orders", *place) for place in source.committed(GROUP, "orders").items()]
        for answer in source.admin.delete_records(cuts).values():
            answer.result()

    def _check_settings(self, source: Cluster, target: Cluster) -> None:
        for topic, wanted in self.settings.items():
            expect(f"the partitions of {topic}", target.partitions(topic), PARTITIONS[topic])
            expect(f"the settings of {topic}", target.settings(topic, wanted), wanted)
        orders = self.settings["orders"]
        orders["retention.ms"] = str(2 * int(orders["retention.ms"]))
        change = ConfigEntry("retention.ms", orders["retention.ms"], incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource(ResourceType.TOPIC, "orders", incremental_configs=[change])
        source.admin.incremental_alter_configs([resource])[resource].result()
        self._application.run_until("a changed setting to follow", lambda: target.settings("orders", orders) == orders)


def clear(sandbox: Sandbox, cluster: Cluster) -> None:
    cluster.admin.delete_consumer_groups([GROUP])[GROUP].result()
    for answer in cluster.admin.delete_topics(list(PARTITIONS)).values():
        answer.result()
    sandbox.wait_until("the old topics to go", lambda: not any(map(cluster.partitions, PARTITIONS)))


def check(sandbox: Sandbox, cluster: Cluster) -> str:
    kafka, application = Kafka(sandbox), Application(sandbox)
    journey = Journey(sandbox, {"kafka": kafka, "tidelog": cluster}, application)
    for topic, partitions in PARTITIONS.items():
        kafka.create(topic, partitions, journey.settings[topic])
    kafka.publish("customers", [Record(f"customer-{n}", f"name {n}" if n % 4 else None) for n in range(20)])
    application.start_producer(kafka)
    application.start_consumer(kafka, without_offset="earliest")
    try:
        journey.move("kafka", "tidelog")
        clear(sandbox, kafka)
        journey.move("tidelog", "kafka")
        application.stop_producer()
        application.run_until("the consumer to finish", lambda: kafka.has_consumed(GROUP, "orders"))
    finally:
        application.stop_consumer()
    expect(
        "messages that were missed, or read and never published", application.confirmed ^ set(application.read), set()
    )
    again = len(application.read) - len(application.confirmed)
    return f"{len(application.confirmed)} messages there and back, none missed, {again} read again"
