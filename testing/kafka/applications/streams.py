"""Kafka Streams loses its process, and must answer from what its changelogs restore: at least once, and exactly once."""

import shutil
import signal
import time
from collections import Counter
from functools import partial

from . import tally
from .rig.checks import expect
from .rig.cluster import Cluster, Record
from .rig.java import java
from .rig.sandbox import Sandbox

GROUP = "sales"
REPARTITIONED = "sales-by-item-repartition"
MINUTE = 60_000
ITEMS = ["ale", "bread", "cheese", "dates", "eggs"]


def check(sandbox: Sandbox, cluster: Cluster) -> str:
    start = (int(time.time() * 1000) // MINUTE - 10) * MINUTE
    # An item has a new price each minute. Both halves of the orders spread over the same three minutes.
    prices = [Record(item, f"{item}-{n}", start + n * MINUTE) for n in range(3) for item in ITEMS]
    orders = [Record(f"order-{n}", ITEMS[n % 5], start + n % 3 * MINUTE + n) for n in range(120)]
    payments = [Record(order.key, "card", start + 3 * MINUTE) for order in orders]
    for topic in "prices", "orders", "payments", "counts", "priced", "paid":
        cluster.create(topic, 3)

    def process(topic: str, records: list[Record], *downstream: str) -> None:
        cluster.publish(topic, records)
        for source in topic, *downstream:
            sandbox.wait_until(f"Streams to commit all of {source}", partial(cluster.has_consumed, GROUP, source))

    state = sandbox.folder / "state"
    command = java("streams", "Sales", cluster.bootstrap, state)
    application = sandbox.start("streams", command)
    process("prices", prices)
    process("orders", orders[:60], REPARTITIONED)
    process("payments", payments[:30])
    # All is committed, so even at least once allows no result twice.
    sandbox.stop(application, signal.SIGKILL)
    shutil.rmtree(state)

    application = sandbox.start("streams", command)
    process("orders", orders[60:], REPARTITIONED)
    process("payments", payments[30:])
    sandbox.wait_until("Streams to purge its repartition topic", lambda: any(cluster.starts(REPARTITIONED).values()))
    sandbox.stop(application)

    def output(topic: str) -> list[tuple[str, str | None]]:
        return [(record.key, record.value) for record in cluster.read(topic)]

    counts = Counter(f"{order.value}@{order.timestamp // MINUTE * MINUTE}" for order in orders)
    expect("each window's last count", dict(output("counts")), {window: str(n) for window, n in counts.items()})
    priced = [(o.value, f"{o.key} costs {o.value}-{(o.timestamp - start) // MINUTE}") for o in orders]
    expect("orders with the price of their time", Counter(output("priced")), Counter(priced))
    paid = [(order.key, f"{order.value} by card") for order in orders]
    expect("orders joined with payments", Counter(output("paid")), Counter(paid))
    return f"{len(counts)} windows and two joins of {len(orders)} orders are exact after kill -9 and a restore"


def check_exactly_once(sandbox: Sandbox, cluster: Cluster) -> str:
    command = java("streams", "Tally", cluster.bootstrap, sandbox.folder / "state")
    return tally.check_through_crashes(sandbox, cluster, "streams", command, ["counts"])
