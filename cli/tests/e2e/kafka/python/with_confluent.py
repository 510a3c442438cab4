"""confluent-kafka, with its default settings but for checksums, which it verifies here."""

import time

from common import KAFKA, PATIENCE, chosen, create, rest, until
from confluent_kafka import (
    AcknowledgeType,
    Consumer,
    ConsumerGroupState,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Producer,
    ShareConsumer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewPartitions,
    NewTopic,
    OffsetSpec,
)

BASE = {"bootstrap.servers": KAFKA}


def consumer(group, **settings):
    return Consumer({**BASE, "group.id": group, "check.crcs": True, "auto.offset.reset": "earliest", **settings})


def take(reader, count):
    taken = []
    until(f"{count} messages", lambda: taken.extend(reader.consume(count - len(taken), 0.1)) or len(taken) == count)
    assert not any(message.error() for message in taken), [message.error() for message in taken]
    return taken


def publish(topic, messages, **settings):
    producer, errors = Producer({**BASE, **settings}), []
    for message in messages:
        producer.produce(topic, on_delivery=lambda error, _: errors.append(error), **message)
    assert producer.flush(PATIENCE) == 0 and errors == [None] * len(messages), errors


def done(futures):
    (future,) = futures.values()
    return future.result(PATIENCE)


def refused(futures, code, words=""):
    try:
        done(futures)
    except KafkaException as failure:
        assert failure.args[0].code() == code and words in failure.args[0].str(), failure
    else:
        raise AssertionError(f"not refused with {code}")


def messages_are_the_same_through_kafka_and_rest():
    create("orders")
    headers = [("by", b"a"), ("by", b""), ("by", None), ("raw", b"\xff")]
    reserved = [("tidelog-priority", b"7"), ("tidelog-deliver-at", b"5000"), ("tidelog-expires-at", b"6000")]
    sent = [
        {"key": b"", "value": None, "timestamp": 1000, "headers": headers},
        {"key": None, "value": b"", "timestamp": 3000, "headers": reserved},
        {"key": b"\xfe", "value": b"paid", "timestamp": 2000, "headers": None},
    ]
    publish("orders", sent)

    first, second, third = rest("GET", "topics/orders/partitions/0/messages")["messages"]
    shown = {"by": ["a", "", None], "raw": {"base64": "/w=="}}
    assert (first["key"], first["body"], first["headers"]) == ("", None, shown), first
    assert (second.get("key"), second["body"], second["headers"], second["priority"]) == (None, "", {}, 7), second
    assert (second["deliver_at"], second["expires_at"]) == ("1970-01-01T00:00:05.000Z", "1970-01-01T00:00:06.000Z")
    assert (third["key_base64"], third["timestamp"]) == ("/g==", "1970-01-01T00:00:02.000Z"), third
    copy = {"key": "", "body": None, "headers": shown, "timestamp": "1970-01-01T00:00:01Z"}
    rest("POST", "topics/orders/messages", copy, 201)

    reader = consumer("unused")
    reader.assign([TopicPartition("orders", 0, 0)])
    read = [
        {"key": it.key(), "value": it.value(), "timestamp": it.timestamp()[1], "headers": it.headers()}
        for it in take(reader, 4)
    ]
    assert read == [*sent, sent[0]], read
    found = [reader.offsets_for_times([TopicPartition("orders", 0, at)], PATIENCE)[0].offset for at in (0, 1001, 3001)]
    assert found == [0, 1, -1], found

    for acks in ("all", "1", "0"):
        publish("orders", [{"value": acks}] * 100, acks=acks)
        assert {message.value().decode() for message in take(reader, 100)} == {acks}


