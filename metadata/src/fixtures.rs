//! What the stored fixtures hold: every kind of record and of removal, with every field set somewhere.
//!
//! No value is taken from a default of settings, which a later release may change.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use tidelog_proto::access::{Digest, Right, Secret, Token, TokenSettings};
use tidelog_proto::subscription::{Condition, Filter, Mode, OnExhausted, Overflow};
use tidelog_proto::wire::state::v1::Tally;
use tidelog_proto::{
    ClaimId, ClusterId, EntryId, Epoch, GroupId, LogKind, MemberId, NodeId, Offset, PartitionId, Position, ProducerId,
    Release, SegmentId, SubscriptionId, SubscriptionSettings, Timestamp, TopicId, TopicSettings,
};

use crate::wire::pb;
use crate::{
    Attachment, Catalog, Change, Claim, Counters, Deferral, Deletion, Floor, Group, GroupMember, Growth, KafkaTerms,
    Manifest, Mirror, Node, NodeRole, Note, Object, Partition, Pending, PendingOffsets, Registration, Roster, Seal,
    Seat, Segment, Sleeper, Store, Subscription, Terms, Topic, Turn, Upkeep, Work,
};

const BOOKIE: NodeId = NodeId(0xb1);
const BROKER: NodeId = NodeId(0xc1);
const TOPIC: TopicId = TopicId(1);
const PARTITION: PartitionId = PartitionId(2);
const GROUP: GroupId = GroupId(3);
const STREAM: Attachment = Attachment { broker: BROKER, token: 0x51 };
const TIME: Timestamp = Timestamp(1_700_000_000_000);

/// The catalog of all the [`records`], at version zero.
pub(crate) fn catalog() -> Catalog {
    let mut catalog = Catalog::default();
    records().into_iter().for_each(|change| catalog.apply(change));
    catalog
}

pub(crate) fn records() -> Vec<Change> {
    let counters = Counters {
        cluster: ClusterId(0x2a),
        last_topic: TopicId(11),
        last_partition: PartitionId(12),
        last_group: GroupId(13),
        last_subscription: SubscriptionId(14),
        format: 1,
        token_changes: 15,
        time: None,
    };
    let cluster = vec![Change::Counters(counters), token()];
    [cluster, nodes(), topics(), partitions(), segments(), tiering(), groups(), kafka(), subscriptions()].concat()
}

/// What format 2 records in order to tell one past of a cluster from another.
pub(crate) fn history() -> Vec<Change> {
    let turn = Turn { number: 17, token: 0x54 };
    let upkeep = Upkeep { losses: 3, ..Upkeep::default() };
    vec![
        Change::Progress(BOOKIE, 4096),
        Change::Partition(Partition { upkeep, ..Partition::new(PARTITION, TOPIC, 0) }),
        Change::Store(Store { turn, cleared_claim: ClaimId(8), ..Store::default() }),
    ]
}

pub(crate) fn removals() -> Vec<Change> {
    let (topic, partition, group, subscription) = (TopicId(11), PartitionId(12), GroupId(13), SubscriptionId(14));
    vec![
        Change::NodeRemoved(NodeId(0xb2)),
        Change::TopicRemoved(topic),
        Change::PartitionRemoved(partition),
        Change::SegmentRemoved(SegmentId { partition, log: LogKind::Queues, number: 1 }),
        Change::ClaimRemoved(ClaimId(6)),
        Change::GroupRemoved(group),
        Change::MemberRemoved((group, MemberId(0xe9))),
        Change::OffsetRemoved((group, partition)),
        Change::Roster(group, None),
        Change::Note((group, partition), None),
        Change::SubscriptionRemoved((topic, subscription)),
        Change::FloorRemoved((partition, subscription)),
        Change::TokenRemoved(Digest([7; 32])),
    ]
}

