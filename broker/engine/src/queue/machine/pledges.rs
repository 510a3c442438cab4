//! Acks that are part of an open transaction.
//!
//! Such a message stays in flight, and nothing but the transaction's end takes it from there: neither its visibility
//! timeout, nor the loss of its worker, nor its own receipt.

use tidelog_proto::wire::queue::v1::Conclusion;
use tidelog_proto::{Timestamp, TransactionId};

use super::Queue;
use super::backlog::{Stage, Tried};
use crate::offset_set::OffsetSet;

impl Queue {
    /// The places of those deliveries, each an offset and a token, that `transaction` cannot ack.
    pub(crate) fn stale_for(&self, transaction: TransactionId, deliveries: &[(u64, u64)]) -> Vec<u32> {
        let is_good = |&(offset, token): &(u64, u64)| match self.backlog.tried.get(&offset) {
            Some(Tried { stage: Stage::InFlight { token: its, .. }, acked_in, .. }) => {
                *its == token && acked_in.is_none_or(|other| other == transaction)
            }
            _ => false,
        };
        (0..).zip(deliveries).filter(|(_, delivery)| !is_good(delivery)).map(|(place, _)| place).collect()
    }

    /// Acks all of the deliveries in a transaction, or none. Returns the places of those that are stale.
    pub(crate) fn handle_pledge(
        &mut self,
        transaction: TransactionId,
        deliveries: &[(u64, u64)],
        now: Timestamp,
    ) -> Vec<u32> {
        self.advance(now);
        let stale = self.stale_for(transaction, deliveries);
        for (offset, _) in deliveries.iter().filter(|_| stale.is_empty()) {
            self.backlog.edit(*offset, |tried| tried.acked_in = Some(transaction));
        }
        self.advance(now);
        stale
    }

    /// Settles what a transaction has acked, or takes its abort for a nack.
    pub(crate) fn handle_conclusion(&mut self, transaction: TransactionId, conclusion: Conclusion, now: Timestamp) {
        let pledged = self.pledged_to(transaction);
        self.backlog.pledged.remove(&transaction);
        if conclusion == Conclusion::Committed {
            // A plain ack that is tried again has not been what settled them.
            self.tally.acked += pledged.len();
            self.backlog.settle(&pledged);
            return self.advance(now);
        }
        for offset in &pledged {
            self.backlog.edit(offset, |tried| tried.acked_in = None);
            if conclusion != Conclusion::Withdrawn {
                self.nack(offset, None, Some("its transaction was aborted".into()), now);
            }
        }
        self.advance(now);
    }

    /// The transactions that hold messages. It forgets those whose messages have gone in another way.
    pub(crate) fn pledgees(&mut self) -> Vec<TransactionId> {
        let holding =
            Vec::from_iter(self.backlog.pledged.keys().copied().filter(|it| !self.pledged_to(*it).is_empty()));
        self.backlog.pledged.retain(|transaction, _| holding.binary_search(transaction).is_ok());
        holding
    }

    fn pledged_to(&self, transaction: TransactionId) -> OffsetSet {
        let is_still = |offset: &u64| self.backlog.tried.get(offset).is_some_and(|it| it.acked_in == Some(transaction));
        self.backlog.pledged.get(&transaction).into_iter().flatten().filter(is_still).collect()
    }
}
