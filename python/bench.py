"""Publishes with this package and with confluent-kafka to one cluster, in turns, and prints the ratio of their rates.

    python bench.py SERVER KAFKA_BOOTSTRAP [MESSAGES]

Both are idempotent and wait for a majority, and both learn of a failure. confluent-kafka calls back only for those.
"""

import statistics
import sys
import time
import uuid
from collections.abc import Callable

import confluent_kafka
import tidelog

ROUNDS = 5
PARTITIONS = 3


def with_tidelog(topic: str, body: bytes, keys: list[bytes | None]) -> float:
    with client.producer(topic) as producer:
        producer.send(body).result()
        began = time.perf_counter()
        for key in keys:
            producer.send(body, key)
    return time.perf_counter() - began


def with_confluent(topic: str, body: bytes, keys: list[bytes | None]) -> float:
    failures: list[object] = []
    settings = {"bootstrap.servers": bootstrap, "enable.idempotence": True, "delivery.report.only.error": True}
    producer = confluent_kafka.Producer({**settings, "on_delivery": lambda error, _: failures.append(error)})
    producer.produce(topic, body)
    producer.flush()
    began = time.perf_counter()
    for key in keys:
        while True:
            try:
                producer.produce(topic, body, key)
                break
            except BufferError:
                producer.poll(0.001)
    if producer.flush() or failures:
        sys.exit(f"confluent-kafka has failed: {failures[:1]}")
    return time.perf_counter() - began


def rate(publish: Callable[[str, bytes, list[bytes | None]], float], size: int, keys: list[bytes | None]) -> float:
    topic = client.create_topic(f"bench-{uuid.uuid4()}", partitions=PARTITIONS).name
    seconds = publish(topic, bytes(size), keys)
    stored = sum(partition.end for partition in client.topic(topic).partitions)
    client.delete_topic(topic, erase=True)
    if stored != len(keys) + 1:
        sys.exit(f"{stored} messages are stored, and not {len(keys) + 1}")
    return len(keys) / seconds


if len(sys.argv) not in (3, 4):
    sys.exit(__doc__)
client, bootstrap, count = tidelog.connect(sys.argv[1]), sys.argv[2], int((sys.argv[3:] or ["300000"])[0])
for size, distinct in ((1024, 0), (1024, 1000), (1024, count), (100, 0)):
    keys = [f"order-{number % distinct}".encode() if distinct else None for number in range(count)]
    rounds = [(rate(with_tidelog, size, keys), rate(with_confluent, size, keys)) for _ in range(ROUNDS)]
    ours, theirs = (statistics.median(rates) for rates in zip(*rounds, strict=True))
    print(
        f"{size} bytes, {distinct} keys: tidelog {ours:,.0f} msg/s, confluent-kafka {theirs:,.0f}: {ours / theirs:.2f}"
    )
