//! A stored record with every field set keeps its meaning.

use prost::Message as _;
use tidelog_proto::wire::state::v1::QueueRecord;
use tidelog_proto::{Epoch, ProducerId, Sequence, Timestamp, TopicId};

use super::super::backlog::{Stage, Tried};
use super::super::letters::Outlet;
use super::super::timers::Timers;
use super::super::{Capacity, Transfer};
use super::rig::{Rig, worker};
use super::{Duration, SubscriptionSettings};
use crate::offset_set::OffsetSet;

fn members(set: &OffsetSet) -> Vec<u64> {
    set.iter().collect()
}

fn buckets(timers: &Timers) -> Vec<(i64, i64, Vec<u64>)> {
    timers.buckets.iter().map(|(first, bucket)| (first.0, bucket.last.0, members(&bucket.offsets))).collect()
}

#[test]
fn a_whole_record_of_the_first_format_keeps_opening() {
    let settings = SubscriptionSettings { ttl: Duration::from_secs(60), ..SubscriptionSettings::new("t", "s") };
    let mut rig = Rig::new(settings, Capacity::shared_by(1), |_| None);
    rig.records = vec![QueueRecord::decode(&include_bytes!("../../../../../fixtures/queue-whole-v1.bin")[..]).unwrap()];
    rig.restore();
    let (queue, backlog, tally) = (&rig.queue, &rig.queue.backlog, rig.queue.tally);
    assert_eq!((queue.generation, backlog.taken_in, members(&backlog.unsettled)), (3, 20, Vec::from_iter(1..=12)));
    assert_eq!([tally.acked, tally.expired, tally.overflowed, tally.dropped, tally.removed], [1, 2, 3, 4, 5]);
    assert_eq!(backlog.condemned.each_ref().map(members), [[5], [6], [7], [8]]);

    let index = &backlog.index;
    assert_eq!([&index.unsorted, &index.urgent, &index.vague].map(members), [vec![9, 10], vec![10], vec![11]]);
    assert_eq!([&index.ready[4], &index.ready[9], &index.delayed[2]].map(members), [[3], [11], [12]]);
    assert_eq!([&index.due, &index.expiries].map(buckets), [[(7_000, 7_005, vec![12])], [(8_000, 9_000, vec![11])]]);

    let stages = [
        Stage::InFlight { token: 6, until: Timestamp(5_000), worker: Some(worker(2)) },
        Stage::Waiting { until: Timestamp(6_000) },
        Stage::Ready,
        Stage::Blocked,
        Stage::Condemned,
    ];
    let (expires_at, note) = (Some(Timestamp(10_000)), Some("no".into()));
    let row = Tried {
        stage: Stage::Ready,
        attempts: 2,
        priority: 4,
        first_delivered_at: None,
        expires_at,
        is_suspect: true,
        note,
        acked_in: None,
    };
    assert!(
        backlog
            .tried
            .iter()
            .eq((1..).map(|offset| offset..offset + 1).zip(&stages.map(|stage| Tried { stage, ..row.clone() })))
    );

    let (from, to) = ((TopicId(1), 4), (TopicId(2), 5));
    let outlet = Outlet {
        producer: ProducerId(77),
        sequence: Sequence(8),
        dead: [0, 1].into(),
        returning: [2].into(),
        ..Outlet::default()
    };
    assert_eq!(queue.letters.outlets, [(to, outlet)].into());
    assert_eq!(queue.letters.transfer, Some(Transfer { from, to, offsets: [5].into(), routed_by: 0 }));
}

#[test]
fn a_whole_record_of_the_second_format_keeps_opening() {
    let mut rig = Rig::new(SubscriptionSettings::new("t", "s"), Capacity::shared_by(1), |_| None);
    rig.records = vec![QueueRecord::decode(&include_bytes!("../../../../../fixtures/queue-whole-v2.bin")[..]).unwrap()];
    rig.restore();
    let (queue, backlog) = (&rig.queue, &rig.queue.backlog);
    assert_eq!(
        (queue.tally.purged, members(&backlog.undated), members(&backlog.index.delayed[0])),
        (6, vec![1], vec![1])
    );
    assert_eq!((backlog.attempts_of(1), backlog.index.resting.waits_until(1)), (3, Some(Timestamp(8_192))));
    assert_eq!((members(&backlog.endings.to_store().0), queue.own_before), (vec![7], 2));

    let (from, to) = ((TopicId(2), 0), (TopicId(1), 4));
    let outlet = Outlet { producer: ProducerId(77), epoch: Epoch(9), sequence: Sequence(8), ..Outlet::default() };
    let letters = Outlet { returning: [2].into(), spent: [0, 1].into(), ..Outlet::default() };
    assert_eq!((&queue.letters.outlets, queue.letters.searched_after), (&[(to, outlet), (from, letters)].into(), 5));
    assert_eq!(queue.letters.transfer, Some(Transfer { from, to, offsets: [2].into(), routed_by: 7 }));
}

#[test]
fn the_tokens_of_later_attempts_keep_opening() {
    let mut rig = Rig::new(SubscriptionSettings::new("t", "s"), Capacity::shared_by(1), |_| None);
    let fixtures: [&[u8]; 2] = [
        include_bytes!("../../../../../fixtures/queue-whole-v2.bin"),
        include_bytes!("../../../../../fixtures/queue-retried-v2.bin"),
    ];
    rig.records = vec![QueueRecord::decode(&fixtures.concat()[..]).unwrap()];
    rig.restore();
    assert_eq!([41, 42].map(|token| rig.queue.backlog.endings.was_acked(3, token)), [false, true]);
}
