//! Share groups, where they are more than Kafka's. The judge compares the rest.

mod java;
pub(super) mod requests;

use kafka_protocol::ResponseError::{self, *};
use kafka_protocol::messages::*;
use serde_json::{Value, json};

use self::requests::*;
use super::wire::{Wire, text};
use crate::harness::{Cluster, Node, run, wait_for, wait_until};

const SUBSCRIPTION: &str = "/v1/topics/jobs/subscriptions/mail";

/// A member with a connection of its own.
pub(super) struct Member {
    pub(super) wire: Wire,
    seat: Seat,
}

impl Member {
    pub(super) fn new(mut wire: Wire, group: &str, member: &str, topic: &str) -> Self {
        let topics = wire.call(13, &MetadataRequest::default().with_topics(None)).topics;
        let topic = topics.iter().find(|it| it.name == Some(text(topic))).unwrap().topic_id;
        Self { wire, seat: Seat { group: group.into(), member: member.into(), topic, epoch: 0 } }
    }

    /// One of the group `mail`, which reads `jobs`.
    fn at(broker: &Node, member: &str) -> Self {
        Self::new(Wire::to(broker), "mail", member, "jobs")
    }

    fn joined(cluster: &Cluster, member: &str) -> Self {
        let mut member = Self::at(cluster.broker(), member);
        assert_eq!(member.join("jobs"), 0);
        member
    }

    /// Returns the error code.
    pub(super) fn join(&mut self, topic: &str) -> i16 {
        let joining = self.seat.heartbeat(0, Some(topic));
        wait_for("metadata", || {
            Some(self.wire.call(1, &joining).error_code).filter(|it| *it != CoordinatorLoadInProgress.code())
        })
    }

    #[track_caller]
    fn fetch_within(&mut self, wait_ms: i32, most: i32, acks: &[Ack]) -> Vec<Acquired> {
        let response = self.wire.call(2, &self.seat.fetch(most, acks).with_max_wait_ms(wait_ms));
        assert_eq!(response.error_code, 0, "{response:?}");
        let Some(partition) = response.responses.first().map(|topic| &topic.partitions[0]) else { return Vec::new() };
        assert_eq!((partition.error_code, partition.acknowledge_error_code), (0, 0), "{response:?}");
        assert_eq!(bodies(partition).len(), acquired(partition).len(), "only what is acquired is shown");
        acquired(partition)
    }

    /// Waits for some, and gives each as `BODY/COUNT`.
    #[track_caller]
    pub(super) fn fetch(&mut self, most: i32, acks: &[Ack]) -> Vec<String> {
        self.fetch_within(30_000, most, acks).iter().map(|(_, count, body)| format!("{body}/{count}")).collect()
    }

    /// Returns the partition's error code.
    fn acknowledge(&mut self, acks: &[Ack]) -> i16 {
        self.wire.call(2, &self.seat.acknowledge(acks)).responses[0].partitions[0].error_code
    }

    pub(super) fn set(&mut self, name: &str, value: &str) -> i16 {
        self.wire.call(1, &setting(&self.seat.group, &[(name, value)])).responses[0].error_code
    }
}

fn with_jobs() -> Cluster {
    let cluster = Cluster::dev();
    cluster.create_topic("jobs", json!({"partitions": 1}));
    cluster
}

fn subscribe(cluster: &Cluster, settings: Value) {
    cluster.broker().put(SUBSCRIPTION, settings).json(201);
}

fn publish(cluster: &Cluster, messages: impl IntoIterator<Item = Value>) {
    cluster.broker().post("/v1/topics/jobs/messages", Value::from_iter(messages)).json(201);
}

fn plain(bodies: &[&str]) -> Vec<Value> {
    bodies.iter().map(|body| json!({"body": body})).collect()
}

fn counts<const N: usize>(cluster: &Cluster, names: [&str; N]) -> [u64; N] {
    let described = cluster.broker().get(SUBSCRIPTION).json(200);
    names.map(|name| described[name].as_u64().unwrap())
}

