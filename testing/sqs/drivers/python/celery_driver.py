"""Drives Celery: a worker with two processes, and a thread that gives it tasks. Argument: QUEUE."""

import os
import signal
import sys
import threading
from typing import Any

from celery import Celery, signals
from kombu.exceptions import OperationalError
from pace import say, send_until_told

scheme, address = os.environ["AWS_ENDPOINT_URL_SQS"].split("://")
app = Celery("driver", broker=f"sqs://{address}")
app.conf.task_default_queue = sys.argv[1]
# A task whose delivery was lost with its broker comes again after this time, which is half an hour by default.
app.conf.broker_transport_options = {"is_secure": scheme == "https", "visibility_timeout": 5}


@app.task(bind=True, acks_late=True)
def work(task: Any, body: int) -> None:
    if body % 4 == 1 and task.request.retries < 2:
        say("skipped", task.request.id, body)
        raise task.retry(countdown=1)
    say("done", task.request.id, body)


def send(body: int) -> None:
    try:
        say("confirmed", work.apply_async([body], countdown=2 if body % 3 == 0 else None).id, body)
    except OperationalError as error:
        say("failed", error)


def send_and_shut_down() -> None:
    try:
        send_until_told(send)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


@signals.worker_ready.connect
def start_sending(**_: object) -> None:
    threading.Thread(target=send_and_shut_down, daemon=True).start()


app.worker_main(["--quiet", "worker", "--concurrency", "2"])
