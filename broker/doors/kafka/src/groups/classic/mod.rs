//! The classic group protocol, as a state machine. It does no I/O, and time is an argument.
//!
//! ```text
//!          a member comes, goes or changes           all have joined             the leader has assigned
//! Stable -----------------------------------> Joining ---------------> Syncing -------------------------> Stable
//!                                                ^                        |
//!                                                +------------------------+  a member comes, goes or changes
//! ```
//!
//! After each `handle_*`, its driver records what [`Classic::poll_roster`] gives, and only then sends the replies. So
//! no member starts on a partition while metadata would still take a commit from its last holder.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError::{
    self, FencedInstanceId, GroupMaxSizeReached, IllegalGeneration, InconsistentGroupProtocol, RebalanceInProgress,
    UnknownMemberId,
};
use tidelog_metadata::{Roster, Seat};
use tidelog_proto::MemberId;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::consumer;

/// An empty group waits this long after each join for the next, since members tend to start together.
const GATHERING: Duration = Duration::from_millis(500);

pub(super) type Answer<T> = oneshot::Sender<Result<T, ResponseError>>;

/// An answer that has been decided, and is sent by calling it.
pub(super) type Reply = Box<dyn FnOnce() + Send>;

/// Who a request says that it is from.
#[derive(Clone, Debug)]
pub(super) struct Caller {
    pub(super) id: MemberId,
    /// Empty unless the member is static.
    pub(super) instance: String,
}

/// How a joining member comes by its id.
#[derive(Clone, Copy, Debug)]
pub(super) enum Identity {
    /// It has this one.
    Known(MemberId),
    /// It is to get this one.
    New(MemberId),
    /// It is to be told this one and join again, so that a join that is repeated leaves no second member behind.
    Offered(MemberId),
}

pub(super) struct Join {
    pub(super) identity: Identity,
    pub(super) protocol_type: String,
    pub(super) seat: Seat,
    /// Whether it can be told that it leads, and is not to assign.
    pub(super) may_skip_assigning: bool,
}

/// A member's place in a generation.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Joined {
    pub(super) id: MemberId,
    pub(super) generation: i32,
    pub(super) protocol: String,
    pub(super) leader: MemberId,
    pub(super) leaders_client: String,
    /// Only the leader is told.
    pub(super) members: Vec<(MemberId, Seat)>,
    /// For a leader: the assignments stand.
    pub(super) skips_assigning: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Stable,
    Joining { gather_until: Option<Instant>, deadline: Instant },
    Syncing { deadline: Instant },
}

struct Member {
    seat: Seat,
    /// It does not expire while it waits for an answer.
    expires_at: Instant,
    waiting: Option<Waiting>,
}

enum Waiting {
    Join(Answer<Joined>),
    Sync(Answer<Bytes>),
}

pub(super) struct Classic {
    phase: Phase,
    generation: i32,
    protocol_type: String,
    protocol: String,
    leader: MemberId,
    members: BTreeMap<MemberId, Member>,
    /// Ids that have been offered, and until when.
    offers: BTreeMap<MemberId, Instant>,
    /// The last generation that got its assignments, without the members that have gone since: those who may commit.
    roster: Roster,
    is_recorded: bool,
    replies: Vec<Reply>,
}

impl Classic {
    /// Carries on from a roster. Each member gets a whole session to find its new coordinator.
    pub(super) fn new(roster: Roster, now: Instant) -> Self {
        let member = |seat: &Seat| Member { seat: seat.clone(), expires_at: now + seat.session_timeout, waiting: None };
        let mut group = Self {
            phase: Phase::Stable,
            generation: roster.generation,
            protocol_type: roster.protocol_type.clone(),
            protocol: roster.protocol.clone(),
            leader: roster.leader,
            members: roster.seats.iter().map(|(id, seat)| (*id, member(seat))).collect(),
            offers: BTreeMap::new(),
            roster,
            is_recorded: true,
            replies: Vec::new(),
        };
        if group.roster.is_rebalancing {
            group.rebalance(now);
        }
        group
    }

