use std::collections::BTreeMap;

use proptest::prelude::*;
use tidelog_proto::subscription::SubscriptionSettings;
use tidelog_proto::{Epoch, Offset, TopicSettings};

use super::*;
use crate::testing::seeded;

const PARTITION: PartitionId = PartitionId(1);

fn segment(number: u64, epoch: u64, seal: Option<Seal>) -> Segment {
    let id = SegmentId { partition: PARTITION, log: LogKind::Messages, number };
    Segment { id, epoch: Epoch(epoch), ensemble: Vec::new(), seal, sealed_at: None, object: None }
}

fn topic(id: u64, name: &str) -> Change {
    let (id, name, settings) = (TopicId(id), name.to_owned(), TopicSettings::default());
    Change::Topic(Arc::new(Topic::new(id, name, settings)))
}

/// Writes, or with no epoch removes, a run of segments in both the catalog and the model.
fn edit(catalog: &mut Catalog, model: &mut BTreeMap<u64, u64>, (first, count, epoch): (u64, u64, Option<u64>)) {
    for number in first..first + count {
        match epoch {
            Some(epoch) => drop(model.insert(number, epoch)),
            None => drop(model.remove(&number)),
        }
        let record = segment(number, epoch.unwrap_or(0), None);
        catalog.apply(if epoch.is_some() { Change::Segment(record) } else { Change::SegmentRemoved(record.id) });
    }
}

fn any_counted_change() -> impl Strategy<Value = Change> {
    let broker = || prop::option::of((0..3u64).prop_map(NodeId));
    (0..8, 0..2u64, 0..5u64, 0..4u64, broker(), broker()).prop_map(|(kind, topic, id, number, owner, successor)| {
        let (topic, partition) = (TopicId(topic), PartitionId(id));
        match kind {
            0 => {
                let empty = Topic::new(topic, topic.to_string(), TopicSettings::default());
                Change::Topic(Arc::new(Topic { partitions: vec![partition; number as usize], ..empty }))
            }
            1 => Change::TopicRemoved(topic),
            2 => Change::Subscription(Arc::new(Subscription {
                key: (topic, SubscriptionId(id)),
                name: id.to_string(),
                settings: SubscriptionSettings::new("orders", "mail"),
                revision: 0,
                token: 0,
                is_temporary: false,
                workers: Vec::from_iter(owner.map(|broker| Attachment { broker, token: 0 })),
                former_dead_letter_topics: Vec::new(),
                former_filters: Vec::new(),
                sqs: None,
                deletion: None,
                restores: 0,
            })),
            3 => Change::SubscriptionRemoved((topic, SubscriptionId(id))),
            4 => Change::PartitionRemoved(partition),
            _ => Change::Partition(Partition {
                owner,
                successor,
                epoch: Epoch(number),
                ..Partition::new(partition, topic, 0)
            }),
        }
    })
}

