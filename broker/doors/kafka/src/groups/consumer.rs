//! What consumers put inside the group protocol's opaque bytes. Each form is a version and then fields, and later
//! versions only add fields.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, Bytes, BytesMut};
use kafka_protocol::messages::consumer_protocol_assignment::TopicPartition;
use kafka_protocol::messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription};
use kafka_protocol::protocol::{Decodable, Encodable, StrBytes};
use tidelog_metadata::{Catalog, Topic};
use tidelog_proto::{PartitionId, limits};

use crate::view::Named;
use crate::{bounded, text};

/// The protocol type of consumers. Kafka Connect and others use groups with bytes of their own.
pub(super) const PROTOCOL_TYPE: &str = "consumer";

/// Reads no field that came after the version `latest`.
fn read<T: Decodable>(bytes: &Bytes, latest: i16) -> Option<T> {
    let mut fields = bytes.clone();
    let version = fields.try_get_i16().ok()?.clamp(0, latest);
    bounded::decode(fields, version, 5 * limits::COMMIT_OFFSETS).ok().map(|(message, _)| message)
}

/// What a member asks for, and the partitions that it has kept.
pub(crate) fn subscription(bytes: &Bytes) -> Option<ConsumerProtocolSubscription> {
    read(bytes, 1)
}

/// The topics that a member asks for.
pub(super) fn topics(subscription: &Bytes) -> Option<BTreeSet<StrBytes>> {
    Some(read::<ConsumerProtocolSubscription>(subscription, 0)?.topics.into_iter().collect())
}

fn assigned(assignment: &Bytes) -> impl Iterator<Item = TopicPartition> {
    let assignment = read::<ConsumerProtocolAssignment>(assignment, 0);
    assignment.into_iter().flat_map(|assignment| assignment.assigned_partitions)
}

/// The topics that an assignment names.
pub(crate) fn assigned_topics(assignment: &Bytes) -> impl Iterator<Item = StrBytes> {
    assigned(assignment).map(|assigned| assigned.topic.0)
}

/// Those partitions of an assignment that exist.
pub(super) fn partitions(catalog: &Catalog, assignment: &Bytes) -> BTreeSet<PartitionId> {
    assigned(assignment)
        .flat_map(|assigned| ids_of(catalog, Named::Name(&assigned.topic), &assigned.partitions))
        .collect()
}

/// The ids of those of a topic's partitions that exist.
pub(super) fn ids_of(catalog: &Catalog, topic: Named, numbers: &[i32]) -> Vec<PartitionId> {
    let ids = topic.find(catalog).map_or(&[][..], |topic| &topic.partitions);
    numbers.iter().filter_map(|number| ids.get(*number as usize).copied()).collect()
}

/// The numbers of some partitions, by topic.
pub(crate) fn by_topic(
    catalog: &Catalog,
    partitions: impl Iterator<Item = PartitionId>,
) -> impl Iterator<Item = (&Topic, Vec<i32>)> {
    let mut by_topic = BTreeMap::<_, Vec<_>>::new();
    for partition in partitions.filter_map(|id| catalog.partition(id)) {
        by_topic.entry(partition.topic).or_default().push(partition.number as i32);
    }
    by_topic.into_iter().filter_map(|(id, numbers)| Some((&**catalog.topic(id)?, numbers)))
}

/// The assignment that gives a member these partitions.
pub(super) fn assignment(catalog: &Catalog, partitions: impl Iterator<Item = PartitionId>) -> Bytes {
    let topics = by_topic(catalog, partitions)
        .map(|(topic, numbers)| TopicPartition::default().with_topic(text(&topic.name)).with_partitions(numbers));
    let mut bytes = BytesMut::new();
    bytes.put_i16(0);
    let assignment = ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect());
    assignment.encode(&mut bytes, 0).expect("a topic's name fits a text");
    bytes.freeze()
}
