"""Works off a subscription, at least once, with the package of `python/`. Start as many as you like:

tidelog subscription create orders mail
python examples/python/worker.py --server 127.0.0.1:7650 --topic orders --subscription mail
"""

import argparse
import itertools

import tidelog

parser = argparse.ArgumentParser(description="Works off a subscription.")
parser.add_argument("--server", default="127.0.0.1:7650", help="any brokers, as HOST:PORT,...")
parser.add_argument("--topic", default="orders")
parser.add_argument("--subscription", default="mail")
parser.add_argument("--count", type=int, help="stop after this many deliveries")
arguments = parser.parse_args()
deliveries = itertools.count(1)


def mail(job: tidelog.Job) -> None:
    """After an exception the job comes again, until it is out of attempts and becomes a dead letter."""
    if next(deliveries) == arguments.count:
        worker.stop()
    if "@" not in job.text:
        print(f"attempt {job.attempt} has failed: not an address", flush=True)
        raise ValueError("not an address")
    print(f"mailed {job.text}", flush=True)


with tidelog.connect(arguments.server) as client:
    worker = client.worker(arguments.topic, arguments.subscription)
    worker.run(mail)