def topics_are_administered():
    admin = AdminClient(BASE)
    assert len(admin.describe_cluster().result(PATIENCE).nodes) == 2
    config = {"retention.ms": "60000", "retention.bytes": "1048576", "segment.bytes": "65536"}
    done(admin.create_topics([NewTopic("orders", 2, config=config)], validate_only=True))
    assert admin.list_topics(timeout=PATIENCE).topics == {}
    done(admin.create_topics([NewTopic("orders", 2, config=config)]))
    topic = rest("GET", "topics/orders")
    assert [topic[name] for name in ("replicas", "retention", "retention_bytes", "segment_bytes")] == [
        3,
        "1m",
        1 << 20,
        1 << 16,
    ], topic
    refused(admin.create_topics([NewTopic("orders", 2, config=config)]), KafkaError.TOPIC_ALREADY_EXISTS)
    refused(admin.create_topics([NewTopic("a/b", 1)]), KafkaError.TOPIC_EXCEPTION, "not a valid topic name")
    refused(admin.create_topics([NewTopic("other", 1, 6)]), KafkaError.INVALID_REPLICATION_FACTOR, "1, 3 or 5")
    refused(admin.create_topics([NewTopic("other", 1, config={"flush": "1"})]), KafkaError.INVALID_CONFIG, "flush")

    done(admin.create_partitions([NewPartitions("orders", 4)]))
    refused(admin.create_partitions([NewPartitions("orders", 3)]), KafkaError.INVALID_PARTITIONS, "only grow")
    assert len(admin.list_topics("orders", PATIENCE).topics["orders"].partitions) == 4

    publish("orders", [{"value": b"", "partition": 3, "timestamp": 1000 * at} for at in range(1, 6)])
    assert done(admin.delete_records([TopicPartition("orders", 3, 2)])).low_watermark == 2
    specs = [OffsetSpec.earliest(), OffsetSpec.latest(), OffsetSpec.for_timestamp(3500), OffsetSpec.for_timestamp(0)]
    found = [done(admin.list_offsets({TopicPartition("orders", 3): spec})) for spec in specs]
    assert [(it.offset, it.timestamp) for it in found] == [(2, -1), (5, -1), (3, 4000), (2, 3000)]

    changes = [
        ConfigEntry("cleanup.policy", "compact", incremental_operation=AlterConfigOpType.SET),
        ConfigEntry("retention.bytes", None, incremental_operation=AlterConfigOpType.DELETE),
    ]
    done(admin.incremental_alter_configs([ConfigResource("topic", "orders", incremental_configs=changes)]))
    described = done(admin.describe_configs([ConfigResource("topic", "orders")]))
    changed = {name: entry.value for name, entry in described.items() if not entry.is_default}
    assert changed == {"cleanup.policy": "compact", "retention.ms": "60000", "segment.bytes": "65536"}, changed
    refused(admin.delete_records([TopicPartition("orders", 3, 3)]), KafkaError.POLICY_VIOLATION)

    done(admin.delete_topics(["orders"]))
    refused(admin.delete_topics(["orders"]), KafkaError.UNKNOWN_TOPIC_OR_PART)
    assert admin.list_topics("orders", PATIENCE).topics["orders"].error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART


class Member:
    """A consumer of `orders` in the group `billing`, and what it has been told."""

    def __init__(self, **settings):
        self.consumer, self.revoked, self.read, self.errors = consumer("billing", **settings), [], [], []
        self.consumer.subscribe(["orders"], on_revoke=lambda _, taken: self.revoked.extend(taken))

    def poll(self):
        """Returns its partitions."""
        for message in self.consumer.consume(100, 0.05):
            (self.errors if message.error() else self.read).append(message)
        return {held.partition for held in self.consumer.assignment()}


def settle(members, shares):
    until(f"shares of {shares}", lambda: sorted(len(member.poll()) for member in members) == shares)


