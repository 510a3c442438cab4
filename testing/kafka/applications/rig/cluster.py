"""Starts a cluster, and feeds and inspects it with a client that is none of the applications'."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec, ResourceType

from .checks import Failure, expect
from .java import KAFKA
from .sandbox import PATIENCE, Sandbox


@dataclass
class Record:
    key: str
    value: str | None
    # In Unix milliseconds. 0 publishes it with the present time.
    timestamp: int = 0
    partition: int = -1
    headers: dict[str, Any] = field(default_factory=dict)


class Cluster:
    def __init__(self, sandbox: Sandbox, name: str, ports: list[int]) -> None:
        self.sandbox = sandbox
        self.brokers = [f"{sandbox.host}:{port}" for port in ports]
        self.bootstrap = self.brokers[0]
        self.replicas = len(ports)
        for port in ports:
            sandbox.wait_for_port(name, port)
        # With a logger, the library keeps off standard error.
        logger = logging.getLogger(f"{sandbox.host} {name}")
        logger.addHandler(logging.FileHandler(sandbox.log("client")))
        self.client_settings: dict[str, Any] = {"bootstrap.servers": self.bootstrap, "logger": logger}
        self.admin = AdminClient(self.client_settings)
        sandbox.wait_until("every broker", lambda: len(self.admin.list_topics(timeout=PATIENCE).brokers) == len(ports))

    def create(self, topic: str, partitions: int, settings: Mapping[str, str] | None = None) -> None:
        new = NewTopic(topic, partitions, self.replicas, config=dict(settings or {}))
        self.admin.create_topics([new])[topic].result()
        self.sandbox.wait_until(f"the topic {topic}", lambda: self.partitions(topic) == partitions)

    def partitions(self, topic: str) -> int:
        """0 if there is no such topic. It asks for all topics, which creates none."""
        found = self.admin.list_topics(timeout=PATIENCE).topics.get(topic)
        return len(found.partitions) if found else 0

    def settings(self, topic: str, names: Iterable[str]) -> dict[str, str]:
        [answer] = self.admin.describe_configs([ConfigResource(ResourceType.TOPIC, topic)]).values()
        return {name: answer.result()[name].value for name in names}

    def starts(self, topic: str) -> dict[int, int]:
        return self._offsets(topic, OffsetSpec.earliest())

    def ends(self, topic: str) -> dict[int, int]:
        return self._offsets(topic, OffsetSpec.latest())

    def _offsets(self, topic: str, which: OffsetSpec) -> dict[int, int]:
        asked = {TopicPartition(topic, partition): which for partition in range(self.partitions(topic))}
        answers = self.admin.list_offsets(asked) if asked else {}
        return {place.partition: answer.result().offset for place, answer in answers.items()}

    def committed(self, group: str, topic: str) -> dict[int, int]:
        places = [TopicPartition(topic, partition) for partition in range(self.partitions(topic))]
        if not places:
            return {}
        # A consumer that never joins. librdkafka's admin call for this has crashed while a new Kafka had no coordinator.
        with Consumer(self.client_settings | {"group.id": group, "enable.auto.commit": False}) as consumer:
            return {
                place.partition: place.offset for place in consumer.committed(places, PATIENCE) if place.offset >= 0
            }

    def has_consumed(self, group: str, topic: str) -> bool:
        """Whether the topic has messages, and the group has committed them all."""
        committed, ends = self.committed(group, topic), self.ends(topic)
        return any(ends.values()) and all(committed.get(partition, 0) == end for partition, end in ends.items())

    def publish(self, topic: str, records: Iterable[Record]) -> None:
        producer = Producer(self.client_settings | {"enable.idempotence": True, "partitioner": "murmur2_random"})
        outcomes: list[KafkaError | None] = []
        for record in records:
            producer.produce(
                topic,
                key=record.key,
                value=record.value,
                timestamp=record.timestamp,
                partition=record.partition,
                on_delivery=lambda error, _: outcomes.append(error),
            )
        expect(f"publishes to {topic} without an answer", producer.flush(PATIENCE), 0)
        expect(f"errors of publishes to {topic}", [error for error in outcomes if error], [])

    def read(self, topic: str) -> list[Record]:
        """All that a topic holds, one partition after another."""
        unfinished = set(range(self.partitions(topic)))
        reader = {"group.id": "inspector", "enable.auto.commit": False, "enable.partition.eof": True}
        records = []
        with Consumer(self.client_settings | reader) as consumer:
            consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in unfinished])
            while unfinished:
                message: Any = consumer.poll(PATIENCE)
                if message is None:
                    raise Failure(f"waited {PATIENCE} s for the end of {topic}")
                if not message.error():
                    key, value = message.key().decode(), None if message.value() is None else message.value().decode()
                    headers = dict(message.headers() or [])
                    records.append(Record(key, value, message.timestamp()[1], message.partition(), headers))
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(message.error())
        return sorted(records, key=lambda record: record.partition)


def start_kafka(sandbox: Sandbox) -> Cluster:
    port = sandbox.port()
    name = f"kafka-{port}"
    # Tidelog creates no topic on first use either.
    arguments = [sandbox.host, str(port), str(port + 1), "auto.create.topics.enable=false"]
    sandbox.start(name, [KAFKA / "broker", sandbox.folder / name, *arguments])
    return Cluster(sandbox, name, [port])


def start_tidelog(binary: Path, sandbox: Sandbox) -> Cluster:
    port, store = sandbox.port(), sandbox.folder / "store"
    store.mkdir()
    listeners = ["--listen", f"{sandbox.host}:{sandbox.port()}", "--kafka-listen", f"{sandbox.host}:{port}"]
    storage = ["--data-dir", str(sandbox.folder / "tidelog"), "--store", store.as_uri()]
    sandbox.start("tidelog", [binary, "local", "--brokers", "3", *listeners, *storage])
    return Cluster(sandbox, "tidelog", [port, port + 1, port + 2])