/// Its digest is worked out, so that a secret which was issued keeps finding its token.
fn token() -> Change {
    let grants = [(Right::Produce, "orders"), (Right::Consume, "eu.*"), (Right::Admin, "mine"), (Right::Monitor, "*")];
    let settings = TokenSettings {
        grants: grants.map(|(right, topics)| (right, topics.parse().unwrap())).into(),
        consumers: vec!["billing*".parse().unwrap()],
        transactional_ids: Vec::new(),
        max_requests: 100,
        max_bytes: 1 << 20,
        ..TokenSettings::default()
    };
    let secret: Secret = "the-secret-of-the-fixtures".parse().unwrap();
    let token = Arc::new(Token { name: "shop".into(), settings, created_at: Some(Timestamp(1_500)), expires_at: None });
    Change::Token(Arc::new(crate::Credential {
        digest: secret.digest(),
        token,
        is_replaced: false,
        scram: Default::default(),
    }))
}

/// The same, after `change`.
fn token_with(change: impl FnOnce(&mut crate::Credential, &mut Token)) -> Change {
    let Change::Token(credential) = token() else { panic!("the change is of another kind") };
    let (mut credential, mut token) = (crate::Credential::clone(&credential), Token::clone(&credential.token));
    change(&mut credential, &mut token);
    Change::Token(Arc::new(crate::Credential { token: Arc::new(token), ..credential }))
}

#[test]
fn what_a_token_has_for_expiry_and_logins_keeps_opening() {
    let change = token_with(|credential, token| {
        (credential.is_replaced, credential.scram, token.expires_at) = (true, "keys".into(), Some(Timestamp(9_000)));
        let settings = &mut token.settings;
        settings.lifetime = Some(std::time::Duration::from_secs(60));
        (settings.claims, settings.certificates) = (vec!["groups=billing".into()], vec!["billing.internal".into()]);
    });
    expect_changes(include_bytes!("../fixtures/changes-logins-v2"), vec![change]);
}

fn nodes() -> Vec<Change> {
    let registration = |id, role| Registration {
        id,
        role,
        address: "inside:7650".into(),
        client_address: "outside:7650".into(),
        kafka_address: "outside:9092".into(),
        zone: "a".into(),
        release: Release { version: "0.1.0".into(), format: 1 },
    };
    let (bookie, broker) = (registration(BOOKIE, NodeRole::Bookie), registration(BROKER, NodeRole::Broker));
    vec![
        Change::Node(Node {
            registration: bookie,
            up: false,
            leaving: true,
            lost: true,
            writable: true,
            free_bytes: 9,
            reserve_bytes: 0,
        }),
        Change::Node(Node {
            registration: broker,
            up: true,
            leaving: true,
            lost: false,
            writable: false,
            free_bytes: 0,
            reserve_bytes: 0,
        }),
    ]
}

fn topics() -> Vec<Change> {
    let settings = TopicSettings {
        partitions: 3,
        replicas: 5,
        retention: Duration::from_millis(3_600_500),
        retention_bytes: 1 << 30,
        compact: false,
        segment_bytes: 1 << 20,
        segment_age: Duration::from_secs(60),
        tombstone_grace: Duration::from_secs(120),
        drop_settled: true,
        // The first format has none of these.
        expire_compacted: false,
        compaction_delay: Duration::ZERO,
        compaction_deadline: Duration::ZERO,
        dirty_percent: 50,
        append_time: false,
        max_timestamp_age: Duration::ZERO,
        max_timestamp_lead: Duration::ZERO,
        max_message_bytes: 8 << 20,
    };
    let growing = Topic {
        id: TOPIC,
        name: "orders".into(),
        settings,
        partitions: vec![PARTITION, PartitionId(3), PartitionId(4)],
        creation_token: 7,
        growths: vec![Growth { ends: vec![Offset(6)] }],
        growing_from: vec![Epoch(5), Epoch(2)],
        former_partitions: Vec::new(),
        kafka_settings: Default::default(),
        deletion: None,
        restores: 0,
        mirror: None,
    };
    let settings = TopicSettings { compact: true, drop_settled: false, ..settings };
    [growing, Topic::new(TopicId(2), "table".into(), settings)].map(|topic| Change::Topic(Arc::new(topic))).into()
}

