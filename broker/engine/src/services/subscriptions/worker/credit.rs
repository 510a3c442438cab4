//! How much a worker holds, and so how much more it may be given. No I/O and no clock.

use std::collections::BTreeMap;
use std::time::Duration;

use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Receipt, Result, limits};
use tokio::time::Instant;

use crate::queue::Verdict;

const DEFAULT_MESSAGES: usize = 100;
const DEFAULT_BYTES: usize = 32 << 20;

/// A worker that lets deliveries time out without a word may be frozen, and would use up their attempts. It gets no more
/// until it speaks, or for this long. A dead connection is found sooner.
const REST: Duration = Duration::from_secs(30);

pub(super) struct Credit {
    max_messages: usize,
    max_bytes: usize,
    /// Each delivery's size, and when its visibility timeout ends.
    held: BTreeMap<Receipt, (usize, Instant)>,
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
            held: BTreeMap::new(),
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

    /// How many messages and bytes one answer may have now, and whether the worker holds nothing.
    pub(super) fn room(&self) -> Option<(usize, usize, bool)> {
        let messages = self.max_messages.saturating_sub(self.held.len()).min(limits::DELIVERIES);
        let bytes = self.max_bytes.saturating_sub(self.held_bytes).min(limits::DEFAULT_ANSWER_BYTES);
        let is_willing = self.rests_until.is_none() && (self.held.is_empty() || !self.is_draining);
        (messages > 0 && bytes > 0 && is_willing).then_some((messages, bytes, self.held.is_empty()))
    }

    pub(super) fn handle_delivered(&mut self, deliveries: &[v1::Delivery], is_alone: bool, until: Instant) {
        for delivery in deliveries {
            let (Ok(receipt), size_bytes) = (delivery.receipt.parse(), prost::Message::encoded_len(delivery)) else {
                continue;
            };
            self.held.insert(receipt, (size_bytes, until));
            self.held_bytes += size_bytes;
        }
        self.is_draining = is_alone;
    }

    pub(super) fn handle_verdict(
        &mut self,
        verdict: &Verdict,
        receipts: &[Receipt],
        visibility: Duration,
        now: Instant,
    ) {
        for receipt in receipts {
            match verdict {
                Verdict::Extend { by } => {
                    self.held.entry(*receipt).and_modify(|(_, until)| *until = now + by.unwrap_or(visibility));
                }
                _ => self.held_bytes -= self.held.remove(receipt).map_or(0, |(size, _)| size),
            }
        }
    }

    /// Gives back the credit of what a cumulative ack of `receipt` covers beside that, and returns it.
    pub(super) fn take_before(&mut self, receipt: Receipt) -> Vec<Receipt> {
        let before = Receipt { offset: Offset(0), token: 0, ..receipt }..Receipt { token: 0, ..receipt };
        let (covered, sizes): (Vec<_>, Vec<_>) =
            self.held.extract_if(before, |_, _| true).map(|(it, (size, _))| (it, size)).unzip();
        self.held_bytes -= sizes.into_iter().sum::<usize>();
        covered
    }

    /// Gives back the credit of deliveries whose visibility timeout has ended.
    pub(super) fn expire(&mut self, visibility: Duration, now: Instant) {
        let (held, is_silent) = (self.held.len(), now - self.heard_at >= visibility / 2);
        self.held_bytes -=
            self.held.extract_if(.., |_, (_, until)| *until <= now).map(|(_, (size, _))| size).sum::<usize>();
        self.rests_until = self.rests_until.filter(|until| *until > now);
        if is_silent && self.held.len() < held {
            self.rests_until = Some(now + REST);
        }
    }

    pub(super) fn handle_sign_of_life(&mut self, now: Instant) {
        (self.heard_at, self.rests_until) = (now, None);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.max_messages == 0
    }
}
