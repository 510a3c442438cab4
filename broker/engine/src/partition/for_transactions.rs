//! What transactions need of a partition.

use std::sync::{Arc, OnceLock};

use tidelog_metadata::Partition;
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::v1;
use tidelog_proto::{Acks, Offset, Result, TransactionId, duration_to_wire};

use super::turn::GoAhead;
use super::{Admission, OwnedPartition, Publish, Tail};
use crate::log_state::{Offer, Step};

impl OwnedPartition {
    /// The offset before which every transaction has its marker. It waits for the take-over.
    pub(crate) async fn stable_end(&self) -> Result<Offset> {
        self.with_tail(Tail::stable).await
    }

    /// Stores a transaction's marker, unless it has that.
    pub(crate) async fn mark(
        &self,
        TransactionId { producer, number }: TransactionId,
        epoch: u16,
        is_commit: bool,
    ) -> Result<()> {
        let marker = Publish {
            batch: Batch::marker((producer, epoch), is_commit, self.context.now()),
            offer: Offer::of_marker(Step { producer, epoch, ends: Some((number, is_commit)) }),
            acks: Acks::Majority,
            routed_by: 0,
            uses_reserve: true,
            elsewhere: OnceLock::new(),
            joined: OnceLock::new(),
            go_ahead: GoAhead::default(),
            // The publishes that hold the memory may be waiting for this very marker.
            _reservation: None,
        };
        self.publish(Arc::new(marker), Admission::default()).await.map(drop)
    }

    /// Each open transaction, with its producer's epoch.
    pub(crate) fn open_transactions(&self) -> Vec<(TransactionId, u16)> {
        let tail = self.tail.borrow();
        tail.iter().flat_map(|tail| tail.transactions.open()).map(|open| (open.id, open.epoch)).collect()
    }

    /// The oldest open transaction, and how many messages wait for it.
    pub(crate) fn holdup(&self) -> Option<v1::Holdup> {
        let tail = self.tail.borrow();
        let Tail { end, transactions, .. } = tail.as_ref()?;
        let oldest = transactions.open().next()?;
        Some(v1::Holdup {
            transaction: oldest.id.to_string(),
            age: Some(duration_to_wire(self.context.now().since(oldest.since))),
            waiting: (*end - oldest.first).saturating_sub(transactions.count_hidden(&(oldest.first..*end))),
        })
    }

    /// The end with all that waits for open transactions, once the partition has been taken over.
    pub(crate) fn confirmed_end(&self) -> Option<Offset> {
        self.tail.borrow().as_ref().map(|tail| tail.end)
    }

    /// Where an offset stands, if transactions keep it from readers.
    pub(crate) async fn explain_hidden(&self, offset: Offset) -> Result<Option<v1::Explanation>> {
        let plain = |state: &str, text: String| v1::Explanation { state: state.to_owned(), text, ..Default::default() };
        let is_lost = |record: &Partition| record.upkeep.holes.iter().any(|hole| hole.contains(&offset));
        if self.context.metadata.catalog().partition(self.id).is_some_and(is_lost) {
            return Ok(None);
        }
        self.with_tail(|Tail { end, transactions, .. }| {
            if transactions.markers.offsets.contains(offset.0) {
                return Some(plain(
                    "marker",
                    "it is no message: it marks the end of a transaction, or a mirror's source had none there"
                        .to_owned(),
                ));
            }
            if transactions.aborted.offsets.contains(offset.0) {
                return Some(plain("aborted", "its transaction has been aborted".to_owned()));
            }
            let oldest = transactions.open().next().filter(|oldest| (oldest.first..*end).contains(&offset))?;
            let (id, text) = match transactions.open_at(offset) {
                Some(own) => (own.id, format!("it is part of transaction {}, which is open", own.id)),
                None => (
                    oldest.id,
                    format!("it waits for transaction {}, which is open from offset {}", oldest.id, oldest.first),
                ),
            };
            Some(v1::Explanation { transaction: id.to_string(), ..plain("waits_for_transaction", text) })
        })
        .await
    }
}