fn partitions() -> Vec<Change> {
    let upkeep = Upkeep {
        checkpoint: Some((5, EntryId(2))),
        covered: 6,
        seal_before: 7,
        seal_queues_before: 0,
        compacted_to: Offset(9),
        holes: vec![Offset(9)..Offset(20), Offset(30)..Offset(40)],
        hidden: 1,
        losses: 0,
        ..Upkeep::default()
    };
    let partition = Partition {
        id: PARTITION,
        topic: TOPIC,
        number: 0,
        owner: Some(BROKER),
        epoch: Epoch(5),
        successor: Some(NodeId(0xc2)),
        start: Offset(4),
        next_segments: [8, 6, 7],
        upkeep,
    };
    vec![Change::Partition(partition), Change::Partition(Partition::new(PartitionId(3), TOPIC, 1))]
}

fn segments() -> Vec<Change> {
    let seal = Seal {
        end: EntryId(3),
        first_offset: Offset(4),
        next_offset: Offset(9),
        latest_timestamp: Timestamp(TIME.0 + 1),
        appended_at: Timestamp(TIME.0 + 2),
        size_bytes: 512,
        has_transactions: false,
    };
    let object = Object {
        claim: ClaimId(6),
        size_bytes: 700,
        index_at: 600,
        level: 1,
        oldest_tombstone: Some(TIME),
        manifest: None,
        carrier: None,
    };
    let segment = |log, ensemble, seal, object| {
        let id = SegmentId { partition: PARTITION, log, number: 5 };
        Change::Segment(Segment { id, epoch: Epoch(4), ensemble, seal, sealed_at: None, object })
    };
    vec![
        segment(LogKind::Messages, Vec::new(), Some(seal), Some(object)),
        segment(LogKind::State, vec![BOOKIE], Some(seal), None),
        segment(LogKind::Queues, vec![NodeId(0xb3), BOOKIE, NodeId(0xb4)], None, None),
    ]
}

fn tiering() -> Vec<Change> {
    let store = Store {
        url: "s3://bucket".into(),
        recoveries: 2,
        last_claim: ClaimId(9),
        recorded_objects: 4,
        broken_claims: 3,
        problem: "503".into(),
        ..Store::default()
    };
    let claim = |id, work| {
        let id = ClaimId(id);
        Change::Claim(Claim {
            id,
            bookie: BOOKIE,
            work,
            partition: PARTITION,
            segments: 3..=5,
            granted_at: TIME,
            is_for_bookies: false,
        })
    };
    vec![Change::Store(store), claim(7, Work::Upload), claim(8, Work::Merge), claim(9, Work::Compact)]
}

fn groups() -> Vec<Change> {
    let terms = Terms {
        instance: "billing-0".into(),
        label: "host".into(),
        topics: [TOPIC, TopicId(2)].into(),
        session_timeout: Duration::from_millis(1_500),
        processing_timeout: Duration::from_secs(60),
        kafka: None,
    };
    let member = GroupMember {
        key: (GROUP, MemberId(0xe1)),
        terms,
        attachment: Some(STREAM),
        assignment: 6,
        assigned: [PARTITION].into(),
        revoked: [(PartitionId(3), 5)].into(),
    };
    vec![
        Change::Group(Arc::new(Group { id: GROUP, name: "billing".into() })),
        Change::Member(Arc::new(member)),
        Change::Offset((GROUP, PARTITION), Offset(8)),
    ]
}

