//! The turns that keys take in a fair queue that keeps no order. None of this is stored.
//!
//! Each key has a line of its messages that are ready and have never been delivered. All others share the *common* line,
//! which takes its turn like any key: those without a key, those that were delayed or come again, those of keys beyond the
//! bound, and those that an earlier owner has read.

use std::collections::{BTreeMap, VecDeque};

use super::Facts;
use crate::offset_set::OffsetSet;

/// The key of a message that has none.
const COMMON: u64 = 0;

/// Keys with a line of their own.
const MOST: usize = 1_000;

#[derive(Debug)]
pub(super) struct Tenants {
    /// None is empty.
    lines: BTreeMap<u64, OffsetSet>,
    /// All of those together.
    lined_up: OffsetSet,
    /// Their keys and the common line's, the next first.
    turns: VecDeque<u64>,
}

impl Default for Tenants {
    fn default() -> Self {
        Self { lines: BTreeMap::new(), lined_up: OffsetSet::new(), turns: [COMMON].into() }
    }
}

impl Tenants {
    pub(super) fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Takes a message that has been found ready.
    pub(super) fn line_up(&mut self, &Facts { offset, key, .. }: &Facts) {
        let is_new = !self.lines.contains_key(&key);
        if key == COMMON || (is_new && self.lines.len() >= MOST) {
            return;
        }
        self.turns.extend(is_new.then_some(key));
        self.lines.entry(key).or_default().insert(offset);
        self.lined_up.insert(offset);
    }

    /// The messages that are `ready`, one from each line in turn.
    pub(super) fn candidates<'a>(&'a self, ready: &'a OffsetSet) -> impl Iterator<Item = u64> + 'a {
        let open = move |key: &u64| -> Box<dyn Iterator<Item = u64>> {
            match self.lines.get(key) {
                Some(line) => Box::new(line.iter().filter(|offset| ready.contains(*offset))),
                None => Box::new((ready - &self.lined_up).into_iter()),
            }
        };
        let (mut first_round, mut later_rounds) = (self.turns.iter().map(open), VecDeque::new());
        std::iter::from_fn(move || {
            loop {
                let mut line = first_round.next().or_else(|| later_rounds.pop_front())?;
                if let Some(offset) = line.next() {
                    later_rounds.push_back(line);
                    return Some(offset);
                }
            }
        })
    }

    /// A message has been delivered, so its line has had its turn.
    pub(super) fn handle_served(&mut self, &Facts { offset, key, .. }: &Facts) {
        let key = if self.lined_up.remove(offset) { key } else { COMMON };
        self.turns.remove(self.turns.iter().position(|other| *other == key).expect("each line has a turn"));
        if self.lines.get_mut(&key).is_some_and(|line| line.remove(offset) && line.is_empty()) {
            self.lines.remove(&key);
        } else {
            self.turns.push_back(key);
        }
    }

    /// Forgets those of the `touched` messages that are no longer `ready`.
    pub(super) fn follow(&mut self, touched: &OffsetSet, ready: &OffsetSet) {
        let gone = (touched & &self.lined_up) - ready;
        if !gone.is_empty() {
            self.lined_up -= &gone;
            self.lines.retain(|_, line| {
                *line -= &gone;
                !line.is_empty()
            });
            self.turns.retain(|key| *key == COMMON || self.lines.contains_key(key));
        }
    }
}
