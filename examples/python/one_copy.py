"""Sends orders by Kafka's protocol, and reads them as a Kafka group, as a share group and as an SQS queue.

The three readers work on one stored copy, so the topic is no larger afterwards. With `tidelog dev` running:

    pip install boto3 confluent-kafka
    python examples/python/one_copy.py
"""

import argparse
import json
import secrets
import sys
import time
import urllib.request
from collections.abc import Callable
from contextlib import closing
from typing import Any

import boto3
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, ShareConsumer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic, ResourceType

TIMEOUT_SECONDS = 60
ORDERS = 1000


def create_topic(bootstrap: str, topic: str, share_group: str) -> None:
    """A share group starts at the latest message, unless it has this setting."""
    admin = AdminClient({"bootstrap.servers": bootstrap})
    admin.create_topics([NewTopic(topic, num_partitions=1)])[topic].result()
    start = ConfigEntry("share.auto.offset.reset", "earliest", incremental_operation=AlterConfigOpType.SET)
    group = ConfigResource(ResourceType.GROUP, share_group, incremental_configs=[start])
    admin.incremental_alter_configs([group])[group].result()


def check_delivery(error: KafkaError | None, _message: Message) -> None:
    if error is not None:
        raise KafkaException(error)


def send(bootstrap: str, topic: str, orders: list[str]) -> None:
    producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True})
    for order in orders:
        producer.produce(topic, value=order, on_delivery=check_delivery)
    if producer.flush(TIMEOUT_SECONDS):
        sys.exit(f"error: {bootstrap} has not confirmed every message")


def body(message: Message) -> str:
    if error := message.error():
        raise KafkaException(error)
    return (message.value() or b"").decode()


def read_all(reader: str, orders: list[str], poll: Callable[[], list[str]]) -> None:
    missing, deadline = set(orders), time.monotonic() + TIMEOUT_SECONDS
    while missing:
        if time.monotonic() > deadline:
            sys.exit(f"error: {reader} lacks {len(missing)} orders")
        missing.difference_update(poll())
    print(f"{reader} has read all {len(orders)} orders")


def read_as_group(bootstrap: str, topic: str, group: str, orders: list[str]) -> None:
    settings = {"bootstrap.servers": bootstrap, "group.id": group, "auto.offset.reset": "earliest"}
    with closing(Consumer(settings)) as consumer:
        consumer.subscribe([topic])
        read_all(f"the Kafka group {group}", orders, lambda: [body(it) for it in consumer.consume(100, 1)])


def read_as_share_group(bootstrap: str, topic: str, group: str, orders: list[str]) -> None:
    """Each poll acknowledges the messages of the one before, and the commit does so for the last."""
    with closing(ShareConsumer({"bootstrap.servers": bootstrap, "group.id": group})) as consumer:
        consumer.subscribe([topic])
        read_all(f"the share group {group}", orders, lambda: [body(it) for it in consumer.poll(1)])
        for error in filter(None, consumer.commit_sync().values()):
            raise error


def receive_and_delete(sqs: Any, url: str) -> list[str]:
    messages = sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10, WaitTimeSeconds=1).get("Messages", [])
    if messages:
        entries = [{"Id": it["MessageId"], "ReceiptHandle": it["ReceiptHandle"]} for it in messages]
        sqs.delete_message_batch(QueueUrl=url, Entries=entries)
    return [it["Body"] for it in messages]


def stored_bytes(endpoint: str, topic: str) -> int:
    with urllib.request.urlopen(f"{endpoint}/v1/topics/{topic}") as answer:
        return sum(it["bookie_bytes"] + it["tiered_bytes"] for it in json.load(answer)["partitions"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Reads one stored copy in three ways.")
    parser.add_argument("--server", default="127.0.0.1:7650", metavar="HOST:PORT")
    parser.add_argument("--bootstrap", default="127.0.0.1:9092", metavar="HOST:PORT")
    parser.add_argument("--topic", default="one-copy", help="a topic that does not exist yet")
    arguments = parser.parse_args()
    endpoint, bootstrap, topic = f"http://{arguments.server}", arguments.bootstrap, arguments.topic
    sqs = boto3.client(
        "sqs", endpoint_url=endpoint, region_name="us-east-1", aws_access_key_id="any", aws_secret_access_key="any"
    )
    orders = [f"order {number:04} {secrets.token_hex(500)}"[:1000] for number in range(ORDERS)]
    try:
        create_topic(bootstrap, topic, "mail")
        # A queue with a topic's name gets all that is published to that topic from now on.
        url = sqs.create_queue(QueueName=topic)["QueueUrl"]
        send(bootstrap, topic, orders)
        print(f"sent {len(orders)} orders with {sum(map(len, orders))} bytes")
        print(f"the topic holds {stored_bytes(endpoint, topic)} bytes")
        read_as_group(bootstrap, topic, "billing", orders)
        read_as_share_group(bootstrap, topic, "mail", orders)
        read_all(f"the SQS queue {topic}", orders, lambda: receive_and_delete(sqs, url))
        print(f"the topic holds {stored_bytes(endpoint, topic)} bytes")
    except KafkaException as error:
        sys.exit(f"error: {error.args[0].str()}")


if __name__ == "__main__":
    main()