fn kafka() -> Vec<Change> {
    let seat = Seat {
        instance: "billing-0".into(),
        client: "rdkafka".into(),
        host: String::new(),
        session_timeout: Duration::from_secs(45),
        rebalance_timeout: Duration::from_secs(300),
        protocols: vec![("sticky".into(), "first".into()), ("range".into(), "second".into())],
        assignment: "assignment".into(),
    };
    let roster = Roster {
        token: 0x52,
        coordinator: BROKER,
        generation: 4,
        is_rebalancing: true,
        protocol_type: "consumer".into(),
        protocol: "range".into(),
        leader: MemberId(0xe1),
        seats: [(MemberId(0xe1), seat)].into(),
    };
    vec![
        Change::Roster(GROUP, Some(Arc::new(roster))),
        Change::Note((GROUP, PARTITION), Some(Note { offset: Offset(8), text: "noted".into(), leader_epoch: None })),
    ]
}

fn subscriptions() -> Vec<Change> {
    let key = Condition { equals: vec!["k".into()], prefixes: vec!["eu-".into()], negate: true };
    let header = Condition { equals: vec!["paid".into()], ..Condition::default() };
    let filter = Filter { key: Some(key), headers: [("type".into(), header)].into() };
    // Each choice is made once, and each flag is set in a subscription of its own.
    let choices = [
        (1, Mode::Shared, Position::Earliest, OnExhausted::DeadLetter, Overflow::DropOldest),
        (2, Mode::Fifo, Position::Latest, OnExhausted::BlockKey, Overflow::Reject),
        (3, Mode::KeyShared, Position::Offset(Offset(5)), OnExhausted::Drop, Overflow::Reject),
        (4, Mode::Exclusive, Position::Time(TIME), OnExhausted::Drop, Overflow::Reject),
    ];
    let subscriptions = choices.map(|(id, mode, from, on_exhausted, overflow)| {
        let settings = SubscriptionSettings {
            mode,
            from,
            visibility_timeout: Duration::from_secs(45),
            max_attempts: 7,
            backoff: Duration::from_millis(250),
            on_exhausted,
            dead_letter_topic: "failed".into(),
            filter: filter.clone(),
            ttl: Duration::from_secs(600),
            max_length: 1_000,
            overflow,
            dead_letter_expired: id == 1,
            dead_letter_overflowed: id == 2,
            at_most_once: id == 3,
            holds_retention: id == 4,
            fair: false,
        };
        Change::Subscription(Arc::new(Subscription {
            key: (TOPIC, SubscriptionId(id)),
            name: format!("queue-{id}"),
            settings,
            revision: 9,
            token: 0x53,
            is_temporary: id == 4,
            workers: vec![STREAM],
            former_dead_letter_topics: Vec::new(),
            former_filters: Vec::new(),
            sqs: None,
            deletion: None,
            restores: 0,
        }))
    });
    let floor = Change::Floor((PARTITION, SubscriptionId(4)), Floor { generation: 3, offset: Offset(7) });
    subscriptions.into_iter().chain([floor]).collect()
}

/// What format 2 has added to keep the catalog small and quiet: a manifest, its claims, a commit and sleeping queues.
pub(crate) fn for_size() -> Vec<Change> {
    let manifest = Some(Manifest { first_segment: 2, objects: 3, page_depth: 0 });
    let (seal, object) = (Some(Seal::default()), Some(Object { claim: ClaimId(6), manifest, ..Object::default() }));
    let id = SegmentId { partition: PARTITION, log: LogKind::Messages, number: 5 };
    let claim = |work| Claim {
        id: ClaimId(7),
        bookie: NodeId(1),
        work,
        partition: PARTITION,
        segments: 2..=5,
        granted_at: TIME,
        is_for_bookies: false,
    };
    let tally = Tally { acked: 1, expired: 2, overflowed: 3, dropped: 4, removed: 5, purged: 6 };
    let mut partition = Partition::new(PARTITION, TOPIC, 0);
    partition.upkeep.sleepers = Some(Arc::new([(SubscriptionId(4), Sleeper { tally, has_letters: true })].into()));
    vec![
        Change::Segment(Segment { id, epoch: Epoch(4), ensemble: Vec::new(), seal, sealed_at: None, object }),
        Change::Claim(claim(Work::Archive)),
        Change::Claim(claim(Work::Recall)),
        Change::Commit((GroupId(1), PARTITION), Some(Offset(0))),
        Change::Commit((GroupId(1), PARTITION), None),
        Change::Partition(partition),
    ]
}

