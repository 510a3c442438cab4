"""aiokafka, with its default settings, which verify checksums."""

import asyncio
import contextlib

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from common import KAFKA, PATIENCE, chosen, create, rest


@contextlib.asynccontextmanager
async def administrator():
    admin = AIOKafkaAdminClient(bootstrap_servers=KAFKA)
    await admin.start()
    yield admin
    await admin.close()


async def every_codec_is_produced_and_consumed():
    create("orders")
    codecs, body = [None, "gzip", "snappy", "lz4", "zstd"], b"paid " * 20_000
    for offset, codec in enumerate(codecs):
        async with AIOKafkaProducer(bootstrap_servers=KAFKA, compression_type=codec, enable_idempotence=True) as it:
            stored = await it.send_and_wait("orders", body, str(codec).encode(), headers=[("by", b"a"), ("by", None)])
            assert stored.offset == offset
    read = rest("GET", "topics/orders/partitions/0/messages")["messages"]
    assert [(it["key"], it["body"].encode()) for it in read] == [(str(codec), body) for codec in codecs]

    async with AIOKafkaConsumer("orders", bootstrap_servers=KAFKA, auto_offset_reset="earliest") as consumer:
        for codec in codecs:
            it = await consumer.getone()
            assert (it.key.decode(), it.value, list(it.headers)) == (str(codec), body, [("by", b"a"), ("by", None)])


async def a_group_shares_partitions_and_is_administered():
    create("orders", partitions=4)
    async with AIOKafkaProducer(bootstrap_servers=KAFKA) as producer:
        for number in range(40):
            await producer.send("orders", str(number).encode(), partition=number % 4)

    read = []

    async def member():
        settings = {"bootstrap_servers": KAFKA, "group_id": "billing", "auto_offset_reset": "earliest"}
        async with AIOKafkaConsumer("orders", **settings) as consumer:
            while len(consumer.assignment()) != 2 or len(set(read)) < 40:
                read.extend(int(it.value) for some in (await consumer.getmany(timeout_ms=50)).values() for it in some)
            await consumer.commit()
            await settled.wait()
            await settled.wait()

    settled = asyncio.Barrier(3)
    members = asyncio.gather(member(), member())
    async with administrator() as admin:
        await settled.wait()
        (described,) = (await admin.describe_consumer_groups(["billing"]))[0].groups
        assert (described[2], len(described[5])) == ("Stable", 2), described
        assert await admin.list_consumer_groups() == [("billing", "consumer")]
        offsets = await admin.list_consumer_group_offsets("billing")
        assert [committed.offset for committed in offsets.values()] == [10] * 4
        await settled.wait()
    await members
    assert sorted(read) == list(range(40))
    group = rest("GET", "groups/billing")
    assert group["members"] == [] and [it["lag"] for it in group["partitions"]] == [0] * 4, group


async def the_end_is_reached_over_a_gap():
    """The topic `state` has a message at offset 2, and ends at 4."""
    for isolation in ("read_uncommitted", "read_committed"):
        settings = {"bootstrap_servers": KAFKA, "auto_offset_reset": "earliest", "isolation_level": isolation}
        async with AIOKafkaConsumer("state", **settings) as consumer:
            partition, read = TopicPartition("state", 0), []
            while await consumer.position(partition) < 4:
                read += (await consumer.getmany(timeout_ms=50)).get(partition, [])
            assert [(it.offset, it.value) for it in read] == [(2, b"new")]


async def topics_are_administered():
    async with administrator() as admin:
        await admin.create_topics([NewTopic("orders", 1, 3, topic_configs={"segment.bytes": "65536"})])
        await admin.create_partitions({"orders": NewPartitions(3)})
        assert await admin.list_topics() == ["orders"]
        assert len((await admin.describe_topics(["orders"]))[0]["partitions"]) == 3

        await admin.alter_configs([ConfigResource(ConfigResourceType.TOPIC, "orders", {"retention.ms": "-1"})])
        topic = rest("GET", "topics/orders")
        assert (topic["retention"], topic["segment_bytes"]) == ("0s", 256 << 20), topic
        (described,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, "orders")])
        assert ("retention.ms", "-1") in [entry[:2] for entry in described.resources[0][4]]

        rest("POST", "topics/orders/messages", [{"partition": 1, "body": ""}] * 3, 201)
        partition = TopicPartition("orders", 1)
        assert await admin.delete_records({partition: RecordsToDelete(-1)}) == {partition: 3}
        await admin.delete_topics(["orders"])
        rest("GET", "topics/orders", status=404)


async def only_what_is_committed_is_read():
    create("orders")
    async with AIOKafkaProducer(bootstrap_servers=KAFKA, transactional_id="payments") as producer:
        for body, end in [(b"aborted", producer.abort_transaction), (b"committed", producer.commit_transaction)]:
            await producer.begin_transaction()
            await producer.send_and_wait("orders", body)
            await end()
    settings = {"auto_offset_reset": "earliest", "isolation_level": "read_committed"}
    async with AIOKafkaConsumer("orders", bootstrap_servers=KAFKA, **settings) as reader:
        first = await reader.getone()
        assert (first.offset, first.value) == (2, b"committed"), first


if __name__ == "__main__":
    asyncio.run(asyncio.wait_for(chosen(globals())(), PATIENCE))
