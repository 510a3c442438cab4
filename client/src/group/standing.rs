//! What a member holds, and how far it has come in each partition. No I/O and no clock.
//!
//! In a partition, `committed <= position <= handed`: the position is the first offset that has been handed out and is
//! not finished, and only the position is ever committed. A revoked partition hands out nothing more, and is accepted
//! away once nothing of it is unfinished and all is committed. So a planned move repeats nothing.

use std::collections::{BTreeMap, BTreeSet};

use tidelog_proto::{Error, Offset, Result};
use tokio::time::Instant;

/// A topic's place in the member's list, and a partition's number.
pub(super) type Place = (usize, u32);

/// A run of messages that the application has been given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Handout {
    pub(super) place: Place,
    /// Tells apart the times that the member has held this partition.
    pub(super) grant: u64,
    pub(super) first: Offset,
}

/// What has become of a handout's partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tenure {
    Assigned,
    Revoked,
    Lost,
}

struct Holding {
    grant: u64,
    /// The serial of the reader whose messages count, and where that starts.
    reader: (u64, Offset),
    /// The offset after the last that was handed out or passed over.
    handed: Offset,
    unfinished: BTreeSet<Offset>,
    /// The highest commit that is under way on the present stream, or confirmed.
    sent: Offset,
    committed: Offset,
    /// The first assignment that may not have listed it. Not every one is seen.
    revoked_by: Option<u64>,
}

/// The positions that a caller waits to see committed.
pub(super) struct Goal {
    positions: Vec<(Place, Offset)>,
    losses: u64,
}

pub(super) struct Standing {
    at_most_once: bool,
    /// Zero while it is in no group.
    member_id: u64,
    assignment: u64,
    holdings: BTreeMap<Place, Holding>,
    last_serial: u64,
    /// Rises whenever what is to be read changes.
    readers_version: u64,
    /// Until when no other member can have been given its partitions.
    lease_until: Instant,
    losses: u64,
    is_hurried: bool,
    /// Since when the application has been working on its oldest message, if it is not waiting for one.
    busy_since: Option<Instant>,
    /// It has left because the application took too long, and stays away until that is back.
    is_stalled: bool,
    /// It does not know whether a transaction has committed its offset. It holds nothing until it has joined anew.
    is_in_doubt: bool,
    is_leaving: bool,
    last_failure: Option<Error>,
    ending: Option<Result<()>>,
}

impl Standing {
    pub(super) fn new(at_most_once: bool, now: Instant) -> Self {
        Self {
            at_most_once,
            member_id: 0,
            assignment: 0,
            holdings: BTreeMap::new(),
            last_serial: 0,
            readers_version: 0,
            lease_until: now,
            losses: 0,
            is_hurried: false,
            busy_since: None,
            is_stalled: false,
            is_in_doubt: false,
            is_leaving: false,
            last_failure: None,
            ending: None,
        }
    }

    // What the link tells and asks.

    pub(super) fn member_id(&self) -> u64 {
        self.member_id
    }

    /// A broker that lags may send an assignment that is older than one seen before.
    pub(super) fn handle_assignment(&mut self, member_id: u64, number: u64, listed: &BTreeMap<Place, Offset>) {
        if number <= self.assignment || self.is_in_doubt {
            return;
        }
        for (_, holding) in self.holdings.iter_mut().filter(|(place, _)| !listed.contains_key(place)) {
            holding.revoked_by.get_or_insert(self.assignment + 1);
        }
        (self.member_id, self.assignment, self.readers_version) = (member_id, number, self.readers_version + 1);
        for (&place, &committed) in listed {
            self.last_serial += 1;
            let (grant, unfinished) = (self.last_serial, BTreeSet::new());
            let (reader, handed, sent) = ((grant, committed), committed, committed);
            self.holdings.entry(place).or_insert(Holding {
                grant,
                reader,
                handed,
                unfinished,
                sent,
                committed,
                revoked_by: None,
            });
        }
    }

    pub(super) fn handle_heard(&mut self, lease_until: Instant) {
        self.lease_until = self.lease_until.max(lease_until);
    }

