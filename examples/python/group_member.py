"""Reads a topic as a member of a group, at least once, with the package of `python/`. Start as many as you like:

python examples/python/group_member.py --server 127.0.0.1:7650 --group billing --topic orders
"""

import argparse

import tidelog

parser = argparse.ArgumentParser(description="Reads a topic as a member of a group.")
parser.add_argument("--server", default="127.0.0.1:7650", help="any brokers, as HOST:PORT,...")
parser.add_argument("--group", default="billing")
parser.add_argument("--topic", default="orders")
parser.add_argument("--count", type=int, help="leave after this many messages")
arguments = parser.parse_args()

with tidelog.connect(arguments.server) as client, client.consumer(arguments.topic, arguments.group) as consumer:
    for count, message in enumerate(consumer, 1):
        print(f"partition {message.partition} offset {message.offset}: {message.text}", flush=True)
        if count == arguments.count:
            consumer.stop()
