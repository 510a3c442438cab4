//! How much a worker holds, and so how much more it may be given. No I/O and no clock.

use std::ops::Range;
use std::time::Duration;

use rangemap::RangeMap;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Receipt, Result, limits};
use tokio::time::Instant;

use crate::queue::Verdict;

const DEFAULT_MESSAGES: usize = 100;
const DEFAULT_BYTES: usize = 32 << 20;

/// A worker that lets deliveries time out without a word may be frozen, and would use up their attempts. It gets no more
/// until it speaks, or for this long. A dead connection is found sooner.
const REST: Duration = Duration::from_secs(30);

/// A partition and an offset.
type Place = (u32, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
struct Held {
    token: u64,
    /// Of each message. Those of a run count as equal.
    size_bytes: usize,
    /// When the visibility timeout ends.
    until: Instant,
}

pub(super) struct Credit {
    max_messages: usize,
    max_bytes: usize,
    held: RangeMap<Place, Held>,
    held_messages: usize,
    held_bytes: usize,
    /// Nothing more is given until all that is held has gone.
    is_draining: bool,
    heard_at: Instant,
    rests_until: Option<Instant>,
}

impl Credit {
    pub(super) fn new(wire: Option<v1::Credit>, now: Instant) -> Result<Self> {
        let (max_messages, max_bytes) = (DEFAULT_MESSAGES, DEFAULT_BYTES);
        let mut credit = Self {
            max_messages,
            max_bytes,
            held: RangeMap::new(),
            held_messages: 0,
            held_bytes: 0,
            is_draining: false,
            heard_at: now,
            rests_until: None,
        };
        wire.map_or(Ok(()), |wire| credit.handle_limits(wire)).map(|()| credit)
    }

    pub(super) fn handle_limits(&mut self, v1::Credit { messages, bytes }: v1::Credit) -> Result<()> {
        if messages as usize > limits::CREDIT_MESSAGES {
            return Err(Error::invalid(format!("a credit may be for at most {} messages", limits::CREDIT_MESSAGES)));
        }
        self.max_messages = messages as usize;
        self.max_bytes = if bytes == 0 { DEFAULT_BYTES } else { bytes.try_into().unwrap_or(usize::MAX) };
        Ok(())
    }

    pub(super) fn max_messages(&self) -> usize {
        self.max_messages
    }

    /// How many messages and bytes one answer may have now, and whether the worker holds nothing.
    pub(super) fn room(&self) -> Option<(usize, usize, bool)> {
        let messages = self.max_messages.saturating_sub(self.held_messages).min(limits::DELIVERIES);
        let bytes = self.max_bytes.saturating_sub(self.held_bytes).min(limits::DEFAULT_ANSWER_BYTES);
        let is_willing = self.rests_until.is_none() && (self.held.is_empty() || !self.is_draining);
        (messages > 0 && bytes > 0 && is_willing).then_some((messages, bytes, self.held.is_empty()))
    }

    /// Counts `count` messages from `first` on, of this size together. An earlier delivery of one has ended.
    pub(super) fn handle_delivered(&mut self, first: Receipt, count: u32, size_bytes: usize, until: Instant) {
        let (places, count) = (places(first, count as usize), count as usize);
        self.release(self.within(&places).collect());
        let size_bytes = size_bytes.div_ceil(count);
        self.held.insert(places, Held { token: first.token, size_bytes, until });
        (self.held_messages, self.held_bytes) = (self.held_messages + count, self.held_bytes + count * size_bytes);
    }

    /// Follows the deliveries of one answer, whose one message may have to go alone.
    pub(super) fn handle_answer(&mut self, is_alone: bool) {
        self.is_draining = is_alone;
    }

    pub(super) fn handle_verdict(
        &mut self,
        verdict: &Verdict,
        receipts: &[Receipt],
        visibility: Duration,
        now: Instant,
    ) {
        for run in receipts.chunk_by(|one, next| one.after(1) == *next) {
            let its_own =
                self.within(&places(run[0], run.len())).filter(|(_, held)| held.token == run[0].token).collect();
            let Verdict::Extend { by } = verdict else {
                self.release(its_own);
                continue;
            };
            let until = now + by.unwrap_or(visibility);
            self.held.extend(its_own.into_iter().map(|(places, held)| (places, Held { until, ..held })));
        }
    }

    /// Gives back the credit of what a cumulative ack of `receipt` covers beside that, and returns it.
    pub(super) fn take_before(&mut self, Receipt { partition, offset, .. }: Receipt) -> Vec<Receipt> {
        let covered: Vec<_> = self.within(&((partition, 0)..(partition, offset.0))).collect();
        let receipts = covered.iter().flat_map(|(places, Held { token, .. })| {
            (places.start.1..places.end.1).map(|offset| Receipt { partition, offset: Offset(offset), token: *token })
        });
        let receipts = receipts.collect();
        self.release(covered);
        receipts
    }

    /// Gives back the credit of deliveries whose visibility timeout has ended.
    pub(super) fn expire(&mut self, visibility: Duration, now: Instant) {
        let (held, is_silent) = (self.held_messages, now - self.heard_at >= visibility / 2);
        let overdue = self.held.iter().filter(|(_, held)| held.until <= now);
        self.release(overdue.map(|(places, held)| (places.clone(), *held)).collect());
        self.rests_until = self.rests_until.filter(|until| *until > now);
        if is_silent && self.held_messages < held {
            self.rests_until = Some(now + REST);
        }
    }

    fn within(&self, places: &Range<Place>) -> impl Iterator<Item = (Range<Place>, Held)> {
        let parts = self
            .held
            .overlapping(places)
            .map(|(run, held)| (run.start.max(places.start)..run.end.min(places.end), *held));
        parts.filter(|(part, _)| !part.is_empty())
    }

    fn release(&mut self, runs: Vec<(Range<Place>, Held)>) {
        for (places, Held { size_bytes, .. }) in runs {
            let count = (places.end.1 - places.start.1) as usize;
            (self.held_messages, self.held_bytes) = (self.held_messages - count, self.held_bytes - count * size_bytes);
            self.held.remove(places);
        }
    }

    pub(super) fn handle_sign_of_life(&mut self, now: Instant) {
        (self.heard_at, self.rests_until) = (now, None);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.max_messages == 0
    }
}

fn places(Receipt { partition, offset, .. }: Receipt, count: usize) -> Range<Place> {
    (partition, offset.0)..(partition, offset.0.saturating_add(count as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_gives_its_credit_back_message_by_message() {
        let (now, visibility) = (Instant::now(), Duration::from_secs(1));
        let receipt = |offset, token| Receipt { partition: 3, offset: Offset(offset), token };
        let mut credit = Credit::new(Some(v1::Credit { messages: 10, bytes: 1000 }), now).unwrap();
        credit.handle_delivered(receipt(20, 7), 8, 800, now + visibility);
        let settled = [receipt(22, 7), receipt(23, 7), receipt(24, 6), receipt(u64::MAX, 7)];
        credit.handle_verdict(&Verdict::Release, &settled, visibility, now);
        assert_eq!(credit.room(), Some((4, 400, false)));
        assert_eq!(credit.take_before(receipt(25, 7)), [receipt(20, 7), receipt(21, 7), receipt(24, 7)]);
        credit.handle_verdict(&Verdict::Extend { by: Some(9 * visibility) }, &[receipt(26, 7)], visibility, now);
        credit.handle_sign_of_life(now + visibility);
        credit.expire(visibility, now + visibility);
        assert_eq!(credit.room(), Some((9, 900, false)));
    }
}