def a_group_shares_its_members_and_offsets_with_rest():
    create("orders", partitions=4)
    admin, members = AdminClient(BASE), [Member(**{"client.id": name}) for name in "ab"]
    settle(members, [2, 2])
    group = rest("GET", "groups/billing")
    holders = {member.consumer.memberid()[2:]: member.poll() for member in members}
    assert sorted(member["label"] for member in group["members"]) == ["a", "b"], group
    assert [it["partition"] in holders[it["member"]] and it["committed"] for it in group["partitions"]] == [None] * 4
    rest("GET", "topics/orders/partitions/0/offsets/billing", status=404)
    rest("PUT", "topics/orders/partitions/0/offsets/billing", {"committed": 0}, 409)

    described = done(admin.describe_consumer_groups(["billing"]))
    assert (described.state, described.partition_assignor) == (ConsumerGroupState.STABLE, "range")
    held = {it.member_id: {p.partition for p in it.assignment.topic_partitions} for it in described.members}
    # An id begins with the client's, so the range assignor has gone by those.
    assert {member_id[2:]: partitions for member_id, partitions in held.items()} == holders
    assert [(member_id[:2], min(partitions) == 0) for member_id, partitions in sorted(held.items())] == [
        ("a-", True),
        ("b-", False),
    ]
    assert [it.group_id for it in admin.list_consumer_groups().result(PATIENCE).valid] == ["billing"]
    refused(admin.delete_consumer_groups(["billing"]), KafkaError.NON_EMPTY_GROUP)

    publish("orders", [{"value": b"", "partition": number % 4} for number in range(40)])
    until("every message", lambda: sum(member.poll() and len(member.read) for member in members) == 40)
    for member in members:
        member.consumer.close()
        assert not member.errors
    assert rest("GET", "topics/orders/partitions/3/offsets/billing")["committed"] == 10
    assert done(admin.describe_consumer_groups(["billing"])).state == ConsumerGroupState.EMPTY

    rest("PUT", "topics/orders/partitions/3/offsets/billing", {"committed": 8}, 204)
    moved = ConsumerGroupTopicPartitions("billing", [TopicPartition("orders", 1, 9, metadata="replayed")])
    done(admin.alter_consumer_group_offsets([moved]))
    listed = done(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions("billing")])).topic_partitions
    assert [(it.offset, it.metadata or None) for it in listed] == [(10, None), (9, "replayed"), (10, None), (8, None)]
    successor = Member()
    until("what was set back", lambda: successor.poll() and len(successor.read) >= 3)
    assert sorted((it.partition(), it.offset()) for it in successor.read) == [(1, 9), (3, 8), (3, 9)]
    successor.consumer.close()

    done(admin.delete_consumer_groups(["billing"]))
    rest("GET", "groups/billing", status=404)
    refused(admin.delete_consumer_groups(["billing"]), KafkaError.GROUP_ID_NOT_FOUND)


def a_healthy_member_outlasts_its_session_timeout_and_is_assigned_once():
    create("orders", partitions=2)
    reader, assignments, read = consumer("billing", **{"session.timeout.ms": 6000}), [], []
    reader.subscribe(["orders"], on_assign=lambda _, given: assignments.append(len(given)))
    until("an assignment", lambda: reader.poll(0.1) or assignments)
    member, sent, stop_at = reader.memberid(), 0, time.monotonic() + 22
    while time.monotonic() < stop_at:
        rest("POST", "topics/orders/messages", {"body": str(sent)}, 201)
        sent += 1
        read += reader.consume(100, 0.5)
    read += take(reader, sent - len(read)) if len(read) < sent else []
    assert assignments == [2], assignments
    assert sorted(int(message.value()) for message in read) == list(range(sent))
    (shown,) = rest("GET", "groups/billing")["members"]
    assert f"rdkafka-{shown['id']}" == member and shown["coordinator"], shown


def a_commit_past_the_end_succeeds_and_skips_no_later_message():
    create("orders")
    publish("orders", [{"value": b"old"}] * 3)
    consumer("billing").commit(offsets=[TopicPartition("orders", 0, 5)], asynchronous=False)
    assert rest("GET", "topics/orders/partitions/0/offsets/billing")["committed"] == 3
    publish("orders", [{"value": b"new"}] * 4)
    assert [message.offset() for message in take(Member().consumer, 4)] == [3, 4, 5, 6]


def a_message_dated_2099_is_found_as_kafka_finds_it_until_it_is_gone():
    create("orders")
    admin, soon = AdminClient(BASE), int(time.time() * 1000) + 3_000
    for timestamp in (4_070_908_800_000, 1_000, soon):
        publish("orders", [{"value": b"", "timestamp": timestamp}])

    def first_since(at):
        return done(admin.list_offsets({TopicPartition("orders", 0): OffsetSpec.for_timestamp(at)})).offset

    assert [first_since(at) for at in (soon, soon + 10**9)] == [0, 0]
    done(admin.delete_records([TopicPartition("orders", 0, 1)]))
    assert [first_since(at) for at in (1_000, soon, soon + 1)] == [1, 2, -1]


