"""It needs a secured broker, and its admin's token in `TIDELOG_TOKEN`."""

import inspect
import os
import socket
import unittest
from datetime import timedelta

import tidelog
import tidelog.aio
from common import Case
from tidelog.v1 import subscriptions_pb2, tokens_pb2, topics_pb2


class Administration(Case):
    def test_topics_and_subscriptions_are_made_changed_deleted_and_restored(self):
        client, name = self.client, self.name
        client.create_topic(name, partitions=2, retention=timedelta(days=1))
        self.assertRaises(tidelog.Refused, client.create_topic, name, partitions=3)
        self.assertEqual(client.update_topic(name, retention=90).settings.retention.seconds, 90)
        self.publish("ab", key="eu-1")
        self.publish("c", key="us-1")
        client.create_subscription(name, "mail", mode="fifo", start="earliest", filter={"key": {"prefix": "eu"}})
        for wrong in ({"keys": "a"}, {"key": []}, {"headers": {"type": {"prefixes": ["a"]}}}):
            self.assertRaises(ValueError, client.update_subscription, name, "mail", filter=wrong)
        self.assertEqual(client.update_subscription(name, "mail", max_attempts=9).settings.max_attempts, 9)
        client.delete_topic(name)
        self.assertRaises(tidelog.NotFound, client.topic, name)
        client.restore_topic(name)
        self.assertIn(name, [topic.name for topic in client.topics()])
        client.delete_subscription(name, "mail")
        client.restore_subscription(name, "mail", new_name="post")
        self.assertEqual([it.name for it in client.subscriptions(name)], ["post"])
        other = next(it for it in self.stored() if it.text == "c")
        self.assertEqual(client.purge(name, "post", dead_letters=True), 0)
        client.seek_subscription(name, "post", "latest")
        self.assertIn(client.explain(name, "post", other.partition, other.offset).state, ["settled", "filtered"])
        self.assertEqual(sum(it.to for it in client.seek_group(name, "latest", topic=name)), 3)
        self.assertIn(name, [group.name for group in client.groups()])
        client.delete_group(name)
        self.assertRaises(tidelog.NotFound, client.group, name)
        self.assertRaisesRegex(ValueError, "one of shared, fifo", client.create_subscription, name, "x", mode="lifo")
        self.assertRaisesRegex(TypeError, "no setting 'partition'", client.create_topic, name, partition=1)

    def test_a_token_is_shown_with_every_call(self):
        self.assertRaises(tidelog.Denied, tidelog.connect, token="")
        self.assertRaises(tidelog.Denied, tidelog.connect, token="wrong\nx")
        grant = {"right": "RIGHT_PRODUCE", "topics": self.name}
        request = tokens_pb2.CreateTokenRequest(name="shop", settings={"grants": [grant]})
        secret = self.client.call(request, tokens_pb2.CreateTokenResponse).secret
        self.client.create_topic(self.name)
        with tidelog.connect(token=lambda: f"{secret}\n") as shop:
            self.assertEqual(shop.producer(self.name).send("a").result().offset, 0)
            self.assertRaises(tidelog.Denied, shop.fetch, self.name)

    def test_a_wrong_address_is_named(self):
        self.assertRaisesRegex(ValueError, "HOST:PORT", tidelog.connect, "http://localhost:7650")
        self.assertRaisesRegex(tidelog.Unavailable, "with TLS", tidelog.connect, tls=tidelog.Tls())
        with socket.socket() as unused:
            unused.bind(("127.0.0.1", 0))
            nobody = f"127.0.0.1:{unused.getsockname()[1]}"
            self.assertRaisesRegex(tidelog.Unavailable, f"no broker answers at {nobody}", tidelog.connect, nobody)
            with tidelog.connect([nobody, os.environ["TIDELOG_SERVER"]]) as client:
                self.assertEqual(client.cluster().id, self.client.cluster().id)

    def test_nothing_is_missing_from_the_settings_or_from_asyncio(self):
        fields = lambda wire: {"start" if it.name == "from" else it.name for it in wire.DESCRIPTOR.fields}
        self.assertEqual(tidelog.TopicSettings.__optional_keys__, fields(topics_pb2.TopicSettings))
        self.assertEqual(tidelog.SubscriptionSettings.__optional_keys__, fields(subscriptions_pb2.SubscriptionSettings))
        public = lambda kind: {name for name, _ in inspect.getmembers(kind) if not name.startswith("_")}
        for name in ("Client", "Producer", "Consumer", "Worker", "Transaction"):
            self.assertEqual(public(getattr(tidelog.aio, name)), public(getattr(tidelog, name)))


if __name__ == "__main__":
    unittest.main()
