//! The message ids that a partition has stored lately. None is forgotten before [`ID_WINDOW`] is over.
//!
//! A busy partition has millions, which is too many for each checkpoint. So a checkpoint that has many ids becomes a
//! *page*: later checkpoints name its place in the state log, and have only the ids that came after it.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::{Offset, Timestamp};

use super::LogPosition;

/// A checkpoint with this many ids, which is 2 MiB of them, becomes a page.
pub(super) const PAGE_IDS: usize = 1 << 16;

/// One table of millions would hold its thread up whenever it grows or is swept.
const TABLES: usize = 32;

/// Ids that arrive within so many milliseconds expire together, with the last of them.
const ARRIVAL_MILLIS: i64 = 100;

/// Stands for an id of any length. With 128 bits, two ids of one window do not collide by accident.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct IdHash(pub(crate) [u8; 16]);

impl IdHash {
    pub(crate) fn of(id: &str) -> Self {
        Self(twox_hash::XxHash3_128::oneshot(id.as_bytes()).to_le_bytes())
    }

    /// What stands for the same id on a private message. No publisher can choose an id that has this hash.
    pub(crate) fn private(self) -> Self {
        Self(twox_hash::XxHash3_128::oneshot_with_seed(1, &self.0).to_le_bytes())
    }

    fn table(self) -> usize {
        usize::from(self.0[0]) % TABLES
    }
}

/// A confirmed checkpoint whose ids later ones leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Page {
    /// Its place in the state log.
    pub(crate) at: LogPosition,
    /// The offset and the time of its last id.
    pub(crate) last: (Offset, Timestamp),
}

/// Ids that expire together.
#[derive(Debug)]
struct Arrival {
    count: usize,
    last: (Offset, Timestamp),
}

#[derive(Debug, Default)]
pub(super) struct RecentIds {
    /// None while there are no ids. They also have expired ids that have not been swept yet.
    tables: Vec<HashMap<IdHash, Offset>>,
    /// The ids of messages before this offset have expired.
    floor: Offset,
    /// These three are in the order of the log.
    arrivals: VecDeque<Arrival>,
    pages: VecDeque<Page>,
    unpaged: VecDeque<(IdHash, Offset, Timestamp)>,
    count: usize,
    /// How many ids have expired since a table was last swept, and which table is next.
    expired: usize,
    next_swept: usize,
}

impl RecentIds {
    pub(super) fn len(&self) -> usize {
        self.count
    }

    /// How many ids take memory.
    #[cfg(test)]
    pub(super) fn held(&self) -> usize {
        self.tables.iter().map(HashMap::len).sum()
    }

    /// No id before this offset holds. `None` if none does at all.
    pub(super) fn floor(&self) -> Option<Offset> {
        (self.count > 0).then_some(self.floor)
    }

    pub(super) fn offset_of(&self, id: IdHash) -> Option<Offset> {
        self.tables.get(id.table())?.get(&id).copied().filter(|offset| *offset >= self.floor)
    }

    pub(super) fn record(&mut self, id: IdHash, offset: Offset, at: Timestamp) {
        self.tables.resize_with(TABLES, HashMap::new);
        self.tables[id.table()].insert(id, offset);
        // Ids expire in order, so one that an earlier owner's clock has dated back waits for those before it.
        let at = self.arrivals.back().map_or(at, |newest| at.max(newest.last.1));
        let together = self.arrivals.pop_back_if(|newest| newest.last.1.0 / ARRIVAL_MILLIS == at.0 / ARRIVAL_MILLIS);
        self.arrivals.push_back(Arrival { count: together.map_or(0, |arrival| arrival.count) + 1, last: (offset, at) });
        self.unpaged.push_back((id, offset, at));
        self.count += 1;
    }

    pub(super) fn forget_expired(&mut self, now: Timestamp) {
        let before = self.count;
        while let Some(arrival) = self.arrivals.pop_front_if(|oldest| now.since(oldest.last.1) > ID_WINDOW) {
            (self.count, self.floor) = (self.count - arrival.count, arrival.last.0 + 1);
        }
        if self.count == before {
            return;
        }
        if self.count == 0 {
            return *self = Self::default();
        }
        let floor = self.floor;
        self.pages.retain(|page| page.last.0 >= floor);
        self.unpaged.drain(..self.unpaged.partition_point(|(_, offset, _)| *offset < floor));

        // Every table is swept once while a quarter as many ids expire as there are.
        let per_sweep = self.count / (4 * TABLES) + 1;
        self.expired += before - self.count;
        for _ in 0..(self.expired / per_sweep).min(TABLES) {
            let table = &mut self.tables[self.next_swept];
            table.retain(|_, offset| *offset >= floor);
            table.shrink_to(2 * table.len());
            self.next_swept = (self.next_swept + 1) % TABLES;
        }
        self.expired %= per_sweep;
    }

    pub(super) fn lose(&mut self, hole: &Range<Offset>) {
        self.tables.iter_mut().for_each(|table| table.retain(|_, offset| !hole.contains(offset)));
        self.unpaged.retain(|(_, offset, _)| !hole.contains(offset));
    }

    pub(super) fn handle_page(&mut self, page: Page) {
        let paged = self.unpaged.partition_point(|(_, offset, _)| *offset <= page.last.0);
        // Otherwise its ids have all expired while it was being written.
        if paged > 0 {
            self.unpaged = self.unpaged.split_off(paged);
            self.pages.push_back(page);
        }
    }

    pub(super) fn pages(&self) -> &VecDeque<Page> {
        &self.pages
    }

    /// The ids that no page has, oldest first.
    pub(super) fn unpaged(&self) -> &VecDeque<(IdHash, Offset, Timestamp)> {
        &self.unpaged
    }
}
