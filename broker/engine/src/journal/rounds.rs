//! Group commit: the changes that are made while one write is under way share the next.

use std::collections::BTreeSet;

use parking_lot::Mutex;
use tidelog_proto::{Error, Result};
use tokio::sync::{Notify, watch};

/// What the machines of one journal, each known by a `Key`, ask of its writer: that what they have changed be stored.
#[derive(Default)]
pub(crate) struct Rounds<Key> {
    open: Mutex<Round<Key>>,
    pub(crate) asked: Notify,
    confirmed: watch::Sender<Confirmed>,
}

#[derive(Clone, Copy, Default)]
struct Confirmed {
    rounds: u64,
    is_over: bool,
}

#[derive(Default)]
pub(crate) struct Round<Key> {
    pub(crate) number: u64,
    pub(crate) machines: BTreeSet<Key>,
    /// Something is to be written even without a change, to prove that this broker still owns the partition.
    pub(crate) must_write: bool,
    pub(crate) read_bytes: u64,
}

impl<Key: Ord + Default> Rounds<Key> {
    /// Has a machine's changes so far stored, and returns the round to wait for.
    pub(crate) fn ask(&self, machine: Key, must_write: bool) -> u64 {
        let mut open = self.open.lock();
        open.machines.insert(machine);
        open.must_write |= must_write;
        self.asked.notify_one();
        open.number
    }

    pub(crate) fn note_read(&self, size_bytes: usize) {
        self.open.lock().read_bytes += size_bytes as u64;
        self.asked.notify_one();
    }

    pub(crate) async fn confirmed(&self, round: u64) -> Result<()> {
        let mut confirmed = self.confirmed.subscribe();
        match confirmed.wait_for(|confirmed| confirmed.rounds > round || confirmed.is_over).await {
            Ok(confirmed) if confirmed.rounds > round => Ok(()),
            _ => Err(Error::outcome_unknown("the broker lost the partition before a majority had answered")),
        }
    }

    /// Closes the open round, and returns it.
    pub(crate) fn close(&self) -> Round<Key> {
        let mut open = self.open.lock();
        let next = Round { number: open.number + 1, ..Round::default() };
        std::mem::replace(&mut open, next)
    }

    pub(crate) fn confirm(&self, round: u64) {
        self.confirmed.send_modify(|confirmed| {
            assert!(round >= confirmed.rounds, "rounds are confirmed in order");
            confirmed.rounds = round + 1;
        });
    }

    pub(crate) fn end(&self) {
        self.confirmed.send_modify(|confirmed| confirmed.is_over = true);
    }
}
