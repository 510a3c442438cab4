//! Numbered bodies of random text, and which of them have come back.

use anyhow::{Context, ensure};
use rand::SeedableRng;
use rand::distr::{Alphanumeric, SampleString};
use rand::rngs::StdRng;

use crate::compare::turn::BODY_BYTES;

const NUMBER_BYTES: usize = 12;
const TEXT_BYTES: usize = BODY_BYTES as usize - NUMBER_BYTES;

/// A prime, so that a text repeats only long after any batch is full.
const POOL_BYTES: usize = 262_147;

pub(super) struct Tally {
    pool: String,
    /// By number, for each body that has been made.
    is_received: Vec<bool>,
}

impl Tally {
    pub(super) fn new() -> Self {
        let pool = Alphanumeric.sample_string(&mut StdRng::seed_from_u64(1), POOL_BYTES + TEXT_BYTES);
        Self { pool, is_received: Vec::new() }
    }

    pub(super) fn next_body(&mut self) -> String {
        let number = self.is_received.len();
        self.is_received.push(false);
        [&format!("{number:0NUMBER_BYTES$}"), self.text(number)].concat()
    }

    /// Fails unless the body is one of those made, unchanged, and has not come before.
    pub(super) fn receive(&mut self, body: &str) -> anyhow::Result<()> {
        let (number, text) = body.split_at_checked(NUMBER_BYTES).unwrap_or_default();
        let number = number.parse().ok().filter(|number| *number < self.is_received.len());
        let number = number.with_context(|| format!("a message has come that was not sent: {body:.40}"))?;
        ensure!(text == self.text(number), "the body of message {number} has changed");
        ensure!(!std::mem::replace(&mut self.is_received[number], true), "message {number} came twice");
        Ok(())
    }

    /// How many bodies were made. It fails unless all have come back.
    pub(super) fn total(&self) -> anyhow::Result<usize> {
        let missing = self.is_received.iter().filter(|is_received| !**is_received).count();
        ensure!(missing == 0, "{missing} messages were sent, and not received");
        Ok(self.is_received.len())
    }

    fn text(&self, number: usize) -> &str {
        &self.pool[number * TEXT_BYTES % POOL_BYTES..][..TEXT_BYTES]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_body_must_come_back_once_and_unchanged() {
        let mut tally = Tally::new();
        let [first, second] = [(); 2].map(|()| tally.next_body());
        assert_eq!(first.len(), BODY_BYTES as usize);
        tally.receive(&second).unwrap();
        let unsent = second.replacen('1', "2", 1);
        for (body, why) in [(&*second, "twice"), (&first[..100], "changed"), (&unsent, "not sent"), ("", "not sent")] {
            assert!(tally.receive(body).unwrap_err().to_string().contains(why), "{why}");
        }
        assert!(tally.total().is_err());
        tally.receive(&first).unwrap();
        assert_eq!(tally.total().unwrap(), 2);
    }
}
