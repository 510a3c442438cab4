"""Drives confluent-kafka, and so librdkafka. Arguments: BOOTSTRAP TOPIC GROUP REPLICAS [GROUP_PROTOCOL]."""

import itertools
import sys
import time
from functools import partial
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicCollection,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic
from ledger import Ledger, has_input_ended, message, say


def on_error(error: KafkaError) -> None:
    """The library recovers by itself from any error that it does not mark as fatal."""
    if error.fatal():
        raise KafkaException(error)
    print(error, file=sys.stderr)


def on_assign(_: Consumer, partitions: list[TopicPartition]) -> None:
    if partitions:
        say("assigned")


def on_delivery(ledger: Ledger, body: bytes, error: KafkaError | None, sent: Message) -> None:
    if error:
        ledger.failed(body, error)
    else:
        ledger.confirmed(sent.partition(), sent.offset(), body)


def consume_for_a_tick(consumer: Consumer, ledger: Ledger) -> None:
    end = time.monotonic() + 0.1
    while (left := end - time.monotonic()) > 0:
        if (received := consumer.poll(left)) is None:
            continue
        if error := received.error():
            on_error(error)
        else:
            ledger.read(received.partition(), received.offset(), received.value() or b"")


def print_offsets(admin: AdminClient, topic: str, group: str) -> None:
    description = admin.describe_topics(TopicCollection([topic]))[topic].result()
    listing = admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group].result()
    offsets = {}
    for entry in listing.topic_partitions:
        if entry.error:
            raise KafkaException(entry.error)
        offsets[entry.topic, entry.partition] = entry.offset
    for partition in description.partitions:
        say("committed", partition.id, offsets.get((topic, partition.id), -1))


def main(bootstrap: str, topic: str, group: str, replicas: str, protocol: str | None = None) -> None:
    common: dict[str, Any] = {"bootstrap.servers": bootstrap, "error_cb": on_error}
    admin = AdminClient(common)
    admin.create_topics([NewTopic(topic, 3, int(replicas))])[topic].result()

    membership = {"group.id": group, "auto.offset.reset": "earliest"}
    if protocol:
        membership["group.protocol"] = protocol
    consumer = Consumer(common | membership)
    consumer.subscribe([topic], on_assign=on_assign)

    ledger = Ledger()
    producer = Producer(common)
    for key, body in map(message, itertools.count()):
        if has_input_ended():
            break
        producer.produce(topic, key=key, value=body, on_delivery=partial(on_delivery, ledger, body))
        consume_for_a_tick(consumer, ledger)
        producer.poll(0)
    producer.flush()
    while not ledger.has_read_all():
        consume_for_a_tick(consumer, ledger)
    consumer.close()
    print_offsets(AdminClient(common), topic, group)


if __name__ == "__main__":
    main(*sys.argv[1:])
