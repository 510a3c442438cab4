//! Reads dead letters and publishes them, on their way out or back. Groups and queues both move theirs through here.

use std::sync::Arc;

use tidelog_metadata::Topic;
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{Acks, Error, FetchLimits, Offset, Position, Published, Result, StoredMessage};

use super::{Approvers, LengthLimits, Route, Router};
use crate::partition::Turn;
use crate::returned::Addressee;

/// One move is one batch, of at most so many messages and about so many bytes.
pub(crate) const MOVE_MESSAGES: usize = 1_000;
pub(crate) const MOVE_BYTES: usize = 4 << 20;

impl Router {
    /// Up to a move's worth of the `wanted` letters from `offset` on, and the offset up to which there are no others.
    pub(crate) async fn read_letters(
        &self,
        (dead, partition): (&Arc<Topic>, u32),
        (offset, isolation): (Offset, Isolation),
        wanted: impl Fn(&Batch, &StoredMessage) -> bool,
    ) -> Result<(Vec<StoredMessage>, Offset)> {
        let limits = FetchLimits { max_messages: MOVE_MESSAGES, max_bytes: MOVE_BYTES / 4, ..FetchLimits::default() };
        let route = self.route_to(dead, partition).await?.with_isolation(isolation);
        let fetched = match self.fetch(&route, Position::Offset(offset), limits).await {
            Err(Error { offsets: Some(kept), .. }) => return Ok((Vec::new(), kept.start.max(offset))),
            fetched => fetched?,
        };
        let (mut letters, mut size_bytes) = (Vec::new(), 0);
        for stored in &fetched.batches {
            for letter in stored.messages(partition, offset)? {
                let letter = letter?;
                if size_bytes >= MOVE_BYTES || letters.len() >= MOVE_MESSAGES {
                    return Ok((letters, letter.offset));
                }
                if wanted(&stored.batch, &letter) {
                    size_bytes += letter.message.size_bytes();
                    letters.push(letter);
                }
            }
        }
        Ok((letters, fetched.next_offset()))
    }

    /// Stores letters that `addressee` has wrapped, in an entry that nobody else reads. Their keys were routed among
    /// `routed_by` partitions, unless that is zero.
    pub(crate) async fn return_letters(
        &self,
        (topic, partition): (&Arc<Topic>, u32),
        routed_by: u32,
        addressee: Addressee,
        batch: Batch,
    ) -> Result<Published> {
        let mut route = self.route_to(topic, partition).await?.private();
        // A queue's ids only name it, and its letters are removed from their topic once they have returned.
        let is_queue = matches!(addressee, Addressee::Subscription(_));
        (route.routed_by, route.ignore_ids, route.has_dead_letters) = (routed_by, is_queue, is_queue);
        // Letters that need room under a length limit have found it before they set out.
        self.publish_letters(&route, batch, None).await
    }

    pub(crate) async fn publish_letters(
        &self,
        route: &Route,
        batch: Batch,
        limits: Option<&dyn LengthLimits>,
    ) -> Result<Published> {
        let memory = self.reserve(batch.size_bytes()).await?;
        self.publish(route, batch, Acks::Majority, memory, Turn::default(), Approvers { limits, coordinators: None })
            .await
    }
}