    pub(super) fn handle_committed(&mut self, place: Place, offset: Offset) {
        self.holdings.entry(place).and_modify(|holding| holding.committed = holding.committed.max(offset));
    }

    /// The commits that are under way have been refused, or have lost their stream.
    pub(super) fn handle_unconfirmed(&mut self) {
        self.holdings.values_mut().for_each(|holding| holding.sent = holding.committed);
    }

    pub(super) fn handle_failure(&mut self, error: Error) {
        self.last_failure = Some(error);
    }

    pub(super) fn handle_lost(&mut self) {
        self.holdings.clear();
        (self.member_id, self.assignment, self.is_in_doubt) = (0, 0, false);
        (self.losses, self.readers_version) = (self.losses + 1, self.readers_version + 1);
    }

    pub(super) fn handle_stalled(&mut self) {
        self.handle_lost();
        self.is_stalled = self.busy_since.is_some();
    }

    pub(super) fn handle_ended(&mut self, ending: Result<()>) {
        self.ending.get_or_insert(ending);
    }

    /// The commits to send now. Unless they `are_due`, only those that somebody waits for, as the leader does for any
    /// progress in a revoked partition.
    pub(super) fn poll_commits(&mut self, are_due: bool) -> Vec<(Place, Offset)> {
        let all = std::mem::take(&mut self.is_hurried) || are_due || self.is_leaving;
        let (at_most_once, mut commits) = (self.at_most_once, Vec::new());
        for (place, holding) in &mut self.holdings {
            let position = holding.position(at_most_once);
            if position > holding.sent && (all || holding.revoked_by.is_some()) {
                holding.sent = position;
                commits.push((*place, position));
            }
        }
        commits
    }

    /// The latest assignment, up to `told`, that can be accepted. The partitions that it gives up are forgotten.
    pub(super) fn poll_acceptable(&mut self, told: u64) -> u64 {
        let is_busy = |holding: &&Holding| !holding.unfinished.is_empty() || holding.committed < holding.handed;
        let awaited = self.holdings.values().filter(is_busy).filter_map(|holding| holding.revoked_by).min();
        let acceptable = awaited.map_or(self.assignment, |number| number - 1).min(told);
        self.holdings.retain(|_, holding| holding.revoked_by.is_none_or(|number| number > acceptable));
        acceptable
    }

    pub(super) fn busy_since(&self) -> Option<Instant> {
        self.busy_since
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_leaving
    }

    pub(super) fn has_unconfirmed(&self) -> bool {
        self.holdings.values().any(|holding| holding.committed < holding.sent)
    }

    // What the feed tells and asks.

    pub(super) fn readers_version(&self) -> u64 {
        self.readers_version
    }

    /// The partitions to read, each with the serial and the starting offset of its reader.
    pub(super) fn to_read(&self) -> impl Iterator<Item = (Place, u64, Offset)> {
        let assigned = self.holdings.iter().filter(|(_, holding)| holding.revoked_by.is_none());
        assigned.map(|(place, holding)| (*place, holding.reader.0, holding.reader.1))
    }

    /// Whether the member can be sure that its partitions are still its own.
    pub(super) fn has_lease(&self, now: Instant) -> bool {
        now < self.lease_until
    }

    pub(super) fn is_read_by(&self, place: Place, serial: u64) -> bool {
        self.holdings.get(&place).is_some_and(|holding| holding.revoked_by.is_none() && holding.reader.0 == serial)
    }

    /// Notes that a reader has got to `next`, and hands out the messages from `first` if there are any.
    pub(super) fn hand_out(
        &mut self,
        place: Place,
        serial: u64,
        first: Option<Offset>,
        next: Offset,
    ) -> Option<Handout> {
        let is_current = self.is_read_by(place, serial);
        let holding = self.holdings.get_mut(&place).filter(|_| is_current)?;
        holding.handed = next;
        holding.unfinished.insert(first?);
        Some(Handout { place, grant: holding.grant, first: first? })
    }

