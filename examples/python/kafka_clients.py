"""Publishes three messages with a stock Kafka client, and reads them as a member of a group.

With `tidelog dev` running:

    pip install confluent-kafka
    python examples/python/kafka_clients.py --bootstrap 127.0.0.1:9092
"""

import argparse
import sys

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer

TIMEOUT_SECONDS = 30
BODIES = ("placed", "paid", "shipped")


def check_delivery(error: KafkaError | None, _message: Message) -> None:
    if error is not None:
        raise KafkaException(error)


def publish(bootstrap: str, topic: str) -> None:
    """Idempotence waits for a flushed majority, and stores a message once however often it is sent."""
    # With this partitioner, a key goes where REST and gRPC would put it.
    producer = Producer({"bootstrap.servers": bootstrap, "enable.idempotence": True, "partitioner": "murmur2_random"})
    for body in BODIES:
        producer.produce(topic, key="order-7", value=body, on_delivery=check_delivery)
    if producer.flush(TIMEOUT_SECONDS):
        sys.exit(f"error: {bootstrap} has not confirmed every message")


def consume(bootstrap: str, topic: str, group: str) -> None:
    """Commits each message after it has been handled, so a crash repeats one at most and loses none."""
    consumer = Consumer(
        {
            "bootstrap.servers": bootstrap,
            "group.id": group,
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
        }
    )
    try:
        consumer.subscribe([topic])
        for _ in BODIES:
            message = consumer.poll(TIMEOUT_SECONDS)
            if message is None:
                sys.exit("error: no message has arrived")
            if error := message.error():
                raise KafkaException(error)
            print(f"partition {message.partition()} offset {message.offset()}: {(message.value() or b'').decode()}")
            consumer.commit(message=message, asynchronous=False)
    finally:
        consumer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes three messages over Kafka's protocol, and reads them.")
    parser.add_argument("--bootstrap", default="127.0.0.1:9092", metavar="HOST:PORT")
    parser.add_argument("--topic", default="orders")
    parser.add_argument("--group", default="billing")
    arguments = parser.parse_args()
    try:
        publish(arguments.bootstrap, arguments.topic)
        consume(arguments.bootstrap, arguments.topic, arguments.group)
    except KafkaException as error:
        sys.exit(f"error: {error.args[0].str()}")


if __name__ == "__main__":
    main()
