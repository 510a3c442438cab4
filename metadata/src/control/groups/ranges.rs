//! Kafka's `range` assignor: each topic's partitions go to its readers in runs of consecutive numbers.
//!
//! Topics with as many partitions and the same readers are cut alike, so one member gets a key's messages in all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::assignor::Shares;
use crate::{Catalog, GroupMember};

pub(super) fn shares(catalog: &Catalog, members: &[Arc<GroupMember>]) -> Shares {
    // By instance, so that a static member gets the same again after a restart.
    let mut slots = Vec::from_iter(0..members.len());
    slots.sort_by_key(|slot| (members[*slot].terms.instance.is_empty(), &members[*slot].terms.instance));
    let mut readers = BTreeMap::<_, Vec<_>>::new();
    for slot in slots {
        members[slot].terms.topics.iter().for_each(|topic| readers.entry(*topic).or_default().push(slot));
    }

    let mut shares = vec![BTreeSet::new(); members.len()];
    for (topic, readers) in readers.iter().filter_map(|(id, readers)| Some((catalog.topic(*id)?, readers))) {
        let mut rest = topic.partitions.iter();
        for (place, slot) in readers.iter().enumerate() {
            let count = rest.len().div_ceil(readers.len() - place);
            shares[*slot].extend(rest.by_ref().take(count));
        }
    }
    shares
}
