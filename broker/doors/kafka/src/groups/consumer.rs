//! What consumers put inside the group protocol's opaque bytes. Each form is a version and then fields, and later
//! versions only add fields, so all are read as version 0.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{BufMut, Bytes, BytesMut};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use tidelog_metadata::Catalog;
use tidelog_proto::{PartitionId, limits};

use crate::layout::Field::{self, Blob, Fixed, List, Text};
use crate::layout::measure;
use crate::text;

/// The protocol type of consumers. Kafka Connect and others use groups with bytes of their own.
pub(super) const PROTOCOL_TYPE: &str = "consumer";

fn read<T: Decodable>(bytes: &Bytes, layout: &[Field]) -> Option<T> {
    let mut fields = bytes.slice_ref(bytes.get(size_of::<i16>()..)?);
    measure(layout, 0, &fields, limits::COMMIT_OFFSETS).ok()?;
    T::decode(&mut fields, 0).ok()
}

/// The topics that a member asks for.
pub(crate) fn topics(subscription: &Bytes) -> Option<BTreeSet<StrBytes>> {
    Some(read::<ConsumerProtocolSubscription>(subscription, &[List(&[Text]), Blob])?.topics.into_iter().collect())
}

fn assigned(assignment: &Bytes) -> impl Iterator<Item = TopicPartition> {
    let assignment = read::<ConsumerProtocolAssignment>(assignment, &[List(&[Text, List(&[Fixed(4)])]), Blob]);
    assignment.into_iter().flat_map(|assignment| assignment.assigned_partitions)
}

/// The topics that an assignment names.
pub(crate) fn assigned_topics(assignment: &Bytes) -> impl Iterator<Item = StrBytes> {
    assigned(assignment).map(|assigned| assigned.topic.0)
}

/// Those partitions of an assignment that exist.
pub(super) fn partitions(catalog: &Catalog, assignment: &Bytes) -> BTreeSet<PartitionId> {
    let ids = assigned(assignment).flat_map(|assigned| {
        let ids = catalog.topic_named(&assigned.topic).map_or(&[][..], |topic| &topic.partitions);
        assigned.partitions.into_iter().filter_map(|number| ids.get(number as usize).copied())
    });
    ids.collect()
}

/// The assignment that gives a member these partitions.
pub(super) fn assignment(catalog: &Catalog, partitions: impl Iterator<Item = PartitionId>) -> Bytes {
    let mut by_topic = BTreeMap::<_, Vec<_>>::new();
    for partition in partitions.filter_map(|id| catalog.partition(id)) {
        by_topic.entry(partition.topic).or_default().push(partition.number as i32);
    }
    let topics = by_topic.into_iter().filter_map(|(id, numbers)| {
        Some(TopicPartition::default().with_topic(text(&catalog.topic(id)?.name)).with_partitions(numbers))
    });
    let mut bytes = BytesMut::new();
    bytes.put_i16(0);
    let assignment = ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect());
    assignment.encode(&mut bytes, 0).expect("a topic's name fits a text");
    bytes.freeze()
}