    /// Whether every partition has been handed out up to its `stop`.
    pub(super) fn is_handed_out(&self, stop: impl Fn(Place) -> Offset) -> bool {
        self.holdings.iter().all(|(place, holding)| holding.handed >= stop(*place))
    }

    // What the application tells and asks.

    /// Tells whether the partition is still held, and whether a revocation waits for this.
    pub(super) fn finish(&mut self, handout: Handout) -> (bool, bool) {
        let Some(holding) = self.holding_of(handout) else { return (false, false) };
        holding.unfinished.remove(&handout.first);
        (true, holding.revoked_by.is_some())
    }

    /// Takes back all of a partition that has been handed out from `offset` on, so that it is read again.
    pub(super) fn put_back(&mut self, handout: Handout, offset: Offset) {
        let (serial, at_most_once) = (self.last_serial + 1, self.at_most_once);
        let Some(holding) = self.holding_of(handout).filter(|holding| !at_most_once && offset < holding.handed) else {
            return;
        };
        holding.unfinished.split_off(&offset);
        (holding.handed, holding.reader) = (offset, (serial, offset));
        (self.last_serial, self.readers_version) = (serial, self.readers_version + 1);
    }

    /// The member's id, if it still holds the handout's partition.
    pub(super) fn holder_of(&mut self, handout: Handout) -> Option<u64> {
        let member_id = self.member_id;
        self.holding_of(handout).map(|_| member_id)
    }

    pub(super) fn start_over(&mut self) {
        self.holdings.clear();
        (self.is_in_doubt, self.readers_version) = (self.member_id != 0, self.readers_version + 1);
    }

    pub(super) fn is_in_doubt(&self) -> bool {
        self.is_in_doubt
    }

    pub(super) fn tenure(&mut self, handout: Handout) -> Tenure {
        match self.holding_of(handout) {
            Some(Holding { revoked_by: None, .. }) => Tenure::Assigned,
            Some(_) => Tenure::Revoked,
            None => Tenure::Lost,
        }
    }

    /// Tells whether that ends a stall.
    pub(super) fn set_busy(&mut self, since: Option<Instant>) -> bool {
        std::mem::replace(&mut self.busy_since, since) != since && std::mem::take(&mut self.is_stalled)
    }

    /// Has all that is finished committed at once.
    pub(super) fn hurry(&mut self) -> Goal {
        self.is_hurried = true;
        let positions = self.holdings.iter().map(|(place, holding)| (*place, holding.position(self.at_most_once)));
        let open = positions.filter(|(place, position)| self.holdings[place].committed < *position);
        Goal { positions: open.collect(), losses: self.losses }
    }

    /// How the wait for a goal ends, once it does. A partition is accepted away only after its last commit.
    pub(super) fn has_reached(&self, goal: &Goal) -> Option<Result<()>> {
        if self.losses != goal.losses && !goal.positions.is_empty() {
            return Some(Err(Error::member_lost()));
        }
        let is_committed =
            |(place, position): &_| self.holdings.get(place).is_none_or(|held| held.committed >= *position);
        if goal.positions.iter().all(is_committed) { Some(Ok(())) } else { self.failure().map(Err) }
    }

    /// Once it is known: whether all that is handed out of the handout's partition has been committed, or it was lost.
    pub(super) fn is_all_committed(&mut self, handout: Handout) -> Option<Result<bool>> {
        match self.holding_of(handout) {
            Some(holding) if holding.committed < holding.handed => self.failure().map(Err),
            holding => Some(Ok(holding.is_some())),
        }
    }

    pub(super) fn leave(&mut self) {
        self.is_leaving = true;
    }

    pub(super) fn has_joined(&self) -> Option<Result<()>> {
        if self.member_id != 0 || self.losses > 0 { Some(Ok(())) } else { self.failure().map(Err) }
    }

    pub(super) fn why_out_of_reach(&self) -> Error {
        self.last_failure
            .clone()
            .unwrap_or_else(|| Error::unavailable("no broker answers"))
            .within("cannot join the group")
    }

