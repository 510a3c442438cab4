import asyncio
import threading
import time
import unittest

import tidelog
import tidelog.aio
from common import Case, wait_until


class Consumers(Case):
    def consumer(self, **options):
        return self.client.consumer(self.name, self.name, **options)

    def first_of_a_new_member(self):
        with self.consumer() as consumer:
            return next(iter(consumer)).text

    def test_the_message_in_hand_comes_again_unless_it_is_committed(self):
        self.publish(range(5))
        with self.assertRaises(KeyError), self.consumer() as consumer:
            for message in consumer:
                {"0": 0, "1": 1}[message.text]
        self.assertEqual(self.first_of_a_new_member(), "2")
        with self.consumer() as consumer:
            next(iter(consumer))
            consumer.commit()
            self.assertEqual(self.client.group(self.name).partitions[0].committed, 3)
            for _ in consumer:
                consumer.stop()
        self.assertEqual(self.first_of_a_new_member(), "4")
        self.assertEqual(self.client.group(self.name).member_count, 0)

    def test_members_that_come_and_go_repeat_nothing(self):
        self.client.create_topic(self.name, partitions=6)
        with self.client.producer(self.name) as producer:
            for number in range(3000):
                producer.send(str(number), partition=number % 6)
        read, shares = [], []

        def member(most):
            with self.consumer(batch_size=50) as consumer:
                for count, message in enumerate(consumer, 1):
                    read.append(int(message.text))
                    time.sleep(0.001)
                    if count == most:
                        consumer.stop()
            shares.append(count)

        with self.consumer(batch_size=50) as steady:
            visitors = threading.Thread(target=lambda: [member(most) for most in (1, 70, 130)])
            visitors.start()
            for message in steady:
                read.append(int(message.text))
                time.sleep(0.005 if visitors.is_alive() else 0)
                if len(read) >= 3000:
                    steady.stop()
        visitors.join()
        self.assertEqual(shares, [1, 70, 130])
        self.assertEqual(sorted(read), list(range(3000)))

    def test_a_slow_handler_keeps_its_partition_until_the_processing_timeout(self):
        self.publish(range(2))
        with self.consumer(session_timeout=2, processing_timeout=4) as consumer:
            messages, members = iter(consumer), lambda: [it.id for it in self.client.group(self.name).members]
            self.assertEqual(next(messages).text, "0")
            before = members()
            time.sleep(2.5)
            with self.assertLogs("tidelog"):
                self.assertEqual((next(messages).text, members()), ("1", before))
                wait_until(lambda: not members())
            self.assertEqual(next(messages).text, "1")

    def test_a_loss_to_retention_is_raised_once(self):
        self.client.create_topic(self.name, retention=1)
        self.publish(range(3))
        self.client.seek_group(self.name, 0, topic=self.name)
        wait_until(lambda: self.client.topic(self.name).partitions[0].start == 3)
        self.client.update_topic(self.name, retention=0)
        self.publish(["later"])
        with self.consumer() as consumer:
            self.assertRaisesRegex(tidelog.MessagesMissed, "3 messages", next, iter(consumer))
            self.assertEqual(next(iter(consumer)).text, "later")

    def test_a_deleted_topic_ends_the_loop(self):
        self.publish(["a"])
        with self.assertRaises(tidelog.NotFound), self.consumer() as consumer:
            for _ in consumer:
                self.client.delete_topic(self.name)
        self.assertRaises(tidelog.NotFound, self.consumer)

    def test_a_failed_transaction_that_is_caught_skips_nothing(self):
        self.publish(range(6))
        failures, out = {"2": KeyError, "4": tidelog.Refused}, f"{self.name}.out"
        with self.consumer() as consumer:
            for message in consumer:
                failure = failures.pop(message.text, None)
                try:
                    with self.client.transaction() as transaction:
                        transaction.ack(message)
                        transaction.publish("no name" if failure is tidelog.Refused else out, message.body)
                        if failure is KeyError:
                            raise KeyError
                except (KeyError, tidelog.Refused) as error:
                    self.assertIsInstance(error, failure)
                if message.text == "5":
                    break
        wait_until(lambda: len(self.texts(out)) == 6)
        self.assertEqual(self.texts(out), list("012345"))
        self.assertEqual(self.client.group(self.name).partitions[0].lag, 0)

    async def test_asyncio_loses_nothing_to_a_cancelled_wait(self):
        self.client.create_topic(self.name)
        async with await tidelog.aio.connect() as client, await client.consumer(self.name, self.name) as consumer:
            with self.assertRaises(TimeoutError):
                await asyncio.wait_for(anext(consumer), 0.1)
            self.publish(["a"])
            async for batch in consumer.batches():
                async with client.transaction() as transaction:
                    transaction.ack(*batch)
                self.assertEqual([it.text for it in batch], ["a"])
                self.assertEqual((await client.group(self.name)).partitions[0].committed, 1)
                await consumer.commit()
                consumer.stop()


if __name__ == "__main__":
    unittest.main()
