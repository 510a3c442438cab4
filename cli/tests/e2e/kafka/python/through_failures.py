"""An idempotent producer and a group of three, which go on until standard input ends.

Each partition's messages are its offsets, so a loss, a repeat or a swap shows at the message where it happens.
"""

import select
import sys

from common import PATIENCE, chosen, until
from confluent_kafka import Producer, TopicPartition
from with_confluent import BASE, Member, settle

PARTITIONS = range(6)
UNCONFIRMED = 3000
STEP = 20


def run():
    members = [Member() for _ in range(3)]
    settle(members, [2, 2, 2])
    for member in members:
        member.revoked.clear()
    producer = Producer({**BASE, "enable.idempotence": True})
    sent, confirmed, read, reported = 0, [0 for _ in PARTITIONS], [0 for _ in PARTITIONS], 0

    def count(counts, message):
        expected = counts[message.partition()]
        assert (message.offset(), int(message.value())) == (expected, expected), (message.partition(), expected)
        counts[message.partition()] += 1

    def on_delivery(error, message):
        assert error is None, error
        count(confirmed, message)

    def consume():
        for member in members:
            for message in member.consumer.consume(10_000, 0.001):
                assert not message.error(), message.error()
                count(read, message)
            assert not member.revoked, "the group has rebalanced"
        return min(read)

    while not select.select([sys.stdin], [], [], 0)[0]:
        if len(producer) < UNCONFIRMED:
            for partition in PARTITIONS:
                producer.produce("orders", str(sent), partition=partition, on_delivery=on_delivery)
            sent += 1
        producer.poll(0)
        if consume() > reported:
            reported = sent + STEP
            print(reported)

    assert producer.flush(PATIENCE) == 0 and min(confirmed) == sent
    until("the group to read it all", lambda: consume() == sent)
    # A member that has heard of another's leaving leaves before it commits, and so in vain.
    partitions = [TopicPartition("orders", partition) for partition in PARTITIONS]
    until("its commits", lambda: all(it.offset == sent for it in members[0].consumer.committed(partitions)))
    for member in members:
        member.consumer.close()
    print(sent)


if __name__ == "__main__":
    chosen(globals())()
