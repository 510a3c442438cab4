"""Reads a topic as a member of a group, at least once, with nothing but stubs generated from the .proto files.

Generate the stubs as publish_and_fetch.py says, and start as many of these as you like:

    PYTHONPATH=stubs python examples/python/group_member.py --server 127.0.0.1:7650 --group billing --topic orders
"""

import argparse
import queue
import sys
from collections.abc import Iterator

import grpc
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1 import groups_pb2_grpc, messages_pb2

HEARTBEAT_SECONDS = 1


def handle(message: messages_pb2.StoredMessage) -> None:
    print(f"partition {message.partition} offset {message.offset}: {message.body.decode(errors='replace')}", flush=True)


def with_heartbeats(requests: queue.Queue[groups.JoinRequest]) -> Iterator[groups.JoinRequest]:
    """gRPC runs this on a thread of its own, so the heartbeats go on while `handle` works."""
    while True:
        try:
            yield requests.get(timeout=HEARTBEAT_SECONDS)
        except queue.Empty:
            yield groups.JoinRequest(heartbeat=groups.Heartbeat())


def be_a_member(channel: grpc.Channel, group: str, topic: str, count: int) -> None:
    """Handles messages until there have been `count`, and leaves."""
    requests: queue.Queue[groups.JoinRequest] = queue.Queue()
    requests.put(groups.JoinRequest(hello=groups.Hello(group=group, topics=[topic])))
    requests.put(groups.JoinRequest(poll=groups.Poll()))
    for event in groups_pb2_grpc.GroupsStub(channel).Join(with_heartbeats(requests)):
        if event.HasField("assignment"):
            # All that came before is handled and committed, so whatever this takes away can go at once.
            requests.put(groups.JoinRequest(accept=groups.Accept(assignment=event.assignment.number)))
        elif event.HasField("missed"):
            print(f"retention has removed {event.missed.count} unread messages", file=sys.stderr)
        elif event.HasField("messages"):
            for message in event.messages.messages:
                handle(message)
                count -= 1
            requests.put(groups.JoinRequest(commit=groups.Commit(offsets=[event.messages.next_offset])))
            requests.put(
                groups.JoinRequest(poll=groups.Poll()) if count > 0 else groups.JoinRequest(leave=groups.Leave())
            )


def main() -> None:
    parser = argparse.ArgumentParser(description="Reads a topic as a member of a group.")
    parser.add_argument("--server", default="127.0.0.1:7650", help="any broker, as HOST:PORT")
    parser.add_argument("--group", default="billing")
    parser.add_argument("--topic", default="orders")
    parser.add_argument("--count", type=int, default=sys.maxsize, help="leave after at least this many messages")
    arguments = parser.parse_args()

    with grpc.insecure_channel(arguments.server) as channel:
        try:
            be_a_member(channel, arguments.group, arguments.topic, arguments.count)
        except grpc.RpcError as error:
            sys.exit(f"error: {error.details()}")


if __name__ == "__main__":
    main()