    pub(super) fn handle_join(&mut self, join: Join, answer: Answer<Joined>, now: Instant) {
        let (id, predecessor) = match self.admit(&join, now) {
            Ok(admitted) => admitted,
            Err(error) => return self.reply(answer, Err(error)),
        };
        let (is_first, former_leader) = (self.members.is_empty(), self.leader);
        if let Some(predecessor) = predecessor {
            self.replace(predecessor, id);
        }
        let needs_no_round = self.members.get(&id).is_some_and(|known| match (self.phase, predecessor) {
            (Phase::Stable, Some(_)) => self.asks_the_same(&known.seat, &join.seat),
            // A leader joins again when it wants to assign again, as after a topic has grown.
            (Phase::Stable, None) => id != self.leader && known.seat.protocols == join.seat.protocols,
            (Phase::Syncing { .. }, None) => known.seat.protocols == join.seat.protocols,
            _ => false,
        });

        self.dismiss(id, RebalanceInProgress);
        let assignment = self.members.get(&id).map(|known| known.seat.assignment.clone()).unwrap_or_default();
        let (expires_at, seat) = (now + join.seat.session_timeout, Seat { assignment, ..join.seat });
        if predecessor.is_some() && needs_no_round {
            self.roster.seats.insert(id, seat.clone());
        }
        self.protocol_type = join.protocol_type;
        self.members.insert(id, Member { seat, expires_at, waiting: None });
        if needs_no_round {
            // A restarted leader has to know that it leads, or nobody watches the topics for new partitions. But one that
            // cannot skip assigning would work out an assignment that nobody is going to get.
            let skips_assigning = join.may_skip_assigning && predecessor.is_some() && self.leader == id;
            let joined =
                Joined { skips_assigning, ..self.joined(id, if skips_assigning { id } else { former_leader }) };
            return self.reply(answer, Ok(joined));
        }

        self.rebalance(now);
        self.member(id).waiting = Some(Waiting::Join(answer));
        if let Phase::Joining { gather_until, deadline } = &mut self.phase
            && (is_first || gather_until.is_some())
        {
            *gather_until = Some((now + GATHERING).min(*deadline));
        }
        self.finish_joining_if_due(now);
    }

    pub(super) fn handle_sync(
        &mut self,
        (caller, generation): (Caller, i32),
        mut assignments: BTreeMap<MemberId, Bytes>,
        answer: Answer<Bytes>,
        now: Instant,
    ) {
        if let Err(error) = self.hear(&caller, generation, now) {
            return self.reply(answer, Err(error));
        }
        if self.phase == Phase::Stable {
            let assignment = self.member(caller.id).seat.assignment.clone();
            return self.reply(answer, Ok(assignment));
        }
        if self.size_bytes() + assignments.values().map(Bytes::len).sum::<usize>() > Roster::MOST_BYTES {
            return self.reply(answer, Err(GroupMaxSizeReached));
        }
        self.dismiss(caller.id, RebalanceInProgress);
        self.member(caller.id).waiting = Some(Waiting::Sync(answer));
        if caller.id != self.leader {
            return;
        }

        for id in self.ids(|_| true) {
            let assignment = assignments.remove(&id).unwrap_or_default();
            self.member(id).seat.assignment = assignment.clone();
            if let Some(Waiting::Sync(answer)) = self.end_wait(id, now) {
                self.reply(answer, Ok(assignment));
            }
        }
        self.roster = Roster {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.leader,
            seats: self.members.iter().map(|(id, member)| (*id, member.seat.clone())).collect(),
            ..Roster::default()
        };
        (self.phase, self.is_recorded) = (Phase::Stable, false);
    }

    pub(super) fn handle_heartbeat(&mut self, (caller, generation): (Caller, i32), answer: Answer<()>, now: Instant) {
        let heard = self.hear(&caller, generation, now);
        self.reply(answer, heard);
    }

    /// An administrator may name a static member by its instance alone.
    pub(super) fn handle_leave(&mut self, mut caller: Caller, answer: Answer<()>, now: Instant) {
        if caller.id == MemberId(0) {
            caller.id = self.holder_of(&caller.instance).unwrap_or_default();
        }
        let known = if self.offers.remove(&caller.id).is_some() { Ok(()) } else { self.identify(&caller) };
        if known.is_ok() {
            self.remove(vec![caller.id], now);
        }
        self.reply(answer, known);
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.offers.retain(|_, until| now < *until);
        let has_not_synced = matches!(self.phase, Phase::Syncing { deadline } if now >= deadline);
        self.remove(self.ids(|member| member.waiting.is_none() && (has_not_synced || now >= member.expires_at)), now);
        self.finish_joining_if_due(now);
    }

