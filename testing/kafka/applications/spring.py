"""Spring Kafka creates its topics, publishes, listens, retries and writes dead letters."""

import re
from collections import Counter

from .rig.checks import expect
from .rig.cluster import Cluster
from .rig.java import java
from .rig.sandbox import Sandbox

ORDERS = range(30)
FAILING = ORDERS[::5]


def check(sandbox: Sandbox, cluster: Cluster) -> str:
    settings = [f"bootstrap-servers={cluster.bootstrap}", "consumer.auto-offset-reset=earliest", "admin.fail-fast=true"]
    flags = [f"--spring.kafka.{setting}" for setting in settings]
    application = sandbox.start("spring", java("spring", "shop.Shop", *flags))
    sandbox.wait_until("the application to start", lambda: "Started Shop" in sandbox.log("spring").read_text())
    sandbox.wait_until("every order", lambda: sum(cluster.ends("orders").values()) >= len(ORDERS))
    sandbox.wait_until("the listener to commit every order", lambda: cluster.has_consumed("shipping", "orders"))
    sandbox.stop(application)

    expect("partitions", [cluster.partitions(topic) for topic in ("orders", "orders-dlt", "shipments")], [3, 3, 2])
    for topic, wanted in ("orders", {"retention.ms": "86400000"}), ("shipments", {"cleanup.policy": "compact"}):
        expect(f"the settings of {topic}", cluster.settings(topic, wanted), wanted)
    attempts = Counter(
        map(int, re.findall(r"^attempt at order-(\d+)$", sandbox.log("spring").read_text(), re.MULTILINE))
    )
    expect("attempts", attempts, {n: 3 if n in FAILING else 1 for n in ORDERS})
    shipped = Counter((record.key, record.value) for record in cluster.read("shipments"))
    expect("shipments", shipped, {(f"order-{n}", f"shipped {n}"): 1 for n in ORDERS if n not in FAILING})

    orders, letters = cluster.read("orders"), cluster.read("orders-dlt")
    expect("dead letters", sorted(letter.key for letter in letters), sorted(f"order-{n}" for n in FAILING))
    for letter in letters:
        offset = int.from_bytes(letter.headers["kafka_dlt-original-offset"])
        original = [order for order in orders if order.partition == letter.partition][offset]
        expect("the order that a dead letter points to", (original.key, original.value), (letter.key, letter.value))
        expect("its cause", letter.headers["kafka_dlt-exception-cause-fqcn"], b"java.lang.IllegalStateException")
    return f"3 topics created, {len(shipped)} orders shipped, {len(letters)} dead letters after 3 attempts each"
