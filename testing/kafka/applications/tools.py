"""Kafka's own command-line tools, in the order in which an operator might use them on one topic."""

import json
import re
import time

from .rig.checks import Failure, expect
from .rig.cluster import Cluster, Record
from .rig.sandbox import PATIENCE, Sandbox
from .rig.shell import Shell

GROUPS = "consumer.group.ConsumerGroupCommand"
SHARE_GROUPS = "consumer.group.ShareGroupCommand"
TRANSACTIONS = "TransactionsCommand"
# Kafka's partitioner puts these keys into the partitions 1, 2, 1, 2 and 1 of three.
LINES = ["a:ale", "b:bread", "c:cheese", "d:dates", "h:honey"]


class Tour:
    def __init__(self, sandbox: Sandbox, cluster: Cluster) -> None:
        self.sandbox, self.cluster, self.shell = sandbox, cluster, Shell(sandbox, cluster)

    def prints(self, tool: str, arguments: str, wanted: list[str]) -> None:
        expect(f"{tool} {arguments}", self.shell.run(tool, arguments), wanted)

    def finds(self, tool: str, arguments: str, pattern: str) -> list[str]:
        return sorted(re.findall(pattern, "\n".join(self.shell.run(tool, arguments)), re.MULTILINE))

    def topics(self) -> None:
        create = f"--create --topic orders --partitions 2 --replication-factor {self.cluster.replicas}"
        self.prints("TopicCommand", f"{create} --config retention.ms=86400000", ["Created topic orders."])
        self.prints("TopicCommand", "--alter --topic orders --partitions 3", [])
        self.sandbox.wait_until("the third partition", lambda: self.cluster.partitions("orders") == 3)
        self.prints("TopicCommand", "--list --exclude-internal", ["orders"])
        code, output = self.shell.attempt("TopicCommand", create)
        expect("creating it again", (code, "TopicExistsException" in output), (1, True))

        describe = "--describe --topic orders"
        summary = r"^Topic: orders TopicId: \S{22} PartitionCount: (\d+) .* Configs: .*\bretention.ms=(\d+)"
        expect("the topic", self.finds("TopicCommand", describe, summary), [("3", "86400000")])
        led = r"Partition: (\d) Leader: (\d+) Replicas: \S*\b\2\b\S* Isr: \S*\b\2\b"
        expect("led partitions", [found[0] for found in self.finds("TopicCommand", describe, led)], ["0", "1", "2"])
        for trouble in "under-replicated", "under-min-isr", "unavailable":
            self.prints("TopicCommand", f"--describe --{trouble}-partitions", [])

    def configs(self) -> None:
        topic = "--entity-type topics --entity-name orders"
        change = "--alter --add-config retention.bytes=1073741824 --delete-config retention.ms"
        self.prints("ConfigCommand", f"{topic} {change}", ["Completed updating config for topic orders."])
        changed = {"retention.bytes": "1073741824"}
        self.sandbox.wait_until("the new setting", lambda: self.cluster.settings("orders", changed) == changed)
        setting = r"^(\S+=\S*) sensitive=false"
        expect("settings", self.finds("ConfigCommand", f"{topic} --describe", setting), ["retention.bytes=1073741824"])
        policy = self.finds("ConfigCommand", f"{topic} --describe --all", r"^cleanup.policy=(\S+)")
        expect("a default among all settings", policy, ["delete"])

    def console(self) -> None:
        keyed = "--reader-property parse.key=true --reader-property key.separator=:"
        self.shell.run_alone("ConsoleProducer", f"--topic orders {keyed}", "".join(f"{line}\n" for line in LINES))
        keyed = "--formatter-property print.key=true --formatter-property key.separator=:"
        reading = f"--topic orders --group billing --from-beginning --max-messages {len(LINES)} {keyed}"
        expect("the console consumer", sorted(self.shell.run_alone("consumer.ConsoleConsumer", reading)), LINES)

    def groups(self) -> None:
        def positions() -> list[str]:
            """Each partition with its offset, end and lag."""
            return self.finds(GROUPS, "--describe --group billing", r"^billing orders (\d+ \d+ \d+ \d+) ")

        self.prints(GROUPS, "--list", ["billing"])
        self.prints(GROUPS, "--list --state empty", ["GROUP STATE", "billing Empty"])
        expect("the group", positions(), ["0 0 0 0", "1 3 3 0", "2 2 2 0"])
        reset = "--reset-offsets --group billing --topic orders --shift-by -2 --execute"
        expect("the reset", self.finds(GROUPS, reset, r"^billing orders (\d+ \d+)$"), ["0 0", "1 1", "2 0"])
        expect("the group after the reset", positions(), ["0 0 0 0", "1 1 3 2", "2 0 2 2"])
        self.prints(
            GROUPS, "--delete --group billing", ["Deletion of requested consumer groups ('billing') was successful."]
        )
        self.prints(GROUPS, "--list", [])

    def share_groups(self) -> None:
        def positions() -> list[str]:
            """Each partition with its start offset and lag."""
            found = self.finds(SHARE_GROUPS, "--describe --group mail", r"^mail orders (\d+) \S+ (\d+) (\d+)$")
            return [" ".join(numbers) for numbers in found]

        group, setting = "--entity-type groups --entity-name mail", "share.auto.offset.reset=earliest"
        changed = ["Completed updating config for group mail."]
        self.prints("ConfigCommand", f"{group} --alter --add-config {setting}", changed)
        reading = f"--topic orders --group mail --max-messages {len(LINES)}"
        bodies = [line.split(":")[1] for line in LINES]
        expect("the share consumer", sorted(self.shell.run_alone("consumer.ConsoleShareConsumer", reading)), bodies)
        expect("settings", self.finds("ConfigCommand", f"{group} --describe", r"^(\S+=\S*) sensitive=false"), [setting])

        self.prints(SHARE_GROUPS, "--list --state", ["GROUP STATE", "mail Empty"])
        self.prints(GROUPS, "--list", [])
        expect("the share group", positions(), ["0 0 0", "1 3 0", "2 2 0"])
        reset = "--reset-offsets --group mail --topic orders --to-earliest --execute"
        expect("its reset", self.finds(SHARE_GROUPS, reset, r"^mail orders (\d+ \d+)$"), ["0 0", "1 0", "2 0"])
        expect("the share group after the reset", positions(), ["0 0 0", "1 0 3", "2 0 2"])
        deletion = self.finds(SHARE_GROUPS, "--delete-offsets --group mail --topic orders", r"^orders (\w+)$")
        expect("the deletion of its offsets", (deletion, positions()), (["Successful"], []))
        deleted = ["Deletion of requested share groups ('mail') was successful."]
        self.prints(SHARE_GROUPS, "--delete --group mail", deleted)
        self.prints(SHARE_GROUPS, "--list", [])

    def offsets(self) -> None:
        # The latest time is that of neither the first nor the last message.
        start = int(time.time() * 1000) - 60_000
        self.cluster.publish("orders", [Record("k", "v", start + late, partition=0) for late in (0, 10, 30, 20)])
        self.prints("GetOffsetShell", "--topic orders", ["orders:0:4", "orders:1:3", "orders:2:2"])
        first = "--topic-partitions orders:0"
        self.prints("GetOffsetShell", f"{first} --time max-timestamp", ["orders:0:2"])
        self.prints("GetOffsetShell", f"{first} --time {start + 5}", ["orders:0:1"])

        cut = self.sandbox.folder / "cut.json"
        cut.write_text(json.dumps({"version": 1, "partitions": [{"topic": "orders", "partition": 0, "offset": 3}]}))
        starts = self.finds("DeleteRecordsCommand", f"--offset-json-file {cut}", r"^partition: (.*)")
        expect("the deletion", starts, ["orders-0 low_watermark: 3"])
        self.prints("GetOffsetShell", f"{first} --time earliest", ["orders:0:3"])

    def transactions(self) -> None:
        def states() -> list[str]:
            return self.finds(TRANSACTIONS, "list", r"^till \d+ \d+ (\w+)$")

        def open_from() -> list[str]:
            return self.finds(TRANSACTIONS, f"describe-producers {partition}", r"^\d+ \d+ -?\d+ \d+ \d+ (\d+)$")

        partition, start = "--topic orders --partition 0", self.cluster.ends("orders")[0]
        producer = self.cluster.transactional_producer("till")
        producer.begin_transaction()
        producer.produce("orders", "never paid", "k", partition=0)
        expect("publishes without an answer", producer.flush(PATIENCE), 0)
        expect("the transaction's state", states(), ["Ongoing"])
        described = r"^\d+ till \d+ \d+ (\w+ \d+) \d+ \d+ (\S+)$"
        found = self.finds(TRANSACTIONS, "describe --transactional-id till", described)
        expect("its state, timeout and partitions", found, [("Ongoing 60000", "orders-0")])
        expect("its first offset", open_from(), [str(start)])
        # Its coordinator knows it, so it does not hang however old it is.
        brokers = self.cluster.admin.list_topics(timeout=PATIENCE).brokers
        for scope in partition, *(f"--broker-id {broker}" for broker in brokers):
            hanging = self.finds(TRANSACTIONS, f"find-hanging {scope} --max-transaction-timeout 0", r"^orders .*")
            expect("hanging transactions", hanging, [])

        self.prints(TRANSACTIONS, "forceTerminateTransaction --transactionalId till", [])
        self.sandbox.wait_until("the transaction to end", lambda: not open_from())
        expect("its state afterwards", states(), ["Empty"])
        expect("its messages", [record for record in self.cluster.read("orders") if record.value == "never paid"], [])

    def log_dirs(self) -> None:
        report = json.loads(self.shell.run("LogDirsCommand", "--describe --topic-list orders")[-1])
        expect("brokers with folders", len(report["brokers"]), len(self.cluster.brokers))
        folders = [folder for broker in report["brokers"] for folder in broker["logDirs"]]
        expect("errors of folders", [folder["error"] for folder in folders if folder["error"]], [])
        filled = {entry["partition"] for folder in folders for entry in folder["partitions"] if entry["size"] > 0}
        expect("partitions with a size", filled, {"orders-0", "orders-1", "orders-2"})

    def cluster_id(self) -> None:
        self.prints("ClusterTool", "cluster-id", [f"Cluster ID: {self.cluster.admin.list_topics().cluster_id}"])
        endpoints = self.finds("ClusterTool", "list-endpoints", r"^\d+ (\S+ \d+) \S+ unfenced broker$")
        expect("endpoints", [endpoint.replace(" ", ":") for endpoint in endpoints], self.cluster.brokers)

    def api_versions(self) -> None:
        usable = r"^(\S+) \(id: \d+ .*-> \(\nProduce\(0\): \d+ to \d+ \[usable: \d+\],$"
        expect("brokers that serve Produce", self.finds("BrokerApiVersionsCommand", "", usable), self.cluster.brokers)

    def acls(self) -> None:
        # There are none. A Kafka without an authorizer says so with an error.
        code, output = self.shell.attempt("AclCommand", "--list")
        if (code, output.strip()) != (0, "") and "SecurityDisabledException" not in output:
            raise Failure(f"AclCommand --list has ended with {code}: {output[:300]}")

    def features(self) -> None:
        # Which features there are is the cluster's choice.
        feature = (
            r"Feature: \S+ SupportedMinVersion: \S+ SupportedMaxVersion: \S+ FinalizedVersionLevel: \S+ Epoch: \S+"
        )
        lines = self.shell.run("FeatureCommand", "describe")
        expect("lines that are no feature", [line for line in lines if not re.fullmatch(feature, line)], [])

    def delete_topic(self) -> None:
        self.prints("TopicCommand", "--delete --topic orders", [])
        self.sandbox.wait_until("the topic to go", lambda: not self.cluster.partitions("orders"))


def check(sandbox: Sandbox, cluster: Cluster) -> str:
    tour, failures = Tour(sandbox, cluster), []
    steps = [tour.topics, tour.configs, tour.console, tour.groups, tour.share_groups, tour.offsets, tour.transactions]
    steps += [tour.log_dirs, tour.cluster_id, tour.api_versions, tour.acls, tour.features, tour.delete_topic]
    for step in steps:
        try:
            step()
        except Failure as failure:
            failures.append(str(failure))
    if failures:
        raise Failure("; ".join(failures))
    return ", ".join(step.__name__.replace("_", " ") for step in steps)