    /// When [`Self::handle_timeout`] is due. `None` once the group has nothing to remember.
    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        let round = match self.phase {
            Phase::Stable => None,
            Phase::Joining { gather_until, deadline } => gather_until.or(Some(deadline)),
            Phase::Syncing { deadline } => Some(deadline),
        };
        let sessions = self.members.values().filter(|member| member.waiting.is_none()).map(|member| member.expires_at);
        sessions.chain(self.offers.values().copied()).chain(round).min()
    }

    /// The roster, if it has changed.
    pub(super) fn poll_roster(&mut self) -> Option<Roster> {
        let is_rebalancing = self.phase != Phase::Stable;
        (!std::mem::replace(&mut self.is_recorded, true)).then(|| Roster { is_rebalancing, ..self.roster.clone() })
    }

    pub(super) fn poll_replies(&mut self) -> Vec<Reply> {
        std::mem::take(&mut self.replies)
    }

    pub(super) fn phase(&self) -> Phase {
        self.phase
    }

    /// About what the members take, in memory or in a roster.
    pub(super) fn size_bytes(&self) -> usize {
        let offers_bytes = self.offers.len() * Seat::default().size_bytes();
        self.members.values().map(|member| member.seat.size_bytes()).sum::<usize>() + offers_bytes
    }

    /// The id of a joining member, and that of the static member whose place it takes.
    fn admit(&mut self, join: &Join, now: Instant) -> Result<(MemberId, Option<MemberId>), ResponseError> {
        let (Identity::Known(id) | Identity::New(id) | Identity::Offered(id)) = join.identity;
        let holder = self.holder_of(&join.seat.instance);
        if matches!(join.identity, Identity::Known(_)) && (holder.is_some() || !self.offers.contains_key(&id)) {
            self.identify(&Caller { id, instance: join.seat.instance.clone() })?;
        }
        let itself = holder.unwrap_or(id);
        let others = || self.members.iter().filter(|(id, _)| **id != itself).map(|(_, member)| &member.seat);
        let is_shared = |(name, _): &(String, _)| others().all(|other| other.subscription(name).is_some());
        if !join.seat.protocols.iter().any(is_shared)
            || (others().count() > 0 && join.protocol_type != self.protocol_type)
        {
            return Err(InconsistentGroupProtocol);
        }
        // Half is left for the assignments.
        let replaced_bytes = self.members.get(&itself).map_or(0, |member| member.seat.size_bytes());
        let assigned_bytes: usize = others().map(|seat| seat.assignment.len()).sum();
        if self.size_bytes() - replaced_bytes - assigned_bytes + join.seat.size_bytes() > Roster::MOST_BYTES / 2 {
            return Err(GroupMaxSizeReached);
        }
        if let Identity::Offered(_) = join.identity {
            self.offers.insert(id, now + join.seat.session_timeout);
            return Err(ResponseError::MemberIdRequired);
        }
        self.offers.remove(&id);
        Ok((id, holder.filter(|holder| *holder != id)))
    }

    /// Whether a restarted static member can have its predecessor's assignment. Its subscription's bytes differ in any
    /// case, since they also list what it holds.
    fn asks_the_same(&self, before: &Seat, now: &Seat) -> bool {
        let topics = |seat: &Seat| seat.subscription(&self.protocol).map(consumer::topics);
        before.protocols.first().map(|(name, _)| name) == now.protocols.first().map(|(name, _)| name)
            && topics(before) == topics(now)
    }

    fn holder_of(&self, instance: &str) -> Option<MemberId> {
        let mut members = self.members.iter().filter(|_| !instance.is_empty());
        members.find(|(_, member)| member.seat.instance == instance).map(|(id, _)| *id)
    }

    fn identify(&self, caller: &Caller) -> Result<(), ResponseError> {
        match self.holder_of(&caller.instance) {
            Some(holder) if holder != caller.id => Err(FencedInstanceId),
            None if !caller.instance.is_empty() || !self.members.contains_key(&caller.id) => Err(UnknownMemberId),
            _ => Ok(()),
        }
    }

    /// Renews a member's session, and tells whether its generation still stands.
    fn hear(&mut self, caller: &Caller, generation: i32, now: Instant) -> Result<(), ResponseError> {
        self.identify(caller)?;
        if generation < self.generation {
            return Err(IllegalGeneration);
        }
        let member = self.member(caller.id);
        member.expires_at = now + member.seat.session_timeout;
        // A later generation is one that an earlier coordinator began and did not record. It has assigned nothing.
        if generation > self.generation || matches!(self.phase, Phase::Joining { .. }) {
            return Err(RebalanceInProgress);
        }
        Ok(())
    }

    /// Gives a static member's seat to its next process. The roster follows, which fences the last one.
    fn replace(&mut self, old: MemberId, new: MemberId) {
        self.dismiss(old, FencedInstanceId);
        let member = self.members.remove(&old).expect("it holds the instance");
        self.members.insert(new, member);
        for leader in [&mut self.leader, &mut self.roster.leader].into_iter().filter(|leader| **leader == old) {
            *leader = new;
        }
        if let Some(seat) = self.roster.seats.remove(&old) {
            self.roster.seats.insert(new, seat);
            self.is_recorded = false;
        }
    }

    fn remove(&mut self, ids: Vec<MemberId>, now: Instant) {
        let before = self.members.len();
        for id in ids {
            self.dismiss(id, UnknownMemberId);
            self.members.remove(&id);
            self.is_recorded &= self.roster.seats.remove(&id).is_none();
        }
        if self.members.is_empty() {
            self.phase = Phase::Stable;
        } else if self.members.len() < before {
            self.rebalance(now);
            self.finish_joining_if_due(now);
        }
    }

    /// Starts a round of joining, unless one is under way. Members learn of it from their next heartbeat.
    fn rebalance(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Joining { .. }) {
            return;
        }
        for id in self.ids(|_| true) {
            if let Some(Waiting::Sync(answer)) = self.end_wait(id, now) {
                self.reply(answer, Err(RebalanceInProgress));
            }
        }
        self.phase = Phase::Joining { gather_until: None, deadline: self.round_deadline(now) };
    }

    fn finish_joining_if_due(&mut self, now: Instant) {
        let Phase::Joining { gather_until, deadline } = &mut self.phase else { return };
        *gather_until = gather_until.filter(|until| now < *until);
        let (is_gathering, is_overdue) = (gather_until.is_some(), now >= *deadline);
        let joined = self.ids(|member| member.waiting.is_some());
        if !is_overdue && (is_gathering || joined.len() < self.members.len()) {
            return;
        }
        // A static member keeps its seat for its whole session, so that it can restart without losing partitions.
        let late = self.ids(|member| member.waiting.is_none() && member.seat.instance.is_empty());
        if !late.is_empty() {
            return self.remove(late, now);
        }
        let deadline = self.round_deadline(now);
        let Some(first) = joined.first() else { return self.phase = Phase::Joining { gather_until: None, deadline } };

        self.leader = if joined.contains(&self.leader) { self.leader } else { *first };
        (self.phase, self.protocol) = (Phase::Syncing { deadline }, self.elect_protocol());
        self.generation = self.generation.saturating_add(1);
        self.members.values_mut().for_each(|member| member.seat.assignment = Bytes::new());
        for id in joined {
            if let Some(Waiting::Join(answer)) = self.end_wait(id, now) {
                self.reply(answer, Ok(self.joined(id, self.leader)));
            }
        }
    }

    /// Each member votes for its favourite among the protocols that all have.
    fn elect_protocol(&self) -> String {
        let seats = || self.members.values().map(|member| &member.seat);
        let names = self.members[&self.leader].seat.protocols.iter().map(|(name, _)| name);
        let shared: Vec<_> = names.filter(|name| seats().all(|seat| seat.subscription(name).is_some())).collect();
        let votes =
            seats().filter_map(|seat| seat.protocols.iter().map(|(name, _)| name).find(|name| shared.contains(name)));
        let votes: Vec<_> = votes.collect();
        let elected = shared.iter().rev().max_by_key(|name| votes.iter().filter(|vote| vote == name).count());
        elected.expect("a member is admitted only with a protocol that all others have").to_string()
    }

    fn joined(&self, id: MemberId, leader: MemberId) -> Joined {
        let members =
            self.members.iter().filter(|_| id == leader).map(|(id, member)| (*id, member.seat.clone())).collect();
        let leaders_client = self.members.get(&leader).map(|leader| leader.seat.client.clone()).unwrap_or_default();
        let (generation, protocol) = (self.generation, self.protocol.clone());
        Joined { id, generation, protocol, leader, leaders_client, members, skips_assigning: false }
    }

    fn round_deadline(&self, now: Instant) -> Instant {
        now + self.members.values().map(|member| member.seat.rebalance_timeout).max().unwrap_or_default()
    }

    /// Takes the request that a member waits on, if any. Its session runs from now.
    fn end_wait(&mut self, id: MemberId, now: Instant) -> Option<Waiting> {
        let member = self.member(id);
        member.waiting.take().inspect(|_| member.expires_at = now + member.seat.session_timeout)
    }

    /// Refuses the request that a member waits on, if any.
    fn dismiss(&mut self, id: MemberId, error: ResponseError) {
        match self.members.get_mut(&id).and_then(|member| member.waiting.take()) {
            Some(Waiting::Join(answer)) => self.reply(answer, Err(error)),
            Some(Waiting::Sync(answer)) => self.reply(answer, Err(error)),
            None => {}
        }
    }

    fn ids(&self, keep: impl Fn(&Member) -> bool) -> Vec<MemberId> {
        self.members.iter().filter(|(_, member)| keep(member)).map(|(id, _)| *id).collect()
    }

    fn member(&mut self, id: MemberId) -> &mut Member {
        self.members.get_mut(&id).expect("it has been identified")
    }

    fn reply<T: Send + 'static>(&mut self, answer: Answer<T>, result: Result<T, ResponseError>) {
        self.replies.push(Box::new(move || drop(answer.send(result))));
    }
}