#[test]
fn a_member_gets_the_priorities_delays_filter_and_dead_letters_of_a_subscription_that_exists() {
    let cluster = with_jobs();
    subscribe(&cluster, json!({"filter": {"headers": {"test": {"not": true}}}, "max_attempts": 2, "backoff": "1h"}));
    cluster.broker().put("/v1/topics/jobs/subscriptions/other", "").json(201);
    let (hidden, late) = (json!({"body": "hidden", "headers": {"test": "1"}}), json!({"body": "late", "delay": "1h"}));
    publish(
        &cluster,
        [json!({"body": "a"}), hidden, late, json!({"body": "b"}), json!({"body": "urgent", "priority": 9})],
    );
    let mut member = Member::joined(&cluster, "m");
    assert_eq!(member.fetch(1, &[]), ["urgent/1"]);
    assert_eq!(member.fetch(9, &[one(4, RELEASE)]), ["a/1", "b/1", "urgent/2"]);
    assert_eq!(member.acknowledge(&[one(0, ACCEPT), (3, 4, vec![REJECT, RELEASE])]), 0);
    wait_until("the letters", || counts(&cluster, ["acked", "delayed", "dead_lettered"]) == [1, 1, 2]);

    cluster.broker().post(&format!("{SUBSCRIPTION}/redrive"), "").json(200);
    wait_until("their return", || counts(&cluster, ["ready"]) == [2]);
    let mut returned = member.fetch(9, &[]);
    returned.sort();
    assert_eq!(returned, ["b/1", "urgent/1"]);
    publish(&cluster, [json!({"body": "soon", "delay": "300ms"})]);
    assert_eq!(member.fetch(9, &[(5, 6, vec![ACCEPT])]), ["soon/1"]);

    let mut other = Member::new(Wire::to(cluster.broker()), "other", "m", "jobs");
    assert_eq!(other.join("jobs"), 0);
    assert_eq!(other.fetch(9, &[]), ["a/1", "hidden/1", "b/1", "urgent/1", "soon/1"]);
}

#[test]
fn a_new_group_has_kafkas_defaults_and_its_settings_reach_its_subscription() {
    let cluster = with_jobs();
    publish(&cluster, plain(&["old"]));
    let mut member = Member::joined(&cluster, "m");
    let settings = || {
        let all = cluster.broker().get(SUBSCRIPTION).json(200);
        Value::from_iter(
            ["visibility_timeout", "max_attempts", "on_exhausted", "holds_retention"].map(|name| all[name].clone()),
        )
    };
    assert_eq!(settings(), json!(["30s", 5, "drop", false]));
    publish(&cluster, plain(&["new"]));
    assert_eq!(member.set("share.record.lock.duration.ms", "200"), 0);
    assert_eq!(member.set("share.delivery.count.limit", "2"), 0);
    assert_eq!(member.set("errors.deadletterqueue.topic.name", "failed"), 0);
    assert_eq!(settings(), json!(["200ms", 2, "dead_letter", false]));
    assert_eq!([member.fetch(9, &[]), member.fetch(9, &[])], [["new/1"], ["new/2"]]);
    wait_until("the letter", || counts(&cluster, ["dead_lettered"]) == [1]);
    assert_eq!(super::messages(&cluster, "failed", 0)[0]["body"], "new");

    let refused = [
        ("share.isolation.level", "read_uncommitted"),
        ("share.partition.max.record.locks", "2000"),
        ("share.heartbeat.interval.ms", "45000"),
        ("share.auto.offset.reset", "by_duration:-PT1H"),
        ("errors.deadletterqueue.copy.record.enable", "false"),
        ("consumer.session.timeout.ms", "50000"),
    ];
    assert_eq!(refused.map(|(name, value)| member.set(name, value)), [InvalidConfig.code(); 6]);

    // Settings outlast a restart, and count for a group that is yet to come, whatever its name.
    let odd = || Member::new(Wire::to(cluster.broker()), "eu/mail: 1", "m", "jobs");
    assert_eq!(odd().set("share.auto.offset.reset", "by_duration:PT1H"), 0);
    let broker = cluster.broker();
    broker.kill();
    broker.restart();
    let mut odd = odd();
    assert_eq!(odd.join("jobs"), 0);
    assert_eq!(odd.fetch(9, &[]), ["old/1", "new/1"]);
}

