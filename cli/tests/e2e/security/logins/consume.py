"""Reads `orders` with librdkafka, under the settings in a JSON object, until its login is refused."""

import json
import os
import sys
import time

from confluent_kafka import Consumer, KafkaError, TopicPartition

settings = json.loads(sys.argv[1])
if token := settings.pop("token", None):
    # It goes on showing this one, whenever that ends.
    settings["oauth_cb"] = lambda _: (token, time.time() + 3600)


def end_if_refused(error):
    if error.code() in (KafkaError._AUTHENTICATION, KafkaError._SSL):
        print(error.str(), file=sys.stderr, flush=True)
        os._exit(1)


consumer = Consumer({**settings, "group.id": "reader", "enable.auto.commit": False, "error_cb": end_if_refused})
consumer.assign([TopicPartition("orders", 0, 0)])
while True:
    if message := consumer.poll(0.1):
        print(message.value().decode(), flush=True)
