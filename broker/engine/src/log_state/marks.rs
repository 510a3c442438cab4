//! Where in a partition the messages are that a queue must read before it can place them.
//!
//! All others have priority 0, are due at once and never expire, so a queue takes them in by the range. That is what
//! lets it find one urgent message behind any backlog.

use std::ops::Range;

use tidelog_proto::Offset;
use tidelog_proto::entry::Contents;

use crate::offset_set::{self, OffsetSet};

/// Marks are for stretches of this many offsets, which keeps them small when every other message has one.
pub(super) const STRETCH: u64 = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Marks {
    pub(super) marked: OffsetSet,
    pub(super) urgent: OffsetSet,
}

impl Marks {
    pub(crate) fn record(&mut self, contents: &Contents) {
        let stretches = contents.first_offset.0 / STRETCH..contents.next_offset.0.div_ceil(STRETCH);
        if contents.is_urgent {
            self.urgent.insert_range(stretches.clone());
        }
        if contents.is_urgent || contents.is_timed || contents.is_private {
            self.marked.insert_range(stretches);
        }
    }

    pub(crate) fn forget_before(&mut self, start: Offset) {
        self.marked.remove_range(..start.0 / STRETCH);
        self.urgent.remove_range(..start.0 / STRETCH);
    }

    /// Those of `offsets` that must be read, and those among them that may have a priority.
    pub(crate) fn within(&self, offsets: Range<u64>) -> [OffsetSet; 2] {
        [&self.marked, &self.urgent].map(|stretches| {
            let mut found = OffsetSet::new();
            let starts = offset_set::starting_at(stretches, offsets.start / STRETCH).map(|stretch| stretch * STRETCH);
            for start in starts.take_while(|start| *start < offsets.end) {
                found.insert_range(start.max(offsets.start)..offsets.end.min(start + STRETCH));
            }
            found
        })
    }
}
