//! Judges a run by what its logs hold in the end.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;

use super::{Anomaly, Log, State, Transaction, TransactionHistory, Write};
use crate::Tag;

/// A partition, once every fault is healed and every transaction has had the time to end.
#[derive(Clone, Debug)]
pub struct FinalLog {
    /// Which one.
    pub log: Log,
    /// Retention has removed what came before this offset.
    pub start: u64,
    /// All that a reader finds, by offset.
    pub messages: Vec<(u64, Bytes)>,
    /// Its stable offset, if that is before its end.
    pub held_up_at: Option<u64>,
}

/// How the transactions of a run have ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Outcomes {
    /// Said to be committed, or found to be.
    pub committed: u64,
    /// The others.
    pub aborted: u64,
    /// Those of either kind whose commit got no clear answer.
    pub in_doubt: u64,
}

impl TransactionHistory {
    /// Fails unless each transaction is there whole or not at all, as its client was told, and every input was consumed once.
    pub fn verdict(&mut self, logs: &[FinalLog]) -> Result<Outcomes, Anomaly> {
        let (mut present, mut newest) = (BTreeSet::new(), BTreeMap::new());
        for &FinalLog { log, ref messages, held_up_at, .. } in logs {
            held_up_at.map_or(Ok(()), |offset| Err(Anomaly::Stuck { log, offset }))?;
            for (offset, body) in messages {
                let tag = self.read(log, *offset, body)?;
                present.insert(tag);
                newest.extend(self.write_of(tag).key.map(|key| ((log, key), *offset)));
            }
        }
        let is_replaced = |write: &Write| {
            write.key.and_then(|key| newest.get(&(write.log, key))).is_some_and(|last| Some(*last) > write.offset)
        };

        let has_expired =
            |write: &Write| logs.iter().any(|it| it.log == write.log && write.offset.unwrap_or_default() < it.start);

        let mut outcomes = Outcomes::default();
        for (number, transaction) in (0..).zip(&self.transactions) {
            outcomes.in_doubt += u64::from(transaction.state == State::InDoubt);
            if !transaction.is_committed() {
                outcomes.aborted += 1;
                continue;
            }
            outcomes.committed += 1;
            let writes = || transaction.tagged_writes(number);
            for (tag, write) in
                writes().filter(|(_, write)| !write.is_refused && !is_replaced(write) && !has_expired(write))
            {
                if !present.contains(&tag) {
                    let seen = writes().map(|(tag, _)| tag).find(|tag| present.contains(tag));
                    return Err(seen.map_or(Anomaly::Lost(tag), |seen| Anomaly::Torn { seen, missing: tag }));
                }
                self.check_not_skipped(tag, write)?;
            }
        }
        self.check_inputs().map(|()| outcomes)
    }

    fn check_not_skipped(&self, tag: Tag, write: &Write) -> Result<(), Anomaly> {
        let offset = write.offset.expect("it has been read");
        let mut pages = self.pages.iter().filter(|page| page.log == write.log && page.covered.contains(&offset));
        if pages.all(|page| page.shown.contains(&offset)) { Ok(()) } else { Err(Anomaly::Skipped(tag)) }
    }

    fn check_inputs(&self) -> Result<(), Anomaly> {
        for (input, tried) in &self.inputs {
            let by = Vec::from_iter(tried.iter().copied().filter(|it| self.transactions[*it as usize].is_committed()));
            if by.len() != 1 {
                return Err(Anomaly::NotConsumedOnce { input: *input, by });
            }
        }
        Ok(())
    }
}

impl Transaction {
    fn is_committed(&self) -> bool {
        self.state == State::Committed || self.writes.iter().any(|write| write.is_read)
    }

    fn tagged_writes(&self, writer: u32) -> impl Iterator<Item = (Tag, &Write)> {
        (0..).map(move |number| Tag { writer, number }).zip(&self.writes)
    }
}
