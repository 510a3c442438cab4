"""A distributed Connect worker runs Debezium, and after a restart goes on from what its own topics hold."""

import json
from contextlib import closing
from http.client import HTTPConnection
from typing import Any

from .rig.checks import Failure, expect
from .rig.cluster import Cluster, Record
from .rig.java import install, java
from .rig.postgres import start_postgres
from .rig.sandbox import PATIENCE, Process, Sandbox

TOPIC = "shop.public.items"

# A row's id, the operation, and its name before and after. A tombstone has only the id.
Change = tuple[int, str | None, str | None, str | None]

SETUP = """
    CREATE TABLE items (id int PRIMARY KEY, name text);
    ALTER TABLE items REPLICA IDENTITY FULL;
    INSERT INTO items VALUES (1, 'ale'), (2, 'bread');
"""
SNAPSHOT: list[Change] = [(1, "r", None, "ale"), (2, "r", None, "bread")]
WHILE_RUNNING: dict[str, list[Change]] = {
    "INSERT INTO items VALUES (3, 'cheese')": [(3, "c", None, "cheese")],
    "DELETE FROM items WHERE id = 2": [(2, "d", "bread", None), (2, None, None, None)],
    "UPDATE items SET name = 'stout' WHERE id = 1": [(1, "u", "ale", "stout")],
}
WHILE_STOPPED: dict[str, list[Change]] = {
    "UPDATE items SET name = 'brie' WHERE id = 3": [(3, "u", "cheese", "brie")],
    "DELETE FROM items WHERE id = 1": [(1, "d", "stout", None), (1, None, None, None)],
}
AFTER_RESTART: dict[str, list[Change]] = {"INSERT INTO items VALUES (4, 'dates')": [(4, "c", None, "dates")]}


class Worker:
    def __init__(self, sandbox: Sandbox, cluster: Cluster) -> None:
        self._sandbox, self._port = sandbox, sandbox.port()
        plugins = sandbox.folder / "plugins"
        plugins.mkdir()
        (plugins / "debezium").symlink_to(install("debezium"))
        settings: dict[str, object] = {
            "bootstrap.servers": cluster.bootstrap,
            "group.id": "connect",
            "listeners": f"http://{sandbox.host}:{self._port}",
            "plugin.path": plugins,
            "plugin.discovery": "service_load",
        }
        for part in "key", "value":
            settings[f"{part}.converter"] = "org.apache.kafka.connect.json.JsonConverter"
            settings[f"{part}.converter.schemas.enable"] = "false"
        for store in "config", "offset", "status":
            settings[f"{store}.storage.topic"] = f"connect-{store}"
            settings[f"{store}.storage.replication.factor"] = cluster.replicas
        self._properties = sandbox.properties("connect", settings)

    def start(self) -> Process:
        command = java("connect", "org.apache.kafka.connect.cli.ConnectDistributed", self._properties)
        process = self._sandbox.start("connect", command)
        self._sandbox.wait_for_port("Connect", self._port)
        self._sandbox.wait_until("Connect to be healthy", lambda: self.call("GET", "/health")[0] == 200)
        return process

    def call(self, method: str, path: str, body: object = None) -> tuple[int, str]:
        with closing(HTTPConnection(self._sandbox.host, self._port, timeout=PATIENCE)) as connection:
            connection.request(method, path, json.dumps(body) if body else None, {"Content-Type": "application/json"})
            answer = connection.getresponse()
            return answer.status, answer.read().decode()

    def is_task_running(self) -> bool:
        tasks = json.loads(self.call("GET", "/connectors/shop/status")[1]).get("tasks", [])
        if traces := [task["trace"] for task in tasks if task["state"] == "FAILED"]:
            raise Failure(f"Debezium has failed: {traces[0].splitlines()[0]}")
        return [task["state"] for task in tasks] == ["RUNNING"]


def connector(sandbox: Sandbox, cluster: Cluster, port: int) -> dict[str, object]:
    return {
        "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
        "plugin.name": "pgoutput",
        "database.hostname": sandbox.host,
        "database.port": port,
        "database.user": "postgres",
        "database.dbname": "postgres",
        "topic.prefix": "shop",
        "topic.creation.default.partitions": 3,
        "topic.creation.default.replication.factor": cluster.replicas,
    }


def as_change(record: Record) -> Change:
    event: dict[str, Any] = json.loads(record.value or "{}")
    before, after = ((event.get(side) or {}).get("name") for side in ("before", "after"))
    return json.loads(record.key)["id"], event.get("op"), before, after


def by_row(changes: list[Change]) -> list[Change]:
    """Keeps the order of each row's changes, which is all that partitions promise."""
    return sorted(changes, key=lambda change: change[0])


def check(sandbox: Sandbox, cluster: Cluster) -> str:
    worker, wanted = Worker(sandbox, cluster), list(SNAPSHOT)

    def apply(statements: dict[str, list[Change]]) -> None:
        for sql, changes in statements.items():
            postgres.run(sql)
            wanted.extend(changes)

    def has_caught_up() -> bool:
        return worker.is_task_running() and sum(cluster.ends(TOPIC).values()) >= len(wanted)

    with start_postgres(sandbox) as postgres:
        postgres.run(SETUP)
        process = worker.start()
        status, answer = worker.call("PUT", "/connectors/shop/config", connector(sandbox, cluster, postgres.port))
        expect(f"the status of the answer {answer}", status, 201)
        sandbox.wait_until("the snapshot", has_caught_up)
        apply(WHILE_RUNNING)
        sandbox.wait_until("the changes", has_caught_up)
        sandbox.stop(process)

        apply(WHILE_STOPPED)
        process = worker.start()
        sandbox.wait_until("the changes made while the worker was stopped", has_caught_up)
        apply(AFTER_RESTART)
        sandbox.wait_until("the changes after the restart", has_caught_up)
        sandbox.stop(process)

    expect("the changes", by_row([as_change(record) for record in cluster.read(TOPIC)]), by_row(wanted))
    return f"{len(wanted)} events of a snapshot, inserts, updates and deletes, each once across a restart"
