"""Drives boto3. Argument: QUEUE."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any

import boto3
from botocore.exceptions import ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as ConnectError
from pace import PAUSE_SECONDS, say, send_until_told

name = sys.argv[1]
is_fifo = name.endswith(".fifo")
sqs = boto3.client("sqs")
attributes = {"VisibilityTimeout": "3"} | ({"FifoQueue": "true"} if is_fifo else {})
url = sqs.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]


def call(action: Callable[..., Any], **parameters: object) -> Any:
    """Begins again where the library has given up on an outage."""
    while True:
        try:
            return action(QueueUrl=url, **parameters)
        except (ClientError, ConnectError, HTTPClientError) as error:
            if isinstance(error, ClientError) and error.response["ResponseMetadata"]["HTTPStatusCode"] < 500:
                raise
            say("failed", error)
            time.sleep(PAUSE_SECONDS)


def entry(body: int) -> dict[str, str]:
    order = {"MessageGroupId": str(body % 3), "MessageDeduplicationId": str(body)} if is_fifo else {}
    return {"Id": str(body), "MessageBody": str(body)} | order


def send(batch: int) -> None:
    unconfirmed = set(range(5 * batch, 5 * batch + 5))
    while unconfirmed:
        for sent in call(sqs.send_message_batch, Entries=list(map(entry, sorted(unconfirmed)))).get("Successful", []):
            say("confirmed", sent["MessageId"], sent["Id"])
            unconfirmed.remove(int(sent["Id"]))


def handle(messages: list[dict[str, Any]]) -> None:
    new = {int(it["Body"]) % 250 for it in messages if it["Attributes"]["ApproximateReceiveCount"] == "1"}
    entries = [{"Id": it["MessageId"], "ReceiptHandle": it["ReceiptHandle"]} for it in messages]
    for message in messages:
        say("skipped" if new & {13, 33} else "done", message["MessageId"], message["Body"])
    if 13 in new:
        call(sqs.change_message_visibility_batch, Entries=[it | {"VisibilityTimeout": 0} for it in entries])
    elif 33 not in new:
        for deleted in call(sqs.delete_message_batch, Entries=entries).get("Successful", []):
            say("deleted", deleted["Id"])


def work() -> None:
    try:
        while True:
            answer = call(
                sqs.receive_message, MaxNumberOfMessages=10, WaitTimeSeconds=20, MessageSystemAttributeNames=["All"]
            )
            if messages := answer.get("Messages"):
                handle(messages)
    finally:
        traceback.print_exc()
        os._exit(1)


threading.Thread(target=work, daemon=True).start()
send_until_told(send)
