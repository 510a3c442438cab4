"""Publishes three messages and fetches them back, with nothing but stubs generated from the .proto files.

From the repository's root, with a broker running:

    pip install ./python
    python examples/python/publish_and_fetch.py --server 127.0.0.1:7650
"""

import argparse
import sys
import uuid

import grpc
from tidelog.v1 import messages_pb2, messages_pb2_grpc, topics_pb2, topics_pb2_grpc

TIMEOUT_SECONDS = 30


def ensure_topic(channel: grpc.Channel, topic: str) -> None:
    """Creates the topic, unless it exists, with whatever settings."""
    try:
        request = topics_pb2.CreateTopicRequest(name=topic)
        topics_pb2_grpc.TopicsStub(channel).CreateTopic(request, timeout=TIMEOUT_SECONDS)
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.ALREADY_EXISTS:
            raise


def publish(channel: grpc.Channel, topic: str, key: bytes, bodies: list[bytes]) -> list[messages_pb2.PublishResult]:
    """Returns once a majority of bookies has the messages on disk. One key means one partition, and so one order."""
    # With ids, sending this same request again would store nothing twice.
    messages = [messages_pb2.Message(key=key, body=body, id=str(uuid.uuid4())) for body in bodies]
    request = messages_pb2.PublishRequest(topic=topic, messages=messages)
    return list(messages_pb2_grpc.MessagesStub(channel).Publish(request, timeout=TIMEOUT_SECONDS).results)


def fetch(channel: grpc.Channel, topic: str, partition: int, offset: int) -> list[messages_pb2.StoredMessage]:
    """Returns up to 100 messages from the offset on."""
    request = messages_pb2.FetchRequest(topic=topic, partition=partition, offset=offset)
    return list(messages_pb2_grpc.MessagesStub(channel).Fetch(request, timeout=TIMEOUT_SECONDS).messages)


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes three messages and fetches them back.")
    parser.add_argument("--server", default="127.0.0.1:7650", help="any broker, as HOST:PORT")
    parser.add_argument("--topic", default="orders")
    arguments = parser.parse_args()

    with grpc.insecure_channel(arguments.server) as channel:
        try:
            ensure_topic(channel, arguments.topic)
            first = publish(channel, arguments.topic, b"order-7", [b"placed", b"paid", b"shipped"])[0]
            messages = fetch(channel, arguments.topic, first.partition, first.offset)
        except grpc.RpcError as error:
            sys.exit(f"error: {error.details()}")
    for message in messages:
        key, body = message.key.decode(errors="replace"), message.body.decode(errors="replace")
        print(f"partition {message.partition} offset {message.offset}: {key} {body}")


if __name__ == "__main__":
    main()
