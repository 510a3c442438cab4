//! What a member may do between its start and the moment that it has caught up with a leader.
//!
//! Raft rests on members that never forget a vote or an entry. One whose disk was restored from a snapshot has, and
//! nothing on that disk says so. With its vote, a member that lags could be elected, and committed entries would be
//! gone. So every member starts on probation, and goes by what others remember: its peers tell it their votes and the
//! ends of their logs, and brokers and bookies that look for a leader tell it the last entry that they saw committed.
//!
//! For a member that has forgotten nothing, these rules refuse no candidate that it had to accept: the peer with the
//! longest log can always be elected, and so can some member of any majority that has all committed entries.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::future::join_all;
use parking_lot::Mutex;
use tidelog_env::Env;
use tokio::time::{Instant, sleep, timeout};

use super::{Group, LogId, Vote, greet};
use crate::timing;
use crate::wire::raft::{log_id_from_wire, vote_from_wire};

/// How long a witness's word counts. Those that still run repeat it, and one that has died must not block elections.
const MEMORY: Duration = Duration::from_secs(3);

/// It doubles while peers are slower, up to the deadline of any call.
const ASK_PATIENCE: Duration = Duration::from_millis(500);
const ASK_PAUSE: Duration = Duration::from_millis(200);

/// Holds `None` once it is over.
pub(crate) struct Probation(Mutex<Option<Testimony>>);

struct Testimony {
    /// No vote is given before this time.
    votes_from: Instant,
    has_asked_peers: bool,
    /// The entries that witnesses have, each with when that was last heard.
    entries: BTreeMap<LogId, Instant>,
    /// The latest vote that a peer knows a majority to have granted. This member may have been part of that majority.
    leader: Option<Vote>,
}

impl Testimony {
    fn furthest(&self, now: Instant) -> Option<LogId> {
        self.entries.iter().rev().find(|(_, heard_at)| now < **heard_at + MEMORY).map(|(entry, _)| *entry)
    }
}

impl Probation {
    /// A member with an empty log has promised nothing yet.
    pub(crate) fn new(has_log: bool, now: Instant) -> Self {
        let testimony = Testimony {
            votes_from: now + timing::HEARING,
            has_asked_peers: false,
            entries: BTreeMap::new(),
            leader: None,
        };
        Self(Mutex::new(has_log.then_some(testimony)))
    }

    /// A peer has this entry, or a broker or bookie has seen it committed.
    pub(crate) fn handle_entry(&self, entry: LogId, now: Instant) {
        if let Some(testimony) = &mut *self.0.lock() {
            testimony.entries.retain(|_, heard_at| now < *heard_at + MEMORY);
            testimony.entries.insert(entry, now);
        }
    }

    fn handle_peers(&self, votes: impl Iterator<Item = Vote>, all_answered: bool, now: Instant) {
        if let Some(testimony) = &mut *self.0.lock() {
            let granted = votes.filter(|vote| vote.committed).chain(testimony.leader);
            testimony.leader = granted.max_by_key(|vote| vote.leader_id);
            testimony.has_asked_peers = true;
            if all_answered {
                testimony.votes_from = now;
            }
        }
    }

    /// A leader's entries have been stored up to `reached`, and it has committed up to `committed`.
    pub(crate) fn handle_append(&self, reached: Option<LogId>, committed: Option<LogId>, now: Instant) {
        self.0.lock().take_if(|testimony| reached >= committed.max(testimony.furthest(now)));
    }

    pub(crate) fn is_over(&self) -> bool {
        self.0.lock().is_none()
    }

    /// This member leads, so it has all that was committed.
    pub(crate) fn end(&self) {
        self.0.lock().take();
    }

    /// Whether this member may vote for a candidate whose log ends at `last`, be that itself or another.
    pub(crate) fn may_elect(&self, last: Option<LogId>, now: Instant) -> bool {
        self.0.lock().as_ref().is_none_or(|testimony| now >= testimony.votes_from && last >= testimony.furthest(now))
    }

    /// Whether this member may take entries from the leader that has this vote. One that was cut off may still believe
    /// that it leads, and needs no election. A later leader's entry shows that it has been replaced.
    pub(crate) fn may_follow(&self, vote: Vote, now: Instant) -> bool {
        self.0.lock().as_ref().is_none_or(|testimony| {
            testimony.has_asked_peers
                && testimony.leader.is_none_or(|known| vote.leader_id >= known.leader_id)
                && Some(LogId::new(vote.leader_id, u64::MAX)) >= testimony.furthest(now)
        })
    }

