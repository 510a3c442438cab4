//! The life of a share group, on a topic of its own. No lock ends while it lasts.

use std::collections::BTreeSet;

use kafka_protocol::messages::*;
use tidelog_proto::Message;
use tidelog_proto::batch::Compression;

use super::side::Side;
use crate::harness::{wait_for, wait_until};
use crate::kafka::share::requests::*;
use crate::kafka::wire::{batch, publishing, text};

/// For a fetch that may find nothing. Kafka does some of its work only after it has answered.
const SHORT_WAIT_MS: i32 = 150;

const SETTINGS: [(&str, &[&str]); 6] = [
    ("share.auto.offset.reset", &["latest", "by_duration:P1DT2H", "by_duration:1h", "none"]),
    ("share.record.lock.duration.ms", &["20000", "0", "long"]),
    ("share.delivery.count.limit", &["3", "0"]),
    ("share.renew.acknowledge.enable", &["false", "no"]),
    ("share.session.timeout.ms", &["50000", "1"]),
    ("share.no.such.setting", &["1"]),
];

/// A member, and the offsets that it holds.
struct Worker {
    seat: Seat,
    held: BTreeSet<i64>,
}

/// What one life has come to.
struct Life {
    topic: String,
    version: i16,
    /// The offsets that a fetch must find.
    available: BTreeSet<i64>,
    /// Those that are on their last delivery.
    repeated: BTreeSet<i64>,
}

pub(super) fn live(side: &mut Side) {
    let name = format!("shared-{}-{}", side.seed, side.step);
    let topic = create_topics_request::CreatableTopic::default().with_name(text(&name)).with_num_partitions(1);
    let settings = [
        ("share.auto.offset.reset", "earliest"),
        ("share.delivery.count.limit", "2"),
        ("share.record.lock.duration.ms", "60000"),
    ];
    side.call(1, &setting(&name, &settings));
    side.change(7, &CreateTopicsRequest::default().with_topics(vec![topic.with_replication_factor(1)]));
    let (version, available, repeated) = (side.version::<ShareFetchRequest>(), BTreeSet::new(), BTreeSet::new());
    let mut life = Life { topic: name.clone(), version, available, repeated };
    let mut workers = ["AAAAAAAAAAAAAAAAAAAAAQ", "AAAAAAAAAAAAAAAAAAAAAg"].map(|member| {
        let seat = Seat { group: name.clone(), member: member.into(), topic: side.id(&text(&name)), epoch: 0 };
        Worker { seat, held: BTreeSet::new() }
    });
    let epochs = workers.each_ref().map(|worker| join(side, &worker.seat, &name));
    life.publish(side);
    for _ in 0..25 {
        let worker = &mut workers[side.pick(&[0, 1])];
        match side.pick(&["publish", "fetch", "fetch", "fetch", "ack", "ack", "close", "err", "err"]) {
            "publish" => life.publish(side),
            _ if worker.seat.epoch == 0 => life.fetch(side, worker),
            "fetch" => life.fetch(side, worker),
            "ack" => {
                let acks = life.settle_some(side, worker, life.version >= 2);
                side.call(life.version, &worker.seat.acknowledge(&acks));
            }
            "close" => life.close(side, worker),
            _ => life.err(side, worker),
        }
    }
    side.call(1, &workers[0].seat.heartbeat(epochs[0] + 50, None));
    side.call(1, &Seat { member: "stranger".into(), ..workers[0].seat.clone() }.heartbeat(1, None));
    side.call(1, &workers[0].seat.heartbeat(0, None));
    administer(side, &name);
    for worker in &mut workers {
        life.close(side, worker);
        side.call(1, &worker.seat.heartbeat(-1, None));
    }
    administer(side, &name);
}

/// Returns the member's epoch. Kafka assigns a partition only once it has stored that.
fn join(side: &mut Side, seat: &Seat, topic: &str) -> i32 {
    let mut epoch = 0;
    let (request, response) = wait_for("an assignment", || {
        let request = seat.heartbeat(epoch, Some(topic));
        let response = side.aside(1, &request);
        epoch = response.member_epoch;
        response.assignment.as_ref().is_some_and(|it| !it.topic_partitions.is_empty()).then_some((request, response))
    });
    side.note(1, &request, &response);
    epoch
}

impl Life {
    fn publish(&mut self, side: &mut Side) {
        let messages = Vec::from_iter((0..side.pick(&[1, 3, 6])).map(|number| Message::new(number.to_string())));
        let request = publishing(&self.topic, batch(&messages, side.pick(&[Compression::None, Compression::Gzip])));
        let first = side.call(8, &request).responses[0].partition_responses[0].base_offset;
        self.available.extend(first..first + messages.len() as i64);
    }