#[test]
fn manifests_commits_and_sleeping_queues_keep_opening() {
    expect_changes(include_bytes!("../fixtures/changes-manifests-commits-sleep-v2"), for_size());
}

/// What format 2 has added for Kafka 4: more settings, members that the leader assigns to, hosts and leader epochs.
fn for_kafka_4() -> Vec<Change> {
    let [Change::Topic(topic), Change::Member(member), Change::Roster(_, Some(roster))] =
        [topics().remove(1), groups().remove(1), kafka().remove(0)]
    else {
        panic!("the changes are of other kinds");
    };
    let (mut topic, mut member, mut roster) =
        (Topic::clone(&topic), GroupMember::clone(&member), Roster::clone(&roster));
    topic.settings = TopicSettings {
        expire_compacted: true,
        compaction_delay: Duration::from_secs(1),
        compaction_deadline: Duration::from_secs(2),
        dirty_percent: 3,
        append_time: true,
        max_timestamp_age: Duration::from_secs(4),
        max_timestamp_lead: Duration::from_secs(5),
        max_message_bytes: 6,
        ..topic.settings
    };
    topic.kafka_settings.insert("flush.ms".into(), "7".into());
    member.terms.kafka = Some(Arc::new(KafkaTerms {
        id: "its own".into(),
        host: "/192.0.2.1".into(),
        rack: "a".into(),
        is_classic: true,
        wants_ranges: Some(false),
        topic_names: ["orders".into()].into(),
        pattern: "eu.*".into(),
    }));
    roster.seats.values_mut().for_each(|seat| seat.host = "/192.0.2.2".into());
    vec![
        Change::Topic(topic.into()),
        Change::Member(member.into()),
        Change::Roster(GROUP, Some(roster.into())),
        Change::Note((GROUP, PARTITION), Some(Note { offset: Offset(8), text: "".into(), leader_epoch: Some(0) })),
    ]
}

#[test]
fn kafka_4s_settings_and_members_keep_opening() {
    expect_changes(include_bytes!("../fixtures/changes-kafka-4-v2"), for_kafka_4());
}

/// What format 2 has added for compaction without a store: an object on bookies, its carrier, and their claims.
fn for_carriers() -> Vec<Change> {
    let (id, work, partition, segments) = (ClaimId(7), Work::Compact, PARTITION, 2..=5);
    let claim = Claim { id, bookie: BOOKIE, work, partition, segments, granted_at: TIME, is_for_bookies: true };
    let carrier = claim.carrier(1);
    let object = Some(Object { claim: id, size_bytes: 9, carrier: Some(carrier.number), ..Object::default() });
    let seal = Some(Seal { end: EntryId(1), next_offset: Offset(9), size_bytes: 109, ..Seal::default() });
    let carrier = Segment { id: carrier, epoch: Epoch(0), ensemble: vec![BOOKIE], seal, sealed_at: None, object: None };
    vec![
        Change::Segment(Segment { id: claim.segment(5), ensemble: Vec::new(), object, ..carrier }),
        Change::Segment(carrier),
        Change::Claim(Claim { work: Work::Transfer, is_for_bookies: false, ..claim.clone() }),
        Change::Claim(claim),
    ]
}

#[test]
fn objects_on_bookies_keep_opening() {
    expect_changes(include_bytes!("../fixtures/changes-carriers-v2"), for_carriers());
}

