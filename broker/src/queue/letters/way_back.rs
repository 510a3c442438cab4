//! The way from a dead-letter topic back to the subscription, as entries that no other reader sees.

use std::sync::Arc;

use tidelog_metadata::Topic;
use tidelog_proto::batch::Batch;
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::batch::v1::Target;
use tidelog_proto::wire::queue::v1 as wire;
use tidelog_proto::{Acks, Message, Offset, Published, Release, Result, StoredMessage, dead_letter};

use super::MOVE_BYTES;
use super::mover::Plan;
use crate::core::{Core, Turn};
use crate::offset_set::OffsetSet;
use crate::partition::{Claim, moved};
use crate::queue::live::Live;
use crate::queue::machine::{Place, Transfer};
use crate::subscriptions::return_at;

/// The number of partitions among which a message's key chose the one that it is in, unless its publisher chose another.
pub(super) fn routed_by(topic: &Topic, message: &Message, partition: u32, offset: Offset) -> Option<u32> {
    let later = topic.growths.iter().find(|growth| offset < growth.boundary(partition));
    let count = match later {
        Some(growth) => growth.ends.len(),
        None if topic.is_growing() => topic.growing_from.len(),
        None => topic.partitions.len(),
    } as u32;
    (message.key.is_some() && partition_for(message, count) == Some(partition)).then_some(count)
}

/// Stores returning letters in a partition of this broker.
pub(crate) async fn store_returning(core: &Core, request: wire::ReturnRequest) -> Result<Published> {
    let (route, batch) =
        (core.route(request.target.unwrap_or_default()).await?.private(), Batch::parse(request.batch)?);
    let memory = core.reserve(batch.size_bytes()).await?;
    core.publish(&route.for_dead_letters(), batch, Acks::Majority, memory, Turn::default()).await
}

impl Live {
    /// The move of some of these letters, with its room under the length limit.
    pub(super) async fn plan_way_back(&self, from: Place, offsets: &[u64]) -> Result<(Plan, Option<Claim>)> {
        let (core, subscription) = (&self.host.core, self.audience()?.subscription);
        let claim = match subscription.settings.max_length {
            0 => None,
            _ => Some(self.hub.room.claim_for_letters(core, &subscription, offsets.len() as u64).await?),
        };
        let offsets = &offsets[..claim.as_ref().map_or(offsets.len(), |claim| claim.count as usize)];
        let (count, letters) = self.read_dead(from, offsets).await?;

        let (topic, may_leave) = self.look(|_, it| (it.topic.clone(), it.catalog.format() >= Release::FORMAT_2))?;
        let (own, partitions) = (self.host.place.1, topic.settings.partitions);
        // Where a key's messages go now is where a letter of it must line up.
        let by_key = |letter: &Message| {
            let origin = dead_letter::origin_offset(letter);
            let was_routed = dead_letter::was_routed_by_key(letter)
                || origin.is_some_and(|offset| routed_by(&topic, letter, own, offset).is_some());
            partition_for(letter, partitions).filter(|_| was_routed && may_leave)
        };
        let target = letters.first().and_then(|first| by_key(&first.message)).unwrap_or(own);
        let (going, others): (Vec<_>, Vec<_>) =
            letters.iter().partition(|letter| by_key(&letter.message).unwrap_or(own) == target);
        let staying: OffsetSet = others.iter().map(|letter| letter.offset.0).collect();
        let transfer = Transfer {
            from,
            to: (topic.id, target),
            offsets: offsets[..count].iter().copied().collect::<OffsetSet>() - staying,
            routed_by: if going.iter().any(|letter| by_key(&letter.message).is_some()) { partitions } else { 0 },
        };
        Ok(((transfer, going.iter().map(|letter| self.returning(&letter.message)).collect()), claim))
    }

    /// The letters at the first few of `offsets`, and how many of those they cover. Some may have gone.
    pub(super) async fn read_dead(&self, from: Place, offsets: &[u64]) -> Result<(usize, Vec<StoredMessage>)> {
        let Some(dead) = self.topic(from.0).await? else { return Ok((offsets.len(), Vec::new())) };
        let (batches, mut reached) = self.fetch_letters(&dead, from.1, offsets[0]).await?;
        let (mut letters, mut size_bytes) = (Vec::new(), 0);
        for batch in batches {
            if size_bytes > MOVE_BYTES {
                reached = batch.first_offset.0;
                break;
            }
            for letter in batch.messages(from.1, Offset(offsets[0]))? {
                let letter = letter?;
                if offsets.binary_search(&letter.offset.0).is_ok() {
                    size_bytes += letter.message.size_bytes();
                    letters.push(letter);
                }
            }
        }
        Ok((offsets.partition_point(|offset| *offset < reached).max(1), letters))
    }

    /// A letter's message as it is stored for this subscription.
    pub(super) fn returning(&self, letter: &Message) -> Message {
        dead_letter::addressed(dead_letter::revived(letter), &self.key.1.to_string())
    }

    pub(super) async fn send_back(&self, topic: &Arc<Topic>, transfer: &Transfer, batch: Batch) -> Result<Published> {
        let (core, partition, routed_by) = (&self.host.core, transfer.to.1, transfer.routed_by);
        let catalog = core.metadata()?.catalog();
        let record = topic.partitions.get(partition as usize).and_then(|id| catalog.partition(*id));
        let owner = record.and_then(|record| catalog.node(record.owner?)).ok_or_else(moved)?;
        let target =
            Target { topic: topic.name.clone(), topic_id: topic.id.0, partition, routed_by, ..Default::default() };
        return_at(core, owner, wire::ReturnRequest { target: Some(target), batch: batch.into() }).await
    }
}
