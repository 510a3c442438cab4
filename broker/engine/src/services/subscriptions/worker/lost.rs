//! Deliveries that an owner may have made and the stream has never got. No I/O and no clock.
//!
//! Until they are undone, the owner takes the worker to hold them, and gives it the next messages of their keys. Those
//! must not reach the worker first. The owner recalls them along with the lost ones.

use std::collections::BTreeMap;

use tidelog_proto::Receipt;
use tidelog_proto::wire::v1;
use tokio::time::Instant;

/// Each entry has the time by which the owner has taken it back.
#[derive(Default)]
pub(super) struct Lost {
    takes: BTreeMap<u64, Instant>,
    withheld: BTreeMap<Receipt, Instant>,
}

impl Lost {
    /// Notes the `tokens` of takes that have failed, and removes the deliveries that come after one of theirs.
    pub(super) fn withhold(&mut self, tokens: Vec<u64>, deliveries: &mut Vec<v1::Delivery>, until: Instant) {
        self.takes.extend(tokens.into_iter().map(|token| (token, until)));
        if self.takes.is_empty() && self.withheld.is_empty() {
            return;
        }
        deliveries.retain(|delivery| {
            let is_lost = |it: Receipt| self.takes.contains_key(&it.token) || self.withheld.contains_key(&it);
            let follows_lost = delivery.follows.parse().is_ok_and(is_lost);
            self.withheld.extend(delivery.receipt.parse().ok().filter(|_| follows_lost).map(|it| (it, until)));
            !follows_lost
        });
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.takes.retain(|_, until| *until > now);
        self.withheld.retain(|_, until| *until > now);
    }
}

#[cfg(test)]
mod tests {
    use tidelog_proto::Offset;

    use super::*;

    fn delivery(offset: u64, token: u64, follows_token: u64) -> v1::Delivery {
        let receipt = |offset, token| Receipt { partition: 0, offset: Offset(offset), token }.to_string();
        v1::Delivery {
            receipt: receipt(offset, token),
            follows: receipt(offset - 1, follows_token),
            ..Default::default()
        }
    }

    #[test]
    fn all_that_comes_after_a_lost_delivery_is_withheld_and_nothing_else() {
        let (mut lost, until) = (Lost::default(), Instant::now());
        let mut sift = |tokens, mut deliveries| {
            lost.withhold(tokens, &mut deliveries, until);
            deliveries
        };
        assert_eq!(sift(vec![7], vec![]), []);
        assert_eq!(
            sift(vec![], vec![delivery(13, 8, 7), delivery(14, 8, 8), delivery(30, 8, 6)]),
            [delivery(30, 8, 6)]
        );
        assert_eq!(sift(vec![], vec![delivery(15, 9, 8), delivery(31, 9, 8)]), [delivery(31, 9, 8)]);
        lost.expire(until);
        assert!(lost.takes.is_empty() && lost.withheld.is_empty());
    }
}