    /// Batches are compared by the messages that are acquired of them.
    fn fetch(&mut self, side: &mut Side, worker: &mut Worker) {
        let acks = self.settle_some(side, worker, false);
        let is_limited = self.version >= 2 && side.one_in(2);
        let request = worker.seat.fetch(if is_limited { side.pick(&[1, 2, 4]) } else { 500 }, &acks);
        let wait_ms = if self.available.is_empty() { SHORT_WAIT_MS } else { 10_000 };
        let request = request.with_share_acquire_mode(is_limited.into()).with_max_wait_ms(wait_ms);
        let mut response = side.aside(self.version, &request);
        for partition in response.responses.iter_mut().flat_map(|topic| &mut topic.partitions) {
            let acquired = acquired(partition);
            worker.held.extend(acquired.iter().map(|it| it.0));
            self.repeated.extend(acquired.iter().filter(|it| it.1 > 1).map(|it| it.0));
            (partition.records, partition.acquired_records) = (Some(format!("{acquired:?}").into()), Vec::new());
        }
        self.available.retain(|offset| !worker.held.contains(offset));
        side.note(self.version, &request, &response);
    }

    fn settle_some(&mut self, side: &mut Side, worker: &mut Worker, may_renew: bool) -> Vec<Ack> {
        let mut acks = Vec::<Ack>::new();
        for offset in worker.held.clone() {
            let kind = match side.pick(&[ACCEPT, ACCEPT, RELEASE, REJECT, RENEW]) {
                RENEW if !may_renew => continue,
                kind => kind,
            };
            worker.held.retain(|held| *held != offset || kind == RENEW);
            self.available.extend((kind == RELEASE && !self.repeated.contains(&offset)).then_some(offset));
            match acks.last_mut().filter(|last| last.1 + 1 == offset && !side.one_in(3)) {
                Some((_, last, kinds)) => {
                    *last = offset;
                    kinds.push(kind);
                }
                None => acks.push(one(offset, kind)),
            }
        }
        acks
    }

    fn close(&mut self, side: &mut Side, worker: &mut Worker) {
        let acks = self.settle_some(side, worker, false);
        worker.seat.epoch = -1;
        side.call(self.version, &worker.seat.acknowledge(&acks));
        let released = &std::mem::take(&mut worker.held) - &self.repeated;
        self.available.extend(released);
    }

    /// A request that changes nothing but perhaps the session's epoch.
    fn err(&self, side: &mut Side, worker: &mut Worker) {
        let (seat, version) = (&mut worker.seat, self.version);
        let unheld = self.available.first().copied().unwrap_or(900);
        match side.pick(&[0, 1, 2, 3, 4, 5, 6, 7]) {
            0 => drop(side.call(version, &Seat { epoch: seat.epoch + 5, ..seat.clone() }.fetch(1, &[]))),
            1 => drop(
                side.call(version, &Seat { member: "AAAAAAAAAAAAAAAAAAAAAw".into(), ..seat.clone() }.fetch(1, &[])),
            ),
            2 => drop(side.call(version, &Seat { epoch: 0, ..seat.clone() }.acknowledge(&[]))),
            3 => drop(side.call(version, &Seat { epoch: 0, ..seat.clone() }.fetch(1, &[one(0, ACCEPT)]))),
            4 => drop(side.call(version, &seat.acknowledge(&[one(unheld, ACCEPT)]))),
            5 => drop(side.call(version, &seat.acknowledge(&[one(unheld, 9)]))),
            6 => drop(side.call(version, &seat.acknowledge(&[(3, 2, vec![ACCEPT])]))),
            _ => drop(side.call(version, &seat.acknowledge(&[(0, 2, vec![ACCEPT, ACCEPT])]))),
        }
    }
}

/// What Kafka's tools ask, of a group that may or may not have members.
fn administer(side: &mut Side, name: &str) {
    let describing = ShareGroupDescribeRequest::default().with_group_ids(vec![text(name), text("never")]);
    side.call(1, &describing);
    let listing = ListGroupsRequest::default().with_types_filter(vec![text("Share")]);
    let mut listed = side.aside(5, &listing);
    listed.groups.retain(|group| group.group_id.as_str() == name);
    side.note(5, &listing, &listed);
    if side.call(0, &altering_offsets(name, name, 1)).error_code == 0 {
        wait_until("a lag", || side.aside(1, &describing_offsets(name)).groups[0].topics[0].partitions[0].lag >= 0);
        let version = side.version::<DescribeShareGroupOffsetsRequest>();
        side.call(version, &describing_offsets(name));
    }
    if side.one_in(2) {
        side.call(0, &deleting_offsets(name, name));
    }
    side.call(2, &DeleteGroupsRequest::default().with_groups_names(vec![text(name)]));
    side.call(1, &describing);
}

pub(super) fn configure(side: &mut Side) {
    let group = format!("configured {} {}", side.seed, side.step);
    for (name, values) in SETTINGS {
        let value = side.pick(values);
        side.call(1, &setting(&group, &[(name, value)]));
    }
    side.change(1, &setting(&group, &[("share.heartbeat.interval.ms", "6000")]));
    let resource = describe_configs_request::DescribeConfigsResource::default().with_resource_type(32);
    let names = SETTINGS.iter().map(|it| it.0).chain(["share.heartbeat.interval.ms", "share.isolation.level"]);
    let resource = resource.with_resource_name(text(&group)).with_configuration_keys(Some(names.map(text).collect()));
    side.call(4, &DescribeConfigsRequest::default().with_resources(vec![resource]));
    let listing = ListConfigResourcesRequest::default().with_resource_types(vec![side.mostly(32, &[3])]);
    side.call(1, &listing);
}