#[test]
fn a_group_that_is_deleted_takes_only_the_subscriptions_that_it_has_created() {
    let cluster = with_jobs();
    cluster.create_topic("own", json!({"partitions": 1}));
    subscribe(&cluster, json!({}));
    publish(&cluster, plain(&["kept"]));
    let mut member = Member::joined(&cluster, "m");
    assert_eq!(member.join("own"), 0);
    cluster.broker().get("/v1/topics/own/subscriptions/mail").json(200);
    assert_eq!(member.wire.call(1, &member.seat.heartbeat(-1, None)).error_code, 0);

    let deleted = member.wire.call(2, &DeleteGroupsRequest::default().with_groups_names(vec![text("mail")]));
    assert_eq!(deleted.results[0].error_code, 0);
    cluster.broker().get("/v1/topics/own/subscriptions/mail").json(404);
    assert_eq!(Member::joined(&cluster, "next").fetch(9, &[]), ["kept/1"]);
}

#[test]
fn a_fetch_waits_for_any_topic_and_starts_new_partitions_at_their_first_message() {
    let cluster = with_jobs();
    cluster.create_topic("bills", json!({"partitions": 1}));
    let mut member = Member::joined(&cluster, "m");
    let bills = Member::new(Wire::to(cluster.broker()), "mail", "n", "bills");
    assert_eq!(member.wire.call(1, &bills.seat.heartbeat(0, Some("bills"))).error_code, 0);
    run(&mut cluster.cli(&["topic", "grow", "bills", "--partitions", "2"])).success();
    let bill = |partition| {
        cluster.broker().post("/v1/topics/bills/messages", json!({"body": "due", "partition": partition})).json(201)
    };
    let mut fetch = |meanwhile: &dyn Fn()| {
        let mut request = member.seat.fetch(9, &[]).with_max_wait_ms(30_000);
        let second = share_fetch_request::FetchPartition::default().with_partition_index(1);
        request.topics.push(request.topics[0].clone().with_topic_id(bills.seat.topic).with_partitions(vec![second]));
        let id = member.wire.send(2, &request);
        meanwhile();
        let topics = member.wire.receive::<ShareFetchResponse>(id, 2).responses;
        Vec::from_iter(topics.iter().flat_map(|it| &it.partitions).flat_map(acquired).map(|it| it.2))
    };
    // The first partition is not in the session.
    bill(0);
    bill(1);
    assert_eq!(fetch(&|| {}), ["due"]);
    assert_eq!(fetch(&|| publish(&cluster, plain(&["job"]))), ["job"]);
    assert_eq!(fetch(&|| drop(bill(1))), ["due"]);
}

#[test]
fn messages_come_back_at_once_when_their_session_their_connection_or_their_broker_ends() {
    let cluster = Cluster::start(1, 1, 2);
    cluster.create_topic("jobs", json!({"partitions": 1, "replicas": 1}));
    subscribe(&cluster, json!({"visibility_timeout": "1h"}));
    publish(&cluster, plain(&["a", "b"]));
    let (owner, other) = (cluster.owner("jobs", 0), cluster.non_owner("jobs", 0));
    let [mut closing, mut cut, mut bereft] = ["closing", "cut", "bereft"].map(|id| Member::at(owner, id));
    assert_eq!(closing.fetch(9, &[]), ["a/1", "b/1"]);
    closing.seat.epoch = -1;
    assert_eq!(closing.acknowledge(&[one(0, ACCEPT)]), 0);
    assert_eq!(cut.fetch(9, &[]), ["b/2"]);
    cut.wire.send(2, &cut.seat.fetch(9, &[]).with_max_wait_ms(30_000));
    drop(cut);
    assert_eq!(bereft.fetch(9, &[]), ["b/3"]);

    let mut heir = Member::at(other, "heir");
    let refused = heir.wire.call(2, &heir.seat.fetch(9, &[]));
    assert_eq!(refused.responses[0].partitions[0].error_code, NotLeaderOrFollower.code());
    assert_eq!(format!("{}:{}", refused.node_endpoints[0].host, refused.node_endpoints[0].port), owner.kafka);
    owner.kill();
    let again = wait_for("the take-over", || {
        let topics = heir.wire.call(2, &heir.seat.fetch(9, &[])).responses;
        Some(acquired(&topics.first()?.partitions[0])).filter(|it| !it.is_empty())
    });
    assert_eq!(again, [(1, 4, "b".to_owned())]);
}

