"""Publishes to `orders` until its input ends, beside a consumer, a worker and a pipeline of transactions.

It prints what its producers were told and what the topic holds, for the checker. Of the readers it is the judge itself.
"""

import itertools
import json
import os
import queue
import struct
import sys
import threading
import traceback

import tidelog
from common import wait_until

client = tidelog.connect()
is_over = threading.Event()
consumed, worked = [], set()


def report(word, *facts):
    sys.stdout.write(f"{word}{json.dumps(facts)}\n")
    sys.stdout.flush()


def body_of(writer, number):
    """As `testing/checker/src/tag.rs` has it."""
    filling = ((writer << 32 | number) + 1) * 0x9E3779B97F4A7C15 % 2**64
    return struct.pack(">IIIQ", writer, number, 20, (filling << 23 | filling >> 41) % 2**64)


def write(writer):
    """Even writers have keys."""
    sent = queue.SimpleQueue()

    def observe():
        for number, delivery in enumerate(iter(sent.get, None)):
            try:
                report("confirmed", writer, number, *delivery.result()[:2])
            except tidelog.TidelogError as error:
                report("failed", writer, number, error.code)

    observer = start(observe)
    with client.producer("orders") as producer:
        for number in itertools.takewhile(lambda _: not is_over.wait(0.02), itertools.count()):
            sent.put(producer.send(body_of(writer, number), None if writer % 2 else f"key-{number % 11}"))
            counts[writer] += 1
    sent.put(None)
    observer.join()


def consume():
    for message in consumer:
        consumed.append((message.partition, message.offset, message.body))
        report("consumed")


def work(job):
    worked.add(job.body)
    report("worked")


def copy():
    for batch in copier.batches():
        try:
            with client.transaction() as transaction:
                transaction.ack(*batch)
                for message in batch:
                    transaction.publish("copies", message.body, partition=message.partition)
        except (tidelog.Aborted, tidelog.Unavailable):
            continue
        for _ in batch:
            report("copied")


def start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments)
    thread.start()
    return thread


def fetch_all(topic):
    for partition in client.topic(topic).partitions:
        offset = 0
        while offset < (fetched := client.fetch(topic, partition.partition, offset, most=10_000)).next_offset:
            yield from fetched.messages
            offset = fetched.next_offset


def give_up(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


threading.excepthook = give_up
sys.excepthook = lambda kind, error, trace: (traceback.print_exception(error), os._exit(1))
client.create_topic("copies", partitions=4)
client.create_subscription("orders", "mail", visibility_timeout=5, max_attempts=0)
consumer, copier = client.consumer("orders", "billing", session_timeout=60), client.consumer("orders", "copier")
worker, counts = client.worker("orders", "mail", concurrency=2, prefetch=50), [0, 0]
writers = [start(write, writer) for writer in range(2)]
readers = [start(consume), start(worker.run, work), start(copy)]

sys.stdin.read()
is_over.set()
for thread in writers:
    thread.join()
stored = [(it.partition, it.offset, it.body) for it in fetch_all("orders")]
for count in counts:
    report("sent", count)
for partition, offset, body in stored:
    report("fetched", partition, offset, list(body))

wait_until(lambda: all(it.lag == 0 for group in ("billing", "copier") for it in client.group(group).partitions))
wait_until(lambda: client.subscription("orders", "mail").counts.backlog == 0)
wait_until(lambda: not any(it.HasField("holdup") for it in client.topic("copies").partitions))
for reader in (consumer, worker, copier):
    reader.stop()
for thread in readers:
    thread.join()
assert sorted(consumed, key=lambda it: it[0]) == stored, "the member has missed or repeated a message"
assert worked == {body for *_, body in stored}, "the worker has missed a message"
assert [it.body for it in fetch_all("copies")] == [body for *_, body in stored], "the copies are not exactly once"
client.close()