    pub(super) fn ending(&self) -> Option<&Result<()>> {
        self.ending.as_ref()
    }

    pub(super) fn failure(&self) -> Option<Error> {
        self.ending.clone()?.err()
    }

    fn holding_of(&mut self, handout: Handout) -> Option<&mut Holding> {
        self.holdings.get_mut(&handout.place).filter(|holding| holding.grant == handout.grant)
    }
}

impl Holding {
    fn position(&self, at_most_once: bool) -> Offset {
        self.unfinished.first().copied().filter(|_| !at_most_once).unwrap_or(self.handed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: Place = (0, 1);
    const TWO: Place = (0, 2);

    fn holding_two() -> Standing {
        let mut standing = Standing::new(false, Instant::now());
        standing.handle_assignment(7, 1, &[(ONE, Offset(10)), (TWO, Offset(0))].into());
        standing
    }

    fn hand_out(standing: &mut Standing, place: Place, offset: u64) -> Option<Handout> {
        let serial = standing.holdings[&place].reader.0;
        standing.hand_out(place, serial, Some(Offset(offset)), Offset(offset + 1))
    }

    #[test]
    fn only_what_is_finished_without_a_gap_is_committed() {
        let mut standing = holding_two();
        let [first, second, third] = [10, 11, 12].map(|offset| hand_out(&mut standing, ONE, offset).unwrap());
        standing.finish(first);
        standing.finish(third);
        assert_eq!([standing.poll_commits(false), standing.poll_commits(true)], [vec![], vec![(ONE, Offset(11))]]);
        standing.finish(second);
        assert_eq!([standing.poll_commits(true), standing.poll_commits(true)], [vec![(ONE, Offset(13))], vec![]]);
        standing.handle_unconfirmed();
        assert_eq!(standing.poll_commits(true), [(ONE, Offset(13))]);
    }

    #[test]
    fn a_revoked_partition_goes_once_it_is_finished_and_committed_while_the_others_go_on() {
        let mut standing = holding_two();
        let in_hand = hand_out(&mut standing, ONE, 10).unwrap();
        standing.handle_assignment(7, 2, &[(TWO, Offset(0))].into());
        assert!(hand_out(&mut standing, ONE, 11).is_none() && hand_out(&mut standing, TWO, 0).is_some());
        assert_eq!(standing.poll_acceptable(2), 1);
        assert_eq!(standing.finish(in_hand), (true, true));
        assert_eq!((standing.poll_commits(false), standing.poll_acceptable(2)), (vec![(ONE, Offset(11))], 1));
        standing.handle_committed(ONE, Offset(11));
        assert_eq!((standing.poll_acceptable(2), standing.tenure(in_hand)), (2, Tenure::Lost));
    }

    #[test]
    fn progress_in_a_revoked_partition_is_committed_at_once() {
        let mut standing = holding_two();
        let [first, _] = [10, 11].map(|offset| hand_out(&mut standing, ONE, offset).unwrap());
        standing.handle_assignment(7, 2, &BTreeMap::new());
        standing.finish(first);
        assert_eq!(standing.poll_commits(false), [(ONE, Offset(11))]);
    }

    #[test]
    fn an_assignment_that_was_never_seen_is_not_accepted_early() {
        let mut standing = holding_two();
        hand_out(&mut standing, ONE, 10);
        standing.handle_assignment(7, 3, &BTreeMap::new());
        assert_eq!(standing.poll_acceptable(3), 1);
    }

    #[test]
    fn what_was_handed_out_before_a_loss_counts_for_nothing_after_it() {
        let mut standing = holding_two();
        let [first, second] = [10, 11].map(|offset| hand_out(&mut standing, ONE, offset).unwrap());
        standing.finish(first);
        let goal = standing.hurry();
        standing.handle_lost();
        standing.handle_assignment(8, 1, &[(ONE, Offset(10))].into());
        assert_eq!((standing.finish(second), standing.poll_commits(true)), ((false, false), vec![]));
        assert_eq!(standing.has_reached(&goal), Some(Err(Error::member_lost())));
    }
}
