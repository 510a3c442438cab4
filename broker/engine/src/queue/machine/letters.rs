//! A queue's dead letters: where they are, and the move that is under way.
//!
//! A move takes three steps. Its intent is stored, with a fixed target partition and the next sequence of a producer
//! that belongs to this queue. Then the messages are published, as one batch. Then the queue notes where they are. An
//! owner that finds an intent repeats the publish, and the target stores it once.
//!
//! Each owner counts its sequences from zero, under a producer epoch made of its own. So a queue whose stored state has
//! gone back, by an accepted loss, never sends new letters under a sequence that the target has seen.

use std::collections::BTreeMap;
use std::ops::Range;

use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::{Epoch, ProducerId, Sequence, TopicId};

use crate::offset_set::OffsetSet;

/// How many epochs a producer can have.
const PRODUCER_EPOCHS: u64 = 1 << 15;

/// A partition of any topic.
pub(crate) type Place = (TopicId, u32);

/// A move: to a dead-letter topic, or back from there.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Transfer {
    pub(crate) from: Place,
    pub(crate) to: Place,
    /// In `from`.
    pub(crate) offsets: OffsetSet,
    /// The number of partitions among which their keys chose `to`, or zero.
    pub(crate) routed_by: u32,
}

/// Which offsets of a partition can still be read.
pub(crate) struct Kept {
    pub(crate) start: u64,
    pub(crate) holes: Vec<Range<u64>>,
}

/// A partition that the queue publishes to.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Outlet {
    /// Zero until it is first used, and after its sequence has been lost.
    pub(super) producer: ProducerId,
    /// That of the owner which began the sequence.
    pub(super) epoch: Epoch,
    pub(super) sequence: Sequence,
    /// The queue's dead letters there.
    pub(super) dead: OffsetSet,
    /// Those that are to return, which no longer count as dead.
    pub(super) returning: OffsetSet,
    /// Those that have returned or been purged.
    pub(super) spent: OffsetSet,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Letters {
    pub(super) outlets: BTreeMap<Place, Outlet>,
    /// Those whose topics are deleted. They are stored like the others, and count again if those are restored.
    pub(super) parked: BTreeMap<Place, Outlet>,
    pub(super) transfer: Option<Transfer>,
    /// How many losses the partition had had when the dead-letter topic was last searched.
    pub(super) searched_after: u64,
    /// Since it was last stored.
    pub(super) has_changed: bool,
}

impl Letters {
    pub(super) fn begin(&mut self, transfer: Transfer, epoch: Epoch, random: u64) {
        assert!(self.transfer.is_none(), "a queue has one move at a time");
        self.outlets.extend(self.parked.remove_entry(&transfer.to));
        let outlet = self.outlets.entry(transfer.to).or_default();
        if outlet.producer == ProducerId(0) || outlet.epoch.0 / PRODUCER_EPOCHS != epoch.0 / PRODUCER_EPOCHS {
            (outlet.producer, outlet.sequence) = (ProducerId::of_mover(random), Sequence(0));
        }
        if std::mem::replace(&mut outlet.epoch, epoch) != epoch {
            outlet.sequence = Sequence(0);
        }
        (self.transfer, self.has_changed) = (Some(transfer), true);
    }

    pub(super) fn pending(&self) -> Option<(Transfer, ProducerStamp)> {
        let transfer = self.transfer.clone()?;
        let Outlet { producer, epoch, sequence, .. } = self.outlets[&transfer.to];
        Some((transfer, ProducerStamp { id: producer, epoch: (epoch.0 % PRODUCER_EPOCHS) as u16, sequence }))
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

    /// The offsets in `place` that have begun to move.
    pub(super) fn in_transfer(&self, place: Place) -> OffsetSet {
        self.transfer.as_ref().filter(|it| it.from == place).map(|it| it.offsets.clone()).unwrap_or_default()
    }

    /// Has dead letters return.
    pub(super) fn call_back(&mut self, place: Place, letters: &OffsetSet) {
        let outlet = self.outlets.entry(place).or_default();
        outlet.dead -= letters;
        outlet.returning |= letters;
        self.has_changed |= !letters.is_empty();
    }

    /// Is done with letters.
    pub(super) fn spend(&mut self, place: Place, letters: &OffsetSet) {
        let outlet = self.outlets.entry(place).or_default();
        outlet.dead -= letters;
        outlet.returning -= letters;
        outlet.spent |= letters;
        self.has_changed |= !letters.is_empty();
    }

    /// Parks the outlets of deleted topics, but for one that a move still needs, and takes the others back.
    pub(super) fn park(&mut self, is_deleted: impl Fn(TopicId) -> bool) {
        let is_moving = |place: &Place| self.transfer.as_ref().is_some_and(|it| [it.from, it.to].contains(place));
        self.outlets.extend(self.parked.extract_if(.., |place, _| !is_deleted(place.0)));
        self.parked.extend(self.outlets.extract_if(.., |place, _| is_deleted(place.0) && !is_moving(place)));
    }

    /// Forgets what is not `kept`, which is all of an erased topic. Tells how many letters were still needed.
    pub(super) fn retain(&mut self, kept: impl Fn(Place) -> Option<Kept>) -> u64 {
        let (mut lost, transfer) = (0, self.transfer.as_ref());
        self.outlets.retain(|place, outlet| {
            // The end of the move accounts for what it has found missing.
            if transfer.is_some_and(|it| it.from == *place) {
                return true;
            }
            let kept = kept(*place);
            let stays = kept.is_some() || transfer.is_some_and(|it| it.to == *place);
            let Kept { start, holes } = kept.unwrap_or(Kept { start: u64::MAX, holes: Vec::new() });
            for gone in holes.into_iter().chain(std::iter::once(0..start)) {
                lost += outlet.dead.remove_range(gone.clone()) + outlet.returning.remove_range(gone.clone());
                outlet.spent.remove_range(gone);
            }
            stays
        });
        self.has_changed |= lost > 0;
        lost
    }

    pub(super) fn count(&self, which: fn(&Outlet) -> &OffsetSet) -> u64 {
        self.outlets.values().map(|outlet| which(outlet).len()).sum()
    }
}
