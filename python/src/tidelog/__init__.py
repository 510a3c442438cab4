"""The client of Tidelog for plain code. `tidelog.aio` is the same for asyncio.

import tidelog

with tidelog.connect("127.0.0.1:7650") as client:
    client.worker("orders", "mail").run(lambda job: print(job.text))
"""

from ._brokers import Tls
from ._client import Client, connect
from ._consumer import Consumer
from ._errors import Aborted, Denied, MessagesMissed, NotFound, OutcomeUnknown, Refused, TidelogError, Unavailable
from ._holdings import Job
from ._lanes import Delivery
from ._messages import Fetched, Message, MessageOptions, Published
from ._producer import Producer
from ._settings import SubscriptionSettings, TopicSettings
from ._transaction import Transaction
from ._worker import Worker

__all__ = [
    "Aborted",
    "Client",
    "Consumer",
    "Delivery",
    "Denied",
    "Fetched",
    "Job",
    "Message",
    "MessageOptions",
    "MessagesMissed",
    "NotFound",
    "OutcomeUnknown",
    "Producer",
    "Published",
    "Refused",
    "SubscriptionSettings",
    "TidelogError",
    "Tls",
    "TopicSettings",
    "Transaction",
    "Unavailable",
    "Worker",
    "connect",
]
