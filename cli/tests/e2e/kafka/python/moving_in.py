"""An application of Kafka, with compaction, aborted transactions and deleted records in its history."""

import sys
import time

from common import KAFKA, PATIENCE, chosen
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    NewTopic,
    ScramCredentialInfo,
    ScramMechanism,
    UserScramCredentialUpsertion,
)

ADDRESS = {"bootstrap.servers": KAFKA}
PARTITIONS = [("orders", 0), ("orders", 1), ("prices", 0)]


def consumer_of(group):
    settings = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "enable.partition.eof": True}
    return Consumer({**ADDRESS, **settings, "group.id": group, "check.crcs": True})


def messages(consumer, partitions):
    """Up to the end of so many partitions."""
    deadline = time.monotonic() + PATIENCE
    while partitions > 0:
        assert time.monotonic() < deadline
        message = consumer.poll(0.2)
        if message is not None and message.error():
            assert message.error().code() == KafkaError._PARTITION_EOF, message.error()
            partitions -= 1
        elif message is not None:
            yield message


def line(it):
    return f"{it.topic()} {it.partition()} {it.offset()} {it.timestamp()} {it.key()} {it.value()} {it.headers()}"


def everything(partitions):
    consumer = consumer_of("nobody")
    consumer.assign([TopicPartition(topic, number, OFFSET_BEGINNING) for topic, number in partitions])
    found = list(messages(consumer, len(partitions)))
    consumer.close()
    return found


def transactor(name, codec):
    producer = Producer({**ADDRESS, "transactional.id": name, "compression.type": codec})
    producer.init_transactions(PATIENCE)
    return producer


def begin(producer, word, count):
    producer.begin_transaction()
    for number in range(count):
        producer.produce("orders", f"{word} {number}", partition=number % 2, headers={"type": "paid", "none": None})
    producer.flush(PATIENCE)


def make_history():
    admin = AdminClient(ADDRESS)
    compacted = {"cleanup.policy": "compact", "segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    topics = [NewTopic("orders", 2, 1), NewTopic("prices", 1, 1, config=compacted)]
    user = UserScramCredentialUpsertion("mirror", ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096), b"a secret")
    for change in [*admin.create_topics(topics).values(), *admin.alter_user_scram_credentials([user]).values()]:
        change.result(PATIENCE)
    first, second = transactor("first", "gzip"), transactor("second", "lz4")
    for turn in range(6):
        begin(first, "aborted" if turn % 2 else f"first {turn}", 30)
        begin(second, "aborted" if turn % 3 == 0 else f"second {turn}", 20)
        first.abort_transaction(PATIENCE) if turn % 2 else first.commit_transaction(PATIENCE)
        second.abort_transaction(PATIENCE) if turn % 3 == 0 else second.commit_transaction(PATIENCE)
    for deletion in admin.delete_records([TopicPartition("orders", 1, 7)]).values():
        deletion.result(PATIENCE)

    plain = Producer({**ADDRESS, "compression.type": "snappy"})
    for number in range(600):
        plain.produce("prices", None if number % 50 == 0 else str(number), key=str(number if number % 5 < 2 else 1))
    plain.flush(PATIENCE)
    time.sleep(0.3)
    # It begins another segment, so that the first can be compacted.
    plain.produce("prices", "last", key="last")
    plain.flush(PATIENCE)
    deadline = time.monotonic() + PATIENCE
    while len(everything(PARTITIONS[2:])) > 300:
        assert time.monotonic() < deadline


def go_on():
    """Leaves a transaction open until its input ends."""
    producer = transactor("first", "zstd")
    begin(producer, "later", 40)
    producer.commit_transaction(PATIENCE)
    begin(producer, "aborted", 10)
    print("open")
    sys.stdin.read()
    producer.abort_transaction(PATIENCE)


def consume(most):
    consumer = consumer_of("billing")
    consumer.subscribe(["orders", "prices"])
    for count, message in enumerate(messages(consumer, len(PARTITIONS)), 1):
        print(line(message))
        if count == most:
            break
    consumer.commit(asynchronous=False)
    consumer.close()


def consume_some():
    consume(111)


def consume_the_rest():
    consume(None)


def read_everything():
    print("\n".join(sorted(map(line, everything(PARTITIONS)))))


def show_bounds():
    consumer = consumer_of("nobody")
    print([consumer.get_watermark_offsets(TopicPartition(*it), PATIENCE) for it in PARTITIONS])


if __name__ == "__main__":
    chosen(globals())()