def a_redrive_reaches_no_kafka_consumer_and_is_refused_to_a_kafka_group():
    create("orders")
    for group in ("billing", "native"):
        create(f"orders.{group}.group.dlq")
        rest("POST", f"topics/orders.{group}.group.dlq/messages", {"body": "failed"}, 201)
        rest("PUT", f"topics/orders/partitions/0/offsets/{group}", {"committed": 0}, 204)
    member = Member()
    settle([member], [1])
    assert "Kafka members" in rest("POST", "groups/billing/redrive", status=409)["error"]["message"]
    assert rest("POST", "groups/native/redrive") == {"redriven": 1}
    publish("orders", [{"value": b"later"}])
    until("a message", lambda: member.poll() and member.read)
    assert [(message.offset(), message.value()) for message in member.read] == [(1, b"later")]


def a_cooperative_member_gives_up_only_what_moves():
    create("orders", partitions=4)
    settings = {"partition.assignment.strategy": "cooperative-sticky", "heartbeat.interval.ms": 200}
    first = Member(**settings)
    publish("orders", [{"value": b"", "partition": number % 4} for number in range(40)])
    until("every message", lambda: first.poll() and len(first.read) == 40)
    second = Member(**settings)
    settle([first, second], [2, 2])
    assert sorted(it.partition for it in first.revoked) == sorted(second.poll())

    # What the first committed as it let go is where the second starts.
    publish("orders", [{"value": b"", "partition": number} for number in range(4)])
    until(
        "the new messages", lambda: first.poll() and second.poll() and len(first.read) == 42 and len(second.read) >= 2
    )
    assert [it.offset() for it in second.read] == [10, 10] and not first.errors + second.errors


def a_static_member_restarts_without_a_rebalance_and_fences_its_last_process():
    create("orders", partitions=4)

    def start(instance):
        return Member(**{"group.instance.id": instance, "heartbeat.interval.ms": 200})

    first, other = start("a"), start("b")
    settle([first, other], [2, 2])
    share, revoked = first.poll(), len(other.revoked)
    first.consumer.close()
    second = start("a")
    until("its partitions", lambda: other.poll() and second.poll() == share)
    third = start("a")
    until("its partitions", lambda: other.poll() and third.poll() == share)
    try:
        until("the fence", lambda: second.poll() is None or second.errors)
        error = second.errors[0].error()
    except KafkaException as failure:
        error = failure.args[0]
    assert "fenced" in error.str(), error
    assert len(other.revoked) == revoked and not other.errors
    assert sorted(member["instance"] for member in rest("GET", "groups/billing")["members"]) == ["a", "b"]


def change_protocol_and_back(assignor):
    create("orders", partitions=4)
    classic = {"partition.assignment.strategy": assignor, "heartbeat.interval.ms": 200}
    members, read = [Member(**classic) for _ in range(2)], []

    def read_a_message_of_each_partition():
        settle(members, [2, 2])
        publish("orders", [{"value": str(len(read) + it), "partition": it} for it in range(4)])
        until("the messages", lambda: [it.poll() for it in members] and sum(len(it.read) for it in members) >= 4)
        for member in members:
            assert not member.errors, [it.error() for it in member.errors]
            read.extend(int(message.value()) for message in member.read)
            member.read.clear()

    for settings in [{"group.protocol": "consumer"}] * 2 + [classic]:
        read_a_message_of_each_partition()
        members.pop(0).consumer.close()
        members.append(Member(**settings))
    read_a_message_of_each_partition()
    assert sorted(read) == list(range(16)), read


def an_eager_group_changes_its_protocol_member_by_member_and_reads_each_message_once():
    change_protocol_and_back("range")


def a_cooperative_group_changes_its_protocol_member_by_member_and_reads_each_message_once():
    change_protocol_and_back("cooperative-sticky")


