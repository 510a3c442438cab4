//! Holds a group to its promises, by what its members see.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::{Context, Result, ensure};

use super::KEYS;

#[derive(Default)]
pub(super) struct History {
    /// By key, how many of its messages have been handled at least once.
    handled: RefCell<BTreeMap<u64, u64>>,
    /// By partition, the offsets that members have handled and then committed with a confirmation.
    confirmed: RefCell<BTreeMap<u32, Vec<Range<u64>>>>,
}

impl History {
    /// A message may be repeated, and must not come before an earlier one of its key.
    pub(super) fn handle(&self, body: Option<&[u8]>) -> Result<()> {
        let number: u64 = str::from_utf8(body.context("a message has no body")?)?.parse()?;
        let mut handled = self.handled.borrow_mut();
        let (count, place) = (handled.entry(number % KEYS).or_default(), number / KEYS);
        ensure!(place <= *count, "the group got message {number} before message {}", number - KEYS);
        *count = (*count).max(place + 1);
        Ok(())
    }

    /// If two members could both commit, or a commit were lost, some offsets would be confirmed twice.
    pub(super) fn confirm(&self, partition: u32, offsets: Range<u64>) -> Result<()> {
        let mut confirmed = self.confirmed.borrow_mut();
        let earlier = confirmed.entry(partition).or_default();
        let overlap = earlier.iter().find(|other| other.start.max(offsets.start) < other.end.min(offsets.end));
        ensure!(overlap.is_none(), "in partition {partition}, {offsets:?} were committed, and so were {overlap:?}");
        earlier.push(offsets);
        Ok(())
    }

    pub(super) fn handled(&self) -> u64 {
        self.handled.borrow().values().sum()
    }
}
