"""Starts a cluster, and feeds and inspects it with a client that is none of the applications'."""

import json
import logging
import os
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec, ResourceType

from .checks import Failure, expect
from .java import KAFKA
from .sandbox import PATIENCE, Command, Process, Sandbox


@dataclass
class Record:
    key: str
    value: str | None
    # In Unix milliseconds. 0 publishes it with the present time.
    timestamp: int = 0
    partition: int = -1
    headers: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(message: Any) -> "Record":
        key, value = message.key().decode(), None if message.value() is None else message.value().decode()
        return Record(key, value, message.timestamp()[1], message.partition(), dict(message.headers() or []))


class Cluster(ABC):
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

    @abstractmethod
    def crash(self, broker: int) -> None:
        """Ends the broker at that place in `brokers` with kill -9, and starts it again."""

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

    def transactional_producer(self, name: str) -> Producer:
        producer = Producer(self.client_settings | {"transactional.id": name})
        producer.init_transactions(PATIENCE)
        return producer

    def reader(self, topic: str, settings: Mapping[str, object]) -> Consumer:
        """A consumer at the start of every partition."""
        consumer = Consumer(self.client_settings | {"group.id": "inspector", "enable.auto.commit": False, **settings})
        consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for number in range(self.partitions(topic))])
        return consumer

    def read(self, topic: str, isolation: str = "read_committed") -> list[Record]:
        """All that a topic holds, one partition after another."""
        unfinished = set(range(self.partitions(topic)))
        records = []
        # Only an empty answer shows the end, and a topic that grows gives none to a fetch that waits.
        settings = {"isolation.level": isolation, "enable.partition.eof": True, "fetch.wait.max.ms": 1}
        with self.reader(topic, settings) as consumer:
            while unfinished:
                message: Any = consumer.poll(PATIENCE)
                if message is None:
                    raise Failure(f"waited {PATIENCE} s for the end of {topic}")
                if not message.error():
                    records.append(Record.of(message))
                elif message.error().code() == KafkaError._PARTITION_EOF:
                    unfinished.discard(message.partition())
                else:
                    raise KafkaException(message.error())
        return sorted(records, key=lambda record: record.partition)


class Kafka(Cluster):
    def __init__(self, sandbox: Sandbox) -> None:
        self._port = port = sandbox.port()
        self._name = f"kafka-{port}"
        # Tidelog creates no topic on first use either.
        arguments = [sandbox.host, str(port), str(port + 1), "auto.create.topics.enable=false"]
        self._command: Command = [KAFKA / "broker", sandbox.folder / self._name, *arguments]
        self._process = sandbox.start(self._name, self._command)
        super().__init__(sandbox, self._name, [port])

    def crash(self, broker: int) -> None:
        self.sandbox.stop(self._process, signal.SIGKILL)
        self._process = self.sandbox.start(self._name, self._command)
        self.sandbox.wait_for_port(self._name, self._port)


class Tidelog(Cluster):
    def __init__(self, binary: Path, sandbox: Sandbox) -> None:
        port, store = sandbox.port(), sandbox.folder / "store"
        store.mkdir()
        listeners = ["--listen", f"{sandbox.host}:{sandbox.port()}", "--kafka-listen", f"{sandbox.host}:{port}"]
        storage = ["--data-dir", str(sandbox.folder / "tidelog"), "--store", store.as_uri()]
        sandbox.start("tidelog", [binary, "local", "--json", "--brokers", "3", *listeners, *storage])
        super().__init__(sandbox, "tidelog", [port, port + 1, port + 2])

        def printed() -> list[str]:
            return re.findall(r"^\{.*\}$", sandbox.log("tidelog").read_text(), re.MULTILINE)

        sandbox.wait_until("the list of nodes", printed)
        nodes = json.loads(printed()[0])["nodes"]
        self._binary = binary
        self._metadata = ",".join(node["address"] for node in nodes if node["role"] == "metadata")
        self._nodes = [node for node in nodes if node["role"] == "broker"]
        self._restarted: dict[int, Process] = {}

    def crash(self, broker: int) -> None:
        """It stays down until the cluster has missed it, so its partitions are taken over."""
        name, address = self._nodes[broker]["name"], self._nodes[broker]["address"]

        def is_up() -> bool:
            nodes = self._ask("cluster", "status")["nodes"]
            return any(node["address"] == address and node["state"] == "up" for node in nodes)

        if broker in self._restarted:
            self.sandbox.stop(self._restarted[broker], signal.SIGKILL)
        else:
            os.kill(self._nodes[broker]["pid"], signal.SIGKILL)
        self.sandbox.wait_until(f"the cluster to miss {name}", lambda: not is_up())
        flags = ["--metadata", self._metadata, "--listen", address, "--kafka-listen", self.brokers[broker]]
        self._restarted[broker] = self.sandbox.start(name, [self._binary, "broker", *flags])
        self.sandbox.wait_until(f"{name} to be back", is_up)

    def offload(self, topic: str) -> dict[int, int]:
        """Returns the offset up to which each partition is then in the bucket."""
        partitions = self._ask("topic", "offload", topic)["partitions"]
        return {partition["partition"]: partition["tiered_end"] for partition in partitions}

    def tiered_read_bytes(self) -> int:
        """What the brokers have read from the bucket since they started."""
        direct, total = build_opener(ProxyHandler({})), 0
        for node in self._nodes:
            with direct.open(f"http://{node['address']}/metrics", timeout=PATIENCE) as page:
                [count] = re.findall(rb"^tidelog_broker_tiered_read_bytes_total (\d+)$", page.read(), re.MULTILINE)
            total += int(count)
        return total

    def _ask(self, *words: str) -> Any:
        servers = ",".join(node["address"] for node in self._nodes)
        # `cluster status` ends with 1 while a node is down.
        command: Command = [self._binary, *words, "--json", "--server", servers]
        return json.loads(self.sandbox.run("commands", command, codes=(0, 1) if "status" in words else (0,)))
