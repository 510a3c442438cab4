//! A queue's dead letters: where they are, and the move that is under way.
//!
//! A move takes three steps. Its intent is stored, with a fixed target partition and the next sequence of a producer
//! that belongs to this queue. Then the messages are published, as one batch. Then the queue notes where they are. An
//! owner that finds an intent repeats the publish, and the target stores it once.

use std::collections::BTreeMap;

use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::{ProducerId, Sequence, TopicId};

use crate::offset_set::OffsetSet;

/// A partition of any topic.
pub(crate) type Place = (TopicId, u32);

/// A move: to a dead-letter topic, or back from there.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Transfer {
    pub(crate) from: Place,
    pub(crate) to: Place,
    /// In `from`.
    pub(crate) offsets: OffsetSet,
}

/// A partition that the queue publishes to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Outlet {
    /// Zero until it is first used, and after its sequence has been lost.
    pub(super) producer: ProducerId,
    pub(super) sequence: Sequence,
    /// The queue's dead letters there.
    pub(super) dead: OffsetSet,
    /// Those that are to return, which no longer count as dead.
    pub(super) returning: OffsetSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Letters {
    pub(super) outlets: BTreeMap<Place, Outlet>,
    pub(super) transfer: Option<Transfer>,
    /// Since it was last stored.
    pub(super) has_changed: bool,
}

impl Letters {
    pub(super) fn begin(&mut self, transfer: Transfer, random: u64) {
        assert!(self.transfer.is_none(), "a queue has one move at a time");
        let outlet = self.outlets.entry(transfer.to).or_default();
        if outlet.producer == ProducerId(0) {
            (outlet.producer, outlet.sequence) = (ProducerId::of_mover(random), Sequence(0));
        }
        (self.transfer, self.has_changed) = (Some(transfer), true);
    }

    pub(super) fn pending(&self) -> Option<(Transfer, ProducerStamp)> {
        let transfer = self.transfer.clone()?;
        let Outlet { producer, sequence, .. } = self.outlets[&transfer.to];
        Some((transfer, ProducerStamp { id: producer, epoch: 0, sequence }))
    }

    /// Ends the move. Without the `count` of messages that the target took, its sequence is lost.
    pub(super) fn end(&mut self, count: Option<u32>) -> Option<Transfer> {
        let transfer = self.transfer.take()?;
        let outlet = self.outlets.entry(transfer.to).or_default();
        match count {
            Some(count) => outlet.sequence = outlet.sequence.after(count),
            None => outlet.producer = ProducerId(0),
        }
        self.has_changed = true;
        Some(transfer)
    }

    /// Takes the dead letters, and has them return unless they are purged. Tells how many there were.
    pub(super) fn take_dead(&mut self, are_returning: bool) -> u64 {
        let mut count = 0;
        for outlet in self.outlets.values_mut() {
            let dead = std::mem::take(&mut outlet.dead);
            count += dead.len();
            if are_returning {
                outlet.returning |= dead;
            }
        }
        self.has_changed |= count > 0;
        count
    }

    pub(super) fn count(&self, which: fn(&Outlet) -> &OffsetSet) -> u64 {
        self.outlets.values().map(|outlet| which(outlet).len()).sum()
    }

    /// The lowest offset of a letter that is still needed. One that is being stored may be anywhere.
    pub(super) fn oldest(&self) -> Option<u64> {
        let kept = self.outlets.values().flat_map(|outlet| [outlet.dead.min(), outlet.returning.min()]).flatten();
        kept.chain(self.transfer.as_ref().map(|_| 0)).min()
    }
}