/// What format 2 has added for transactions: pending offsets, a mark on seals, and a token's transactional ids.
fn for_transactions() -> Vec<Change> {
    let Change::Segment(mut segment) = for_carriers().remove(1) else { panic!("the change is of another kind") };
    let token = token_with(|_, token| token.settings.transactional_ids = vec!["checkout*".parse().unwrap()]);
    segment.seal = segment.seal.map(|seal| Seal { has_transactions: true, ..seal });
    let notes = [(PARTITION, Note { offset: Offset(5), text: "noted".into(), leader_epoch: Some(6) })].into();
    let open =
        Pending { number: 8, groups: [(GROUP, PendingOffsets { notes, only_raises: true })].into(), ended_at: None };
    let ended = Pending { number: 9, ended_at: Some(TIME), ..Pending::default() };
    let pending = [Some(open), Some(ended), None].map(|it| Change::Pending(ProducerId(7), it.map(Arc::new)));
    [token, Change::Segment(segment)].into_iter().chain(pending).collect()
}

#[test]
fn the_records_of_transactions_keep_opening() {
    expect_changes(include_bytes!("../fixtures/changes-transactions-v2"), for_transactions());
}

#[test]
fn a_fair_subscription_and_its_record_for_sqs_keep_opening() {
    let target = Some(crate::MoveTarget { name: "orders".into(), key: (TopicId(8), SubscriptionId(9)) });
    let (started_at, state) = (Timestamp(4), crate::MoveState::Running);
    let sqs = crate::SqsRecord {
        token: 7,
        owns_topic: true,
        created_at: Timestamp(1),
        modified_at: Timestamp(2),
        purged_at: Timestamp(3),
        attributes: [("DelaySeconds".into(), "5".into())].into(),
        tags: [("team".into(), "shop".into())].into(),
        moves: vec![crate::MoveTask { id: 6, started_at, target, per_second: 10, to_move: 30, moved: 20, state }],
    };
    let settings = SubscriptionSettings { fair: true, ..SubscriptionSettings::new("dead", "sqs") };
    let plain = Subscription::new((TopicId(1), SubscriptionId(2)), "sqs".into(), settings);
    let change = Change::Subscription(Arc::new(Subscription { sqs: Some(Arc::new(sqs)), ..plain }));
    expect_changes(include_bytes!("../fixtures/changes-sqs-v2"), vec![change]);
}

/// A share group's record, and its removal.
fn for_share_groups() -> Vec<Change> {
    let settings = [("share.auto.offset.reset".to_owned(), "earliest".to_owned())].into();
    let subscriptions = vec![(TopicId(3), SubscriptionId(14))];
    let group = crate::ShareGroup { exists: true, created: subscriptions.clone(), subscriptions, settings };
    [Some(Arc::new(group)), None].map(|group| Change::ShareGroup("mail".into(), group)).into()
}

#[test]
fn the_records_of_share_groups_keep_opening() {
    expect_changes(include_bytes!("../fixtures/changes-share-groups-v2"), for_share_groups());
}

#[test]
fn deletions_mirrors_and_a_followed_store_keep_opening() {
    let deletion = Some(Deletion { at: TIME, keep: Duration::from_secs(60), ends_at: Timestamp(TIME.0 + 59_000) });
    let mirror = Some(Mirror { source: "orders (id 1) in Tidelog 7".into(), has_ended: true });
    let topic = Topic { deletion, restores: 2, mirror, ..Topic::new(TOPIC, "orders".into(), TopicSettings::default()) };
    let plain =
        Subscription::new((TOPIC, SubscriptionId(2)), "mail".into(), SubscriptionSettings::new("orders", "mail"));
    let changes = vec![
        Change::Topic(Arc::new(topic)),
        Change::Subscription(Arc::new(Subscription { deletion, restores: 3, ..plain })),
        Change::Store(Store { url: "s3://logs/east".into(), followed_version: Some(0), ..Store::default() }),
    ];
    expect_changes(include_bytes!("../fixtures/changes-deletions-v2"), changes);
}

