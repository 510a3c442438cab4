"""Works off a subscription, at least once, with nothing but stubs generated from the .proto files.

Generate the stubs as publish_and_fetch.py says, and start as many of these as you like:

    tidelog subscription create orders mail
    PYTHONPATH=stubs python examples/python/worker.py --server 127.0.0.1:7650 --topic orders --subscription mail
"""

import argparse
import queue
import sys

import grpc
from tidelog.v1 import messages_pb2, subscriptions_pb2_grpc
from tidelog.v1 import subscriptions_pb2 as subscriptions

# How many messages this worker holds at once. It must finish them all within the subscription's visibility timeout.
CREDIT = 10


def handle(message: messages_pb2.StoredMessage) -> None:
    address = message.body.decode()
    if "@" not in address:
        raise ValueError("not an address")
    print(f"mailed {address}", flush=True)


def attempt(delivery: subscriptions.Delivery) -> subscriptions.Settlement:
    """After a nack the message comes again, until it is out of attempts and becomes a dead letter."""
    try:
        handle(delivery.message)
    except ValueError as error:
        print(f"attempt {delivery.attempt} has failed: {error}", flush=True)
        return subscriptions.Settlement(
            action=subscriptions.ACTION_NACK, receipts=[delivery.receipt], reason=str(error)
        )
    return subscriptions.Settlement(action=subscriptions.ACTION_ACK, receipts=[delivery.receipt])


def work(channel: grpc.Channel, topic: str, subscription: str, count: int) -> None:
    """Handles `count` deliveries, and waits until their settlements are durable."""
    requests: queue.Queue[subscriptions.WorkRequest | None] = queue.Queue()
    opening = subscriptions.Open(topic=topic, subscription=subscription, credit=subscriptions.Credit(messages=CREDIT))
    requests.put(subscriptions.WorkRequest(open=opening))
    for event in subscriptions_pb2_grpc.SubscriptionsStub(channel).Work(iter(requests.get, None)):
        for delivery in event.received.deliveries[:count]:
            requests.put(subscriptions.WorkRequest(settle=attempt(delivery)))
            count -= 1
        if count == 0:
            # The broker answers what it has been sent, ends the stream, and gives the rest to other workers.
            requests.put(None)


def main() -> None:
    parser = argparse.ArgumentParser(description="Works off a subscription.")
    parser.add_argument("--server", default="127.0.0.1:7650", help="any broker, as HOST:PORT")
    parser.add_argument("--topic", default="orders")
    parser.add_argument("--subscription", default="mail")
    parser.add_argument("--count", type=int, default=sys.maxsize, help="stop after this many deliveries")
    arguments = parser.parse_args()

    with grpc.insecure_channel(arguments.server) as channel:
        try:
            work(channel, arguments.topic, arguments.subscription, arguments.count)
        except grpc.RpcError as error:
            sys.exit(f"error: {error.details()}")


if __name__ == "__main__":
    main()