proptest! {
    #![proptest_config(seeded(200))]

    /// The runs are long enough to split and merge the nodes of a tree several levels deep.
    #[test]
    fn the_difference_is_exactly_what_a_naive_comparison_finds(
        edits in prop::collection::vec((0..1500u64, prop_oneof![1..4u64, 1..400u64], prop::option::of(0..3u64)), 2..24),
        split in any::<prop::sample::Index>(),
        related in any::<bool>(),
    ) {
        let (first, second) = edits.split_at(split.index(edits.len()));
        let (mut earlier, mut earlier_model) = (Catalog::default(), BTreeMap::new());
        first.iter().for_each(|run| edit(&mut earlier, &mut earlier_model, *run));
        let (mut later, mut later_model) = if related { (earlier.clone(), earlier_model.clone()) } else { Default::default() };
        second.iter().for_each(|run| edit(&mut later, &mut later_model, *run));

        let differing = (0..2000).filter(|number| earlier_model.get(number) != later_model.get(number));
        let expected = differing.map(|number| match later_model.get(&number) {
            Some(epoch) => Change::Segment(segment(number, *epoch, None)),
            None => Change::SegmentRemoved(segment(number, 0, None).id),
        });
        let changes: Vec<_> = later.changes_since(&earlier).collect();
        prop_assert_eq!(&changes, &expected.collect::<Vec<_>>());
        changes.into_iter().for_each(|change| earlier.apply(change));
        prop_assert!(earlier.segments().eq(later.segments()));
    }

    #[test]
    fn what_is_counted_on_the_way_is_what_a_pass_over_the_records_finds(
        changes in prop::collection::vec(any_counted_change(), 0..60),
    ) {
        let mut catalog = Catalog::default();
        changes.into_iter().for_each(|change| catalog.apply(change));
        for (broker, topic) in (0..3).flat_map(|broker| (0..2).map(move |topic| (NodeId(broker), TopicId(topic)))) {
            let count = |has: &dyn Fn(&Partition) -> bool| catalog.partitions().filter(|it| has(it)).count() as i64;
            let owned = count(&|it| it.topic == topic && it.owner == Some(broker));
            let destined = count(&|it| it.topic == topic && it.successor.or(it.owner) == Some(broker));
            let share = catalog.share_of_topic(broker, topic);
            prop_assert_eq!((share.owned, share.destined), (owned, destined));
            prop_assert_eq!(catalog.share(broker).owned, count(&|it| it.owner == Some(broker)));
            prop_assert_eq!(catalog.owners(topic).any(|owner| owner == broker), owned > 0);
        }
        prop_assert!(catalog.partitions_with_successor().eq(catalog.partitions().filter(|it| it.successor.is_some())));
        prop_assert!(catalog.subscriptions_with_workers().eq(catalog.subscriptions().filter(|it| !it.workers.is_empty())));
        let topics = catalog.subscriptions().filter_map(|it| catalog.topic(it.key.0));
        prop_assert_eq!(catalog.queues(), topics.map(|topic| topic.partitions.len()).sum::<usize>());

        let mut copy = Catalog::default();
        catalog.changes_since(&Catalog::default()).for_each(|change| copy.apply(change));
        prop_assert_eq!(copy, catalog);
    }

    #[test]
    fn first_sealed_finds_what_a_scan_finds(
        lengths in prop::collection::vec(prop::option::of(0..5u64), 0..40),
        open in 0..3u64,
        offset in 0..100u64,
    ) {
        let (mut catalog, mut next_offset, sealed) = (Catalog::default(), Offset(0), lengths.len() as u64);
        for (number, length) in (0..).zip(lengths) {
            let Some(length) = length else { continue };
            next_offset += length;
            catalog.apply(Change::Segment(segment(number, 1, Some(Seal { next_offset, ..Seal::default() }))));
        }
        (sealed..sealed + open).for_each(|number| catalog.apply(Change::Segment(segment(number, 1, None))));
        catalog.apply(Change::Partition(Partition {
            next_segments: [sealed + open, 0, 0],
            ..Partition::new(PARTITION, TopicId(1), 0)
        }));

        let reaches = |seal: &Seal| seal.next_offset > Offset(offset);
        let scanned = catalog.segments().find(|segment| segment.seal.as_ref().is_some_and(reaches));
        prop_assert_eq!(catalog.first_sealed(PARTITION, LogKind::Messages, reaches), scanned);
    }
}

#[test]
fn a_name_passes_to_a_later_topic_in_either_order_of_changes() {
    let (created, removed) = (topic(2, "orders"), Change::TopicRemoved(TopicId(1)));
    for changes in [[created.clone(), removed.clone()], [removed, created]] {
        let mut catalog = Catalog::default();
        catalog.apply(topic(1, "orders"));
        changes.into_iter().for_each(|change| catalog.apply(change));
        assert_eq!(catalog.topic_named("orders").unwrap().id, TopicId(2));
        assert_eq!(catalog.topics().count(), 1);
    }
}
