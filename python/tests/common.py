"""The tests run against the broker at `TIDELOG_SERVER`. `cli/tests/e2e/python_client.rs` starts one."""

import time
import unittest

import tidelog


def wait_until(condition):
    give_up_at = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < give_up_at, "gave up waiting"
        time.sleep(0.02)


class Case(unittest.IsolatedAsyncioTestCase):
    """Each test has a client, and a name for its topic and its group."""

    def setUp(self):
        self.client = self.enterContext(tidelog.connect())
        self.name = self._testMethodName

    def publish(self, bodies, **options):
        with self.client.producer(self.name) as producer:
            for body in bodies:
                producer.send(str(body), **options)

    def stored(self, topic=None):
        """By partition, and then in order."""
        messages = []
        for partition in self.client.topic(topic or self.name).partitions:
            offset = partition.start
            while offset < partition.end:
                fetched = self.client.fetch(topic or self.name, partition.partition, offset, most=100_000)
                messages, offset = messages + fetched.messages, fetched.next_offset
        return messages

    def texts(self, topic=None):
        return [message.text for message in self.stored(topic)]
