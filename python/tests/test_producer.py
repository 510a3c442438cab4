import random
import subprocess
import sys
import threading
import unittest
from datetime import UTC, datetime

import tidelog
import tidelog.aio
from common import Case
from tidelog._messages import hash_of


class Producers(Case):
    def test_every_part_of_a_message_is_stored(self):
        then = datetime(2020, 1, 1, 12, 0, 0, 123_000, UTC)
        with self.client.producer(self.name) as producer:
            options = {"headers": [("a", "1"), ("a", b"\xff"), ("b", None)], "id": "x", "timestamp": then}
            first = producer.send('{"é": 1}', "key", priority=3, delay=60, ttl=1.5, **options).result()
            self.assertEqual((first, producer.send("again", "key", id="x").result()), ((0, 0, False), (0, 0, True)))
            producer.send(None, b"")
            producer.send(b"")
        full, tombstone, empty = self.stored()
        self.assertEqual(
            (full.json(), full.key, full.id, full.timestamp, full.priority), ({"é": 1}, b"key", "x", then, 3)
        )
        self.assertEqual(full.headers, [("a", b"1"), ("a", b"\xff"), ("b", None)])
        self.assertEqual([(it.key, it.body) for it in (tombstone, empty)], [(b"", None), (None, b"")])

    def test_keys_go_where_the_broker_routes_them(self):
        self.client.create_topic(self.name, partitions=97)
        draw = random.Random(7)
        keys = [draw.randbytes(size) for size in [*range(40), 500]]
        with self.client.transaction() as transaction:
            for key in keys:
                transaction.publish(self.name, "", key)
        self.assertEqual([it.partition for it in transaction.published], [hash_of(key) % 97 for key in keys])

    def test_messages_without_a_key_reach_every_partition_through_a_small_buffer(self):
        self.client.create_topic(self.name, partitions=3)
        with self.client.producer(self.name, buffer_bytes=1000) as producer:
            deliveries = [producer.send(str(number)) for number in range(300)]
        places = {(it.partition, it.offset): it.text for it in self.stored()}
        self.assertEqual([places[it.result()[:2]] for it in deliveries], [str(number) for number in range(300)])
        self.assertEqual({partition for partition, _ in places}, {0, 1, 2})

    def test_a_bad_message_fails_alone_and_the_flush_says_so(self):
        self.client.create_topic(self.name, max_message_bytes=4096)
        producer = self.client.producer(self.name)
        with self.assertLogs("tidelog"), self.assertRaises(tidelog.Refused) as raised:
            deliveries = [producer.send("x" * 5000 if number == 60 else str(number)) for number in range(100)]
            producer.flush()
        self.assertEqual(raised.exception.code, "too_large")
        self.assertRaises(tidelog.Refused, deliveries[60].result)
        self.assertEqual(deliveries[61].result().offset, 60)
        self.assertEqual(self.texts(), [str(number) for number in range(100) if number != 60])
        self.assertRaisesRegex(TypeError, "json.dumps", producer.send, {"a": 1})
        self.assertRaisesRegex(TypeError, "json.dumps", producer.send, 5)
        self.assertRaisesRegex(TypeError, "no 'header'", producer.send, "", header={})
        self.assertRaises(tidelog.Refused, producer.send, bytes(50 << 20))
        self.assertRaises(tidelog.NotFound, producer.send("", partition=9).result)
        self.assertRaises(tidelog.NotFound, producer.close)
        self.assertRaisesRegex(ValueError, "closed", producer.send, "")

    def test_a_full_subscription_takes_as_many_as_fit(self):
        self.client.create_topic(self.name)
        self.client.create_subscription(self.name, "mail", max_length=10, overflow="reject")
        with self.assertLogs("tidelog"), self.assertRaises(tidelog.Unavailable):
            self.publish(range(500))
        self.assertEqual(self.texts(), [str(number) for number in range(10)])

    def test_keys_keep_their_order_while_the_topic_grows(self):
        self.client.create_topic(self.name, partitions=2)
        growing = threading.Thread(target=lambda: [self.client.update_topic(self.name, partitions=n) for n in (3, 7)])
        sent = 0
        with self.client.producer(self.name, buffer_bytes=50_000) as producer:
            growing.start()
            while growing.is_alive() or sent % 2000:
                last, sent = producer.send(str(sent), f"key-{sent % 20}"), sent + 1
            for number in range(sent, sent + 2000):
                last = producer.send(str(number), f"key-{number % 20}")
        self.assertEqual(last.result().partition, hash_of(b"key-19") % 7)
        read = {}
        with self.client.consumer(self.name, self.name, batch_size=5000) as consumer:
            for count, message in enumerate(consumer, 1):
                read.setdefault(message.key, []).append(int(message.text))
                if count == sent + 2000:
                    break
        self.assertEqual(read, {f"key-{key}".encode(): list(range(key, sent + 2000, 20)) for key in range(20)})

    def test_a_program_that_ends_without_a_flush_loses_nothing(self):
        program = f"import tidelog; p = tidelog.connect().producer({self.name!r}); [p.send('a') for _ in range(9999)]"
        subprocess.run([sys.executable, "-c", program], check=True)
        self.assertEqual(len(self.stored()), 9999)

    async def test_asyncio_awaits_room_and_outcomes(self):
        async with await tidelog.aio.connect() as client:
            producer = await client.producer(self.name, buffer_bytes=500)
            deliveries = [await producer.send(str(number)) for number in range(100)]
            self.assertEqual([(await it).offset for it in deliveries], list(range(100)))
            await producer.flush()
            self.assertEqual((await client.topic(self.name)).partitions[0].end, 100)


if __name__ == "__main__":
    unittest.main()
