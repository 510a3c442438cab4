//! Finds the members that have been without a stream, or have kept a revoked partition without progress, for too long.
//!
//! The times are the leader's own, and start again under a new one. So an outage of metadata costs no member its place.

use std::collections::BTreeMap;

use tokio::time::Instant;

use crate::control::assignment::is_up;
use crate::{Catalog, GroupMember, MemberKey};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Wait {
    ForStream,
    /// For the member to accept the assignment of this number. It may have many messages to finish first, and the time
    /// is meant for one. So a rise in the sum of the offsets `committed` in what it gives up makes a new wait.
    ForAcceptance {
        assignment: u64,
        committed: u128,
    },
}

impl Wait {
    fn for_acceptance(catalog: &Catalog, member: &GroupMember) -> Option<Self> {
        let assignment = *member.revoked.values().min()?;
        let given_up = member.revoked.iter().filter(|(_, by)| **by == assignment);
        let offsets = given_up.filter_map(|(partition, _)| catalog.committed(member.key.0, *partition));
        Some(Self::ForAcceptance { assignment, committed: offsets.map(|offset| u128::from(offset.0)).sum() })
    }
}

/// When each wait was first seen.
#[derive(Default)]
pub(super) struct Timeouts(BTreeMap<(MemberKey, Wait), Instant>);

impl Timeouts {
    pub(super) fn overdue(&mut self, catalog: &Catalog, now: Instant) -> Vec<MemberKey> {
        let (earlier, mut overdue) = (std::mem::take(&mut self.0), Vec::new());
        for member in catalog.members() {
            // A member of a roster has no stream, and counts as present for as long as its group has a coordinator.
            let coordinator = catalog.roster(member.key.0).map(|roster| roster.coordinator);
            let broker = coordinator.or(member.attachment.map(|attachment| attachment.broker));
            let is_absent = !broker.is_some_and(|broker| is_up(catalog, broker));
            let waits = [
                is_absent.then_some((Wait::ForStream, member.terms.session_timeout)),
                Wait::for_acceptance(catalog, member).map(|wait| (wait, member.terms.processing_timeout)),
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
