"""Publishes payments so that each is stored once, however often it is sent, with nothing but generated stubs.

Install the stubs as publish_and_fetch.py says, and run this twice:

    python examples/python/publish_once.py --server 127.0.0.1:7650 --topic orders 17 18
"""

import argparse
import sys
import time

import grpc
from tidelog.v1 import messages_pb2, messages_pb2_grpc

ATTEMPT_SECONDS = 10
PAUSE_SECONDS = 0.2
# Well within the five minutes for which a partition remembers an id.
PATIENCE_SECONDS = 60
# After the first two, the message may have been stored. Its id is what makes another attempt safe.
PASSING = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.RESOURCE_EXHAUSTED)


def publish_once(channel: grpc.Channel, topic: str, message: messages_pb2.Message) -> messages_pb2.PublishResult:
    """Returns once a majority of bookies has the message on disk, from this attempt or from an earlier one."""
    request = messages_pb2.PublishRequest(topic=topic, messages=[message])
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            answer: messages_pb2.PublishResponse = messages_pb2_grpc.MessagesStub(channel).Publish(
                request, timeout=ATTEMPT_SECONDS
            )
            return answer.results[0]
        except grpc.RpcError as error:
            if error.code() not in PASSING or time.monotonic() > deadline:
                raise
            print(f"trying again: {error.details()}", file=sys.stderr)
        time.sleep(PAUSE_SECONDS)


def main() -> None:
    parser = argparse.ArgumentParser(description="Publishes payments so that each is stored once.")
    parser.add_argument("--server", default="127.0.0.1:7650", help="any broker, as HOST:PORT")
    parser.add_argument("--topic", default="orders")
    parser.add_argument("orders", nargs="+", help="the numbers of the orders that are paid")
    arguments = parser.parse_args()

    with grpc.insecure_channel(arguments.server) as channel:
        for order in arguments.orders:
            # The id names the event. A random one would be another after a restart of this program.
            message = messages_pb2.Message(id=f"order-{order}-paid", key=f"order-{order}".encode(), body=b"paid")
            try:
                result = publish_once(channel, arguments.topic, message)
            except grpc.RpcError as error:
                sys.exit(f"error: {error.details()}")
            print(f"order {order}: {'already' if result.duplicate else 'now'} at offset {result.offset}")


if __name__ == "__main__":
    main()