#[test]
fn what_a_member_gets_wrong_is_refused_and_settles_nothing() {
    let cluster = with_jobs();
    subscribe(&cluster, json!({"visibility_timeout": "1h"}));
    publish(&cluster, plain(&["a", "b"]));
    let [mut holder, mut stranger] = ["holder", "stranger"].map(|id| Member::joined(&cluster, id));
    assert_eq!(holder.fetch(9, &[]), ["a/1", "b/1"]);
    assert_eq!(stranger.fetch_within(0, i32::MAX, &[]), []);
    assert_eq!(stranger.fetch_within(i32::MIN, i32::MIN, &[]), []);
    let others: [(Ack, ResponseError); 3] = [
        (one(0, ACCEPT), InvalidRecordState),
        (one(1, RENEW), InvalidRecordState),
        (one(i64::MAX, REJECT), InvalidRecordState),
    ];
    for (ack, error) in others {
        assert_eq!(stranger.acknowledge(&[ack]), error.code());
    }
    assert_eq!(holder.acknowledge(&[(0, i64::MAX, vec![ACCEPT])]), InvalidRecordState.code());
    assert_eq!(holder.acknowledge(&[one(0, ACCEPT), (i64::MIN, 1, vec![ACCEPT])]), InvalidRequest.code());
    assert_eq!(holder.acknowledge(&[(0, 1, vec![ACCEPT, 77])]), InvalidRequest.code());
    assert_eq!(holder.set("share.renew.acknowledge.enable", "false"), 0);
    assert_eq!(holder.acknowledge(&[one(0, RENEW)]), InvalidRecordState.code());
    assert_eq!(
        holder.wire.call(2, &ShareFetchRequest::default().with_group_id(None)).error_code,
        InvalidRequest.code()
    );
    assert_eq!(counts(&cluster, ["in_flight", "acked"]), [2, 0]);

    cluster.broker().put("/v1/topics/jobs/subscriptions/solo", json!({"mode": "exclusive"})).json(201);
    let mut solo = Member::new(Wire::to(cluster.broker()), "solo", "m", "jobs");
    let refused = solo.wire.call(1, &solo.seat.heartbeat(0, Some("jobs")));
    assert!(refused.error_message.unwrap().contains("exclusive mode") && refused.error_code == InvalidRequest.code());
    assert_eq!(solo.join(&"t".repeat(250)), InvalidRequest.code());
}

#[test]
fn a_partition_whose_owner_has_no_kafka_port_is_served_through_another_broker() {
    let mut cluster = Cluster::plan(1, 1, 2);
    cluster.brokers[1].set_flag("--kafka-listen", "off");
    cluster.brokers[1].kafka = cluster.brokers[0].kafka.clone();
    cluster.start_all();
    cluster.create_topic("jobs", json!({"partitions": 2, "replicas": 1}));
    subscribe(&cluster, json!({}));
    let far = (0..2).find(|number| cluster.owner("jobs", *number).address == cluster.brokers[1].address).unwrap();
    publish(&cluster, (0..2).map(|number| json!({"body": number.to_string(), "partition": number})));
    let mut member = Member::at(&cluster.brokers[0], "m");
    let mut fetch = |acks: &[Ack]| {
        let mut request = member.seat.fetch(9, acks).with_max_wait_ms(30_000);
        request.topics[0].partitions[0].partition_index = far as i32;
        acquired(&member.wire.call(2, &request).responses[0].partitions[0])
    };
    assert_eq!([fetch(&[]), fetch(&[one(0, RELEASE)])], [1, 2].map(|count| vec![(0, count, far.to_string())]));
    assert_eq!(counts(&cluster, ["ready", "in_flight"]), [1, 1]);
}
