"""Drives aiokafka. Arguments: BOOTSTRAP TOPIC GROUP REPLICAS."""

import asyncio
import itertools
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, ConsumerRebalanceListener, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.errors import KafkaError, for_code
from ledger import Ledger, has_input_ended, message, say


class Announcer(ConsumerRebalanceListener):  # type: ignore[misc]
    def on_partitions_assigned(self, assigned: set[Any]) -> None:
        if assigned:
            say("assigned")

    def on_partitions_revoked(self, revoked: set[Any]) -> None:
        pass


@asynccontextmanager
async def admin_client(brokers: list[str]) -> AsyncIterator[Any]:
    admin = AIOKafkaAdminClient(bootstrap_servers=brokers)
    try:
        await admin.start()
        yield admin
    finally:
        await admin.close()


def check(code: int) -> None:
    """The admin client leaves the codes in an answer to its caller."""
    if code:
        raise for_code(code)


async def publish(brokers: list[str], topic: str, ledger: Ledger) -> None:
    async with AIOKafkaProducer(bootstrap_servers=brokers) as producer:
        for key, body in map(message, itertools.count()):
            if has_input_ended():
                break
            try:
                place = await producer.send_and_wait(topic, key=key, value=body)
                ledger.confirmed(place.partition, place.offset, body)
            except KafkaError as error:
                ledger.failed(body, error)
            await asyncio.sleep(0.1)


async def main(bootstrap: str, topic: str, group: str, replicas: str) -> None:
    brokers = bootstrap.split(",")
    async with admin_client(brokers) as admin:
        answer = await admin.create_topics([NewTopic(topic, 3, int(replicas))])
        check(answer.topic_errors[0][1])

    ledger = Ledger()
    consumer = AIOKafkaConsumer(bootstrap_servers=brokers, group_id=group, auto_offset_reset="earliest")
    consumer.subscribe([topic], listener=Announcer())
    async with consumer, asyncio.TaskGroup() as tasks:
        publishing = tasks.create_task(publish(brokers, topic, ledger))
        while not (publishing.done() and ledger.has_read_all()):
            for records in (await consumer.getmany(timeout_ms=100)).values():
                for record in records:
                    ledger.read(record.partition, record.offset, record.value)

    async with admin_client(brokers) as admin:
        [description] = await admin.describe_topics([topic])
        check(description["error_code"])
        offsets = await admin.list_consumer_group_offsets(group)
    for partition in description["partitions"]:
        entry = offsets.get(TopicPartition(topic, partition["partition"]))
        say("committed", partition["partition"], entry.offset if entry else -1)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