#[test]
fn a_subscriptions_former_filters_keep_opening() {
    let filter = tidelog_proto::json::parse_filter(r#"{"key": {"prefix": "eu-"}}"#).unwrap();
    let former_filters = vec![crate::FormerFilter { filter, ends: [(PARTITION, Offset(40))].into() }];
    let plain =
        Subscription::new((TOPIC, SubscriptionId(2)), "mail".into(), SubscriptionSettings::new("orders", "mail"));
    let change = Change::Subscription(Arc::new(Subscription { former_filters, ..plain }));

    expect_changes(include_bytes!("../fixtures/changes-former-filters-v2"), vec![change]);
}

/// `stored` has each change after its length.
fn expect_changes(mut stored: &[u8], expected: Vec<Change>) {
    for expected in expected {
        assert_eq!(Change::try_from(pb::Change::decode_length_delimited(&mut stored).unwrap()), Ok(expected));
    }
}

/// Three changes, each after its length, with the fields that format 2 has added for retention and full bookies.
#[test]
fn the_clusters_clock_and_a_bookies_reserve_keep_opening() {
    let mut stored = &include_bytes!("../fixtures/changes-clock-and-reserve-v2")[..];
    let mut next = || Change::try_from(pb::Change::decode_length_delimited(&mut stored).unwrap()).unwrap();
    let [Change::Counters(counters), Change::Node(bookie), Change::Segment(segment)] = [next(), next(), next()] else {
        panic!("the changes are of other kinds");
    };
    assert_eq!((counters.time, bookie.reserve_bytes), (Some(TIME), 1 << 20));
    assert_eq!((segment.seal.unwrap().appended_at, segment.ages_from()), (TIME, Some(Timestamp(TIME.0 - 5))));
}

#[test]
fn a_request_to_seal_a_queue_log_keeps_opening() {
    let stored = pb::Upkeep::decode(&include_bytes!("../fixtures/upkeep-v2")[..]).unwrap();
    let upkeep: Upkeep = crate::wire::Wire::from_wire(Some(stored), "upkeep").unwrap();
    assert_eq!(upkeep, Upkeep { seal_before: 7, seal_queues_before: 9, ..Upkeep::default() });
}

#[test]
fn a_deferral_and_what_is_set_aside_for_it_keep_opening() {
    let stored = pb::Upkeep::decode(&include_bytes!("../fixtures/upkeep-deferral-v2")[..]).unwrap();
    let upkeep: Upkeep = crate::wire::Wire::from_wire(Some(stored), "upkeep").unwrap();
    let deferral = Deferral { end: Offset(30), offsets: vec![Range { start: Offset(5), end: Offset(6) }] };
    assert_eq!(upkeep.deferrals, [(SubscriptionId(14), deferral)].into());
    let set_aside = upkeep.set_aside.iter().map(|segment| (segment.id.partition, segment.id.number));
    assert!(set_aside.eq([(PARTITION, 5)]));
}

#[test]
fn a_subscriptions_former_dead_letter_topics_keep_opening() {
    let stored = pb::Subscription::decode(&include_bytes!("../fixtures/former-dead-letter-topics-v2")[..]).unwrap();
    assert_eq!(stored.former_dead_letter_topics, ["dead", "failed"]);
}

/// A kind of change is a field that `catalog.proto` knows. So each field number is tried, as each type of value.
#[test]
fn every_kind_of_change_is_in_a_fixture() {
    let kind = |wire: pb::Change| wire.change.as_ref().map(std::mem::discriminant);
    let held: Vec<_> = [records(), removals(), history(), for_size(), for_transactions(), for_share_groups()]
        .concat()
        .into_iter()
        .filter_map(|change| kind(change.into()))
        .collect();
    let mut kinds = 0;
    for number in 1..1_000 {
        for (wire_type, zero) in [(0, &[0][..]), (1, &[0; 8]), (2, &[0]), (5, &[0; 4])] {
            let mut field = Vec::new();
            prost::encode_length_delimiter((number << 3) | wire_type, &mut field).unwrap();
            field.extend(zero);
            let Some(known) = pb::Change::decode(&field[..]).ok().and_then(kind) else { continue };
            assert!(held.contains(&known), "field {number} of `Change` needs a new fixture");
            kinds += 1;
        }
    }
    assert!(kinds >= 26, "only {kinds} kinds were found");
}
