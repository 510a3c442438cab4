//! Finds the members that have been without a stream, or have kept a revoked partition, for too long.
//!
//! The times are the leader's own, and start again under a new one. So an outage of metadata costs no member its place.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::control::assignment::is_up;
use crate::{Catalog, MemberKey};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wait {
    ForStream,
    /// For the member to accept the assignment of this number.
    ForAcceptance(u64),
}

/// When each wait was first seen.
#[derive(Default)]
pub(super) struct Timeouts(BTreeMap<(MemberKey, Wait), Instant>);

impl Timeouts {
    pub(super) fn overdue(&mut self, catalog: &Catalog, now: Instant) -> Vec<MemberKey> {
        let (earlier, mut overdue) = (std::mem::take(&mut self.0), Vec::new());
        for member in catalog.members() {
            let is_absent = !member.attachment.is_some_and(|attachment| is_up(catalog, attachment.broker));
            let waits = [
                is_absent.then_some((Wait::ForStream, member.terms.session_timeout)),
                member.revoked.values().min().map(|by| (Wait::ForAcceptance(*by), member.terms.processing_timeout)),
            ];
            for (wait, timeout) in waits.into_iter().flatten() {
                let since = earlier.get(&(member.key, wait)).copied().unwrap_or(now);
                self.0.insert((member.key, wait), since);
                if now.duration_since(since) >= timeout {
                    overdue.push(member.key);
                }
            }
        }
        overdue
    }
}