    /// The furthest entry that a witness has, or `None` once the probation is over.
    fn furthest(&self, now: Instant) -> Option<Option<LogId>> {
        self.0.lock().as_ref().map(|testimony| testimony.furthest(now))
    }
}

/// Asks the other voters what they remember, again and again until the probation is over.
pub(crate) async fn hear_peers(env: &Env, group: &Group) {
    let (me, mut complain_at) = (&*group.me, Some(Instant::now() + timing::HEARING + MEMORY));
    let mut patience = ASK_PATIENCE;
    while let Some(furthest) = me.probation.furthest(Instant::now()) {
        if furthest > me.log.last() && complain_at.take_if(|at| *at <= Instant::now()).is_some() {
            tracing::warn!(
                "other nodes have seen changes that this metadata node lacks, as after a restore from a snapshot; it \
                 helps to elect only a member that has them. If none has, restart every broker and bookie"
            );
        }
        let membership = group.membership();
        let others = membership.voter_ids().filter(|voter| *voter != me.incarnation);
        let addresses: Vec<_> = others.filter_map(|voter| Some(me.address_of(membership.get_node(&voter)?))).collect();
        let answers = join_all(addresses.iter().map(|address| timeout(patience, greet(env, address)))).await;
        if answers.iter().any(Result::is_err) {
            patience = timing::RAFT_CALL.min(2 * patience);
        }
        let greetings = answers.into_iter().filter_map(|answer| answer.ok()?.ok());
        let voters: Vec<_> = greetings.filter(|peer| peer.members.contains(&me.incarnation)).collect();
        let now = Instant::now();
        let ends = voters.iter().filter(|peer| membership.voter_ids().any(|voter| voter == peer.incarnation));
        ends.filter_map(|peer| peer.last).for_each(|last| me.probation.handle_entry(log_id_from_wire(last), now));
        let votes = voters.iter().filter_map(|peer| vote_from_wire(peer.vote).ok());
        me.probation.handle_peers(votes, !addresses.is_empty() && voters.len() == addresses.len(), now);
        sleep(ASK_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use openraft::impls::leader_id_adv::LeaderId;

    use super::*;

    fn entry(index: u64) -> Option<LogId> {
        Some(LogId::new(LeaderId { term: 1, node_id: 1 }, index))
    }

    fn granted(term: u64) -> Vote {
        Vote { leader_id: LeaderId { term, node_id: 1 }, committed: true }
    }

    #[test]
    fn a_restarted_member_elects_no_log_that_lacks_what_a_living_witness_has() {
        let start = Instant::now();
        let probation = Probation::new(true, start);
        assert!(!probation.may_elect(entry(9), start), "witnesses have had no time to speak");
        probation.handle_entry(entry(9).unwrap(), start);
        assert_eq!([8, 9].map(|last| probation.may_elect(entry(last), start + timing::HEARING)), [false, true]);
        assert!(probation.may_elect(entry(8), start + MEMORY));
    }

    #[test]
    fn a_restarted_member_follows_no_leader_that_a_peer_knows_to_be_replaced() {
        let start = Instant::now();
        let probation = Probation::new(true, start);
        assert!(!probation.may_follow(granted(3), start));
        probation.handle_peers([granted(3), Vote { committed: false, ..granted(5) }].into_iter(), true, start);
        assert_eq!([2, 3].map(|term| probation.may_follow(granted(term), start)), [false, true]);
    }

    #[test]
    fn a_restarted_member_follows_no_leader_that_a_living_witness_has_seen_replaced() {
        let start = Instant::now();
        let probation = Probation::new(true, start);
        probation.handle_peers(std::iter::empty(), false, start);
        probation.handle_entry(LogId::new(granted(3).leader_id, 9), start);
        assert_eq!([2, 3].map(|term| probation.may_follow(granted(term), start)), [false, true]);
        assert!(probation.may_follow(granted(2), start + MEMORY));
    }

    #[test]
    fn probation_ends_only_once_the_member_has_caught_up() {
        let start = Instant::now();
        let probation = Probation::new(true, start);
        probation.handle_entry(entry(9).unwrap(), start);
        probation.handle_append(entry(8), entry(8), start);
        probation.handle_append(entry(9), entry(10), start);
        assert!(!probation.may_elect(entry(1), start));
        probation.handle_append(entry(10), entry(10), start);
        assert!(probation.may_elect(entry(1), start));
    }
}