def a_pattern_finds_later_topics_and_ranges_keep_their_partitions_together():
    create("eu.orders", partitions=4)
    create("us.eu.orders")
    members = [consumer("billing", **{"group.protocol": "consumer", "group.remote.assignor": "range"}) for _ in "ab"]
    for member in members:
        member.subscribe([r"^eu\..*"])

    def shares():
        assert not any(member.consume(1, 0.05) for member in members)
        return sorted(sorted((it.topic, it.partition) for it in member.assignment()) for member in members)

    def ranges(*topics):
        return [[(topic, number) for topic in topics for number in half] for half in [(0, 1), (2, 3)]]

    until("the first topic", lambda: shares() == ranges("eu.orders"))
    create("eu.payments", partitions=4)
    until("the later one", lambda: shares() == ranges("eu.orders", "eu.payments"))


def a_transaction_hides_its_messages_and_offsets_until_it_commits_and_fences_its_predecessor():
    create("orders")
    create("bills")
    publish("orders", [{"value": b"order"}])
    reader = consumer("billing", **{"enable.auto.commit": False})
    reader.subscribe(["orders"])
    take(reader, 1)

    def bill(value):
        producer = Producer({**BASE, "transactional.id": "billing"})
        producer.init_transactions(PATIENCE)
        producer.begin_transaction()
        producer.produce("bills", value)
        offsets = reader.position(reader.assignment())
        producer.send_offsets_to_transaction(offsets, reader.consumer_group_metadata(), PATIENCE)
        assert producer.flush(PATIENCE) == 0
        return producer

    zombie, successor = bill(b"fenced"), bill(b"billed")
    try:
        zombie.commit_transaction(PATIENCE)
    except KafkaException as failure:
        assert failure.args[0].code() == KafkaError._FENCED, failure
    else:
        raise AssertionError("a fenced producer has committed")
    assert rest("GET", "topics/bills/partitions/0/messages?offset=0")["messages"] == []
    everything, committed = consumer("all", **{"isolation.level": "read_uncommitted"}), consumer("committed")
    everything.subscribe(["bills"])
    committed.subscribe(["bills"])
    assert [message.value() for message in take(everything, 2)] == [b"fenced", b"billed"]

    successor.commit_transaction(PATIENCE)
    assert take(committed, 1)[0].value() == b"billed"
    assert reader.committed([TopicPartition("orders", 0)], PATIENCE)[0].offset == 1


def a_share_consumer_gets_only_what_is_committed_and_again_what_it_releases() -> None:
    create("jobs", partitions=1)
    rest("PUT", "topics/jobs/subscriptions/mail", {"on_exhausted": "drop"}, 201)
    producer = Producer({**BASE, "transactional.id": "till", "compression.type": "zstd"})
    producer.init_transactions(PATIENCE)
    for bodies, end in (["aborted"], producer.abort_transaction), (list("abcde"), producer.commit_transaction):
        producer.begin_transaction()
        for body in bodies:
            producer.produce("jobs", body)
        assert producer.flush(PATIENCE) == 0
        end(PATIENCE)

    # The two that are released come again as two parts of one stored batch.
    seen, verdicts = [], {"b1": AcknowledgeType.RELEASE, "c1": AcknowledgeType.REJECT, "d1": AcknowledgeType.RELEASE}
    settings = {"group.id": "mail", "check.crcs": True, "share.acknowledgement.mode": "explicit"}
    with ShareConsumer({**BASE, **settings}) as reader:

        def work() -> bool:
            for message in reader.poll(0.1):
                assert not message.error(), message.error()
                seen.append(f"{message.value().decode()}{message.delivery_count()}")
                reader.acknowledge(message, verdicts.get(seen[-1], AcknowledgeType.ACCEPT))
            assert not any(reader.commit_sync(PATIENCE).values())
            return len(seen) >= 7

        reader.subscribe(["jobs"])
        until("seven deliveries", work)
    assert sorted(seen) == ["a1", "b1", "b2", "c1", "d1", "d2", "e1"], seen
    counts = rest("GET", "topics/jobs/subscriptions/mail")
    assert [counts[name] for name in ("acked", "dropped", "backlog")] == [4, 1, 0], counts


if __name__ == "__main__":
    chosen(globals())()
