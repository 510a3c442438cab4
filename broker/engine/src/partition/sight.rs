//! How far a reader may go in a partition, and what it is not shown on the way.

use std::ops::Range;
use std::time::Duration;

use tidelog_proto::entry::Contents;
use tidelog_proto::transaction::Role;
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{Offset, Result, StoredBatch};

use super::{OwnedPartition, Tail};
use crate::log_state::Census;

/// A partition at one moment. That is enough for a whole read, since nothing changes its outcome before the stable offset.
#[derive(Clone, Debug, Default)]
pub(super) struct Sight {
    /// The reader is given nothing from here on.
    pub(super) end: Offset,
    pub(super) unstable: Option<Range<Offset>>,
    isolation: Isolation,
    aborted: Option<Census>,
}

impl Sight {
    fn of(tail: &Tail, isolation: Isolation) -> Self {
        Self {
            end: if isolation == Isolation::Everything { tail.end } else { tail.stable() },
            unstable: tail.transactions.unstable_from().map(|stable| stable..tail.end),
            isolation,
            aborted: tail.transactions.is_used().then(|| tail.transactions.aborted.clone()),
        }
    }

    /// For a read of entries before `end`, all of which are objects' or outside transactions.
    pub(super) fn up_to(end: Offset, isolation: Isolation) -> Self {
        Self { end, isolation, ..Self::default() }
    }

    /// Before this offset only objects tell what is aborted, so the tail cache must not be read.
    pub(super) fn cached_from(&self) -> Offset {
        self.aborted.as_ref().map(|aborted| aborted.from).unwrap_or_default()
    }

    pub(super) fn shows_entry(&self, contents: &Contents) -> bool {
        self.shows(contents.role(), contents.first_offset)
    }

    pub(super) fn shows_cached(&self, stored: &StoredBatch) -> bool {
        self.shows(if stored.batch.is_marker() { Role::Commit } else { Role::Part }, stored.first_offset)
    }

    fn shows(&self, role: Role, first_offset: Offset) -> bool {
        match (self.isolation, role) {
            (Isolation::Everything, _) | (_, Role::Outside) => true,
            (isolation, Role::Commit | Role::Abort) => isolation == Isolation::CommittedWithMarkers,
            (_, Role::Aborted | Role::Gap) => false,
            (_, Role::Part) => self.aborted.as_ref().is_none_or(|aborted| !aborted.offsets.contains(first_offset.0)),
        }
    }
}

impl OwnedPartition {
    /// It waits for the take-over.
    pub(super) async fn sight(&self, isolation: Isolation) -> Result<Sight> {
        self.with_tail(|tail| Sight::of(tail, isolation)).await
    }

    /// The sight as soon as it reaches beyond `offset`, or `None` if that takes longer than `patience`.
    pub(super) async fn sight_beyond(
        &self,
        offset: Offset,
        isolation: Isolation,
        patience: Duration,
    ) -> Result<Option<Sight>> {
        self.tail_once(patience, |tail| Some(Sight::of(tail, isolation)).filter(|sight| sight.end > offset)).await
    }
}
