//! One member's stream, from its first assignment to its end.
//!
//! The session never waits for the member to read, nor for metadata: what is to be told, and what is to be proposed, is
//! state that later news is merged into. So heartbeats are heard whatever else is stuck, and memory is bounded by the
//! member's partitions. One command is in flight at a time, and a partition's commits go before the acceptance or leave
//! that gives it up.

use std::sync::Arc;

use futures::future::BoxFuture;
use futures::{FutureExt, TryStreamExt};
use tidelog_metadata::{Attachment, Catalog, GroupCommand, GroupMember, MetadataClient, MetadataError, Offsets};
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::wire::v1::join_response::Event;
use tidelog_proto::{Error, ErrorCode, FetchLimits, GroupId, Offset, PartitionId, Result, duration_to_wire};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::Requests;
use super::feed::{Feed, position};
use super::unchecked::{Checked, Unchecked};
use crate::access::Caller;
use crate::services::groups::Groups;
use crate::services::groups::attendance::Seat;

pub(super) struct Session {
    metadata: MetadataClient,
    seat: Seat,
    hello: v1::Hello,
    /// The member as the catalog last showed it.
    member: Arc<GroupMember>,
    /// Its commits since it was given each partition, which the catalog does not show.
    committed: Offsets,
    heard_at: Instant,
    feed: Feed,
    /// The highest `next_offset` that has been sent of each partition. `None` until the first poll.
    delivered: Option<Offsets>,
    unchecked: Unchecked,
    wanted: Wanted,
    proposal: Option<BoxFuture<'static, (GroupCommand, Result<()>)>>,
    news: News,
}

/// What is yet to be proposed.
#[derive(Default)]
struct Wanted {
    /// Whether the catalog has ever shown the member on this stream.
    is_attached: bool,
    commit: Offsets,
    accept: Option<u64>,
    /// How the stream ends once the member has left.
    leave: Option<Result<()>>,
}

/// What is yet to be told.
#[derive(Default)]
struct News {
    /// The number of the last assignment that was.
    told: u64,
    heartbeat: Option<u64>,
    committed: Offsets,
    refused: Option<v1::Committed>,
    is_polled: bool,
    polled: Option<(PartitionId, Event)>,
}

impl Session {
    pub(super) fn new(
        groups: &Groups,
        caller: &Caller,
        (seat, committed): (Seat, Offsets),
        hello: v1::Hello,
        page: FetchLimits,
    ) -> Result<Self> {
        let metadata = groups.router.metadata().clone();
        let catalog = metadata.catalog();
        let member = catalog.member(seat.key).cloned().ok_or_else(|| lost(&catalog, seat.key.0, &hello.instance))?;
        let wanted = Wanted { is_attached: member.attachment == Some(seat.attachment), ..Wanted::default() };
        let (feed, heard_at) = (Feed::new(&groups.router, caller, &hello.group, page), Instant::now());
        Ok(Self {
            metadata,
            seat,
            hello,
            member,
            committed,
            heard_at,
            feed,
            delivered: None,
            unchecked: Unchecked::new(groups),
            wanted,
            proposal: None,
            news: News::default(),
        })
    }

    pub(super) async fn run(mut self, requests: Requests, events: mpsc::Sender<Result<v1::JoinResponse>>) {
        let ending = self.converse(requests, &events).await;
        let outcomes = [self.take_committed(), self.news.refused.take().map(Event::Committed)];
        let outcomes = outcomes.into_iter().flatten().map(|event| Ok(v1::JoinResponse { event: Some(event) }));
        // The seat goes first, so that the session timeout does not wait for a member that reads nothing.
        drop(self);
        for last in outcomes.chain(ending.err().map(Err)) {
            drop(events.send(last).await);
        }
    }

    async fn converse(
        &mut self,
        mut requests: Requests,
        events: &mpsc::Sender<Result<v1::JoinResponse>>,
    ) -> Result<()> {
        let (changed, mut is_open) = (self.seat.news.clone(), true);
        let mut silence = std::pin::pin!(sleep_until(self.heard_at));
        loop {
            self.propose_next();
            if !is_open && self.proposal.is_none() && self.unchecked.is_empty() {
                return Ok(());
            }
            let is_leaving = self.wanted.leave.is_some();
            if is_leaving || !is_open {
                self.unchecked.hurry();
            }
            tokio::select! {
                biased;
                Some((command, outcome)) = async { Some(self.proposal.as_mut()?.await) } => {
                    self.proposal = None;
                    if let Some(ending) = self.handle_outcome(command, outcome) {
                        return ending;
                    }
                }
                checked = self.unchecked.next(), if !self.unchecked.is_empty() => self.handle_checked(checked),
                () = changed.notified(), if !is_leaving => self.follow_catalog()?,
                Ok(room) = events.reserve(), if self.news.has_any(&self.member) => {
                    self.take_event().into_iter().zip([room]).for_each(|(event, room)| {
                        room.send(Ok(v1::JoinResponse { event: Some(event) }));
                    });
                }
                request = requests.try_next(), if is_open && !is_leaving => match request? {
                    Some(request) => self.handle_request(request.request)?,
                    None => is_open = false,
                },
                polled = self.feed.next(), if self.news.is_polled && self.news.polled.is_none() => {
                    self.news.polled = Some(polled?);
                }
                () = &mut silence, if !is_leaving => match self.heard_at + self.member.terms.session_timeout {
                    due if due > Instant::now() => silence.as_mut().reset(due),
                    // The member may be alive on another stream, which this one must not take it from.
                    _ if !self.wanted.is_attached => {
                        return Err(Error::unavailable("the stream has been silent for the session timeout"));
                    }
                    _ => self.wanted.leave = Some(Err(Error::member_lost())),
                },
            }
        }
    }

    fn handle_request(&mut self, request: Option<Request>) -> Result<()> {
        self.heard_at = Instant::now();
        match request
            .ok_or_else(|| Error::invalid("a request is empty, or of a kind that this release does not know"))?
        {
            Request::Hello(_) => return Err(Error::invalid("only a stream's first request may be a `hello`")),
            Request::Heartbeat(heartbeat) => self.news.heartbeat = Some(heartbeat.number),
            Request::Poll(_) => {
                self.news.is_polled = true;
                self.delivered.get_or_insert_default();
                self.feed.start(&self.metadata.catalog(), &self.member, &self.committed);
            }
            Request::Commit(v1::Commit { offsets }) => match self.check_commit(&offsets) {
                Ok(held) if self.delivered.is_none() => {
                    held.into_iter().for_each(|(id, at)| self.unchecked.add(id, at))
                }
                Ok(checked) => checked.into_iter().for_each(|(id, offset)| raise(&mut self.wanted.commit, id, offset)),
                Err(error) => self.news.refused = Some(v1::Committed { offsets, error: Some(error.into()) }),
            },
            // A number that the member cannot have seen would free partitions that it still reads.
            Request::Accept(accept) if accept.assignment > self.news.told => {
                return Err(Error::invalid(format!("this stream has had no assignment {}", accept.assignment)));
            }
            Request::Accept(accept) => self.wanted.accept = self.wanted.accept.max(Some(accept.assignment)),
            Request::Leave(_) => self.wanted.leave = Some(Ok(())),
        }
        Ok(())
    }

    fn handle_checked(&mut self, Checked { passed, refused }: Checked) {
        passed.into_iter().for_each(|(id, offset)| raise(&mut self.wanted.commit, id, offset));
        if let Some((offsets, error)) = refused {
            let offsets = name_all(&self.metadata.catalog(), offsets);
            self.news.refused = Some(v1::Committed { offsets, error: Some(error.into()) });
        }
    }

    /// The leader has the last word. This keeps a commit that it would refuse from being merged with good ones.
    fn check_commit(&self, offsets: &[v1::PartitionOffset]) -> Result<Offsets> {
        let catalog = self.metadata.catalog();
        let check = |v1::PartitionOffset { topic, partition, offset }: &v1::PartitionOffset| {
            let id = catalog.topic_named(topic).and_then(|topic| topic.partitions.get(*partition as usize).copied());
            let is_given_up = |id| self.member.revoked.get(&id).is_some_and(|by| Some(*by) <= self.wanted.accept);
            match id.filter(|id| self.member.holds(*id) && !is_given_up(*id)) {
                Some(_) if i64::try_from(*offset).is_err() => Err(Error::invalid("an offset must be below 2^63")),
                Some(id) => match self.commit_limit(&catalog, id) {
                    Some(limit) if Offset(*offset) > limit => {
                        let why = format!(
                            "offset {offset} of partition {partition} of topic {topic:?} is past {limit}, the last \
                             `next_offset` of this stream"
                        );
                        Err(Error::new(ErrorCode::OffsetOutOfRange, why))
                    }
                    _ => Ok((id, Offset(*offset))),
                },
                None => {
                    let topic = tidelog_proto::units::quoted(topic);
                    let why = format!("the member does not hold partition {partition} of topic {topic}");
                    Err(Error::new(ErrorCode::MemberLost, why))
                }
            }
        };
        offsets.iter().map(check).collect()
    }

    /// No member can take a commit back, so one that polls may not commit what it has not been sent. The commits of one
    /// that fetches for itself are [`Unchecked`] at first.
    fn commit_limit(&self, catalog: &Catalog, partition: PartitionId) -> Option<Offset> {
        let delivered = self.delivered.as_ref()?.get(&partition).copied();
        Some(delivered.max(position(catalog, &self.member, &self.committed, partition)).unwrap_or_default())
    }

    fn propose_next(&mut self) {
        if self.proposal.is_some() {
            return;
        }
        let is_unchecked = |partition| self.unchecked.has(partition);
        let Some(command) = self.wanted.take_command(&self.member, self.seat.attachment, is_unchecked) else { return };
        let metadata = self.metadata.clone();
        let proposal = async move {
            let outcome = metadata.propose_until_decided(command.clone().into()).await;
            (command, outcome.map(drop).map_err(|refusal| MetadataError::Refused(refusal).into()))
        };
        self.proposal = Some(proposal.boxed());
    }

    /// Returns how the stream ends, if it does.
    fn handle_outcome(&mut self, command: GroupCommand, outcome: Result<()>) -> Option<Result<()>> {
        match (command, outcome) {
            (GroupCommand::Leave { .. }, _) => return self.wanted.leave.take(),
            (GroupCommand::Attach { .. }, _) => self.wanted.is_attached = true,
            (GroupCommand::Commit { offsets, .. }, Ok(())) => {
                for (id, offset) in offsets {
                    raise(&mut self.committed, id, offset);
                    raise(&mut self.news.committed, id, offset);
                }
                return None;
            }
            (GroupCommand::Commit { offsets, .. }, Err(error)) => {
                let offsets = name_all(&self.metadata.catalog(), offsets);
                self.news.refused = Some(v1::Committed { offsets, error: Some(error.into()) });
            }
            _ => {}
        }
        self.follow_catalog().err().map(Err)
    }

    fn follow_catalog(&mut self) -> Result<()> {
        let catalog = self.metadata.catalog();
        let member =
            catalog.member(self.seat.key).ok_or_else(|| lost(&catalog, self.seat.key.0, &self.hello.instance))?;
        if self.wanted.is_attached && member.attachment != Some(self.seat.attachment) {
            return Err(Error::unavailable("the member has another stream"));
        }
        if member.terms.topics != self.member.terms.topics {
            let gone =
                self.hello.topics.iter().find(|name| {
                    catalog.topic_named(name).is_none_or(|topic| !member.terms.topics.contains(&topic.id))
                });
            return Err(crate::routing::deleted(gone.map_or("", String::as_str)));
        }
        self.member = member.clone();
        self.committed.retain(|id, _| member.holds(*id));
        self.feed.follow(&catalog, member, &self.committed);
        self.news.polled.take_if(|(partition, _)| !member.assigned.contains(partition));
        Ok(())
    }

    fn take_event(&mut self) -> Option<Event> {
        if self.news.told != self.member.assignment {
            self.news.told = self.member.assignment;
            return Some(Event::Assignment(self.assignment()));
        }
        if let Some(number) = self.news.heartbeat.take() {
            return Some(Event::Heartbeat(v1::Heartbeat { number, cut_off: !self.metadata.is_in_touch() }));
        }
        self.take_committed().or_else(|| self.news.refused.take().map(Event::Committed)).or_else(|| {
            let (partition, event) = self.news.polled.take()?;
            if let Event::Messages(v1::Polled { next_offset: Some(next), .. }) = &event {
                raise(self.delivered.get_or_insert_default(), partition, Offset(next.offset));
            }
            self.news.is_polled = !matches!(event, Event::Messages(_));
            Some(event)
        })
    }

    fn take_committed(&mut self) -> Option<Event> {
        let committed = Some(std::mem::take(&mut self.news.committed)).filter(|committed| !committed.is_empty())?;
        Some(Event::Committed(v1::Committed { offsets: name_all(&self.metadata.catalog(), committed), error: None }))
    }

    fn assignment(&self) -> v1::Assignment {
        let (catalog, member) = (self.metadata.catalog(), self.seat.key.1);
        let offset = |id| position(&catalog, &self.member, &self.committed, id).unwrap_or_default();
        let offsets = self.member.assigned.iter().map(|id| (*id, offset(*id)));
        v1::Assignment {
            member_id: member.0,
            number: self.member.assignment,
            partitions: name_all(&catalog, offsets),
            session_timeout: Some(duration_to_wire(self.member.terms.session_timeout)),
        }
    }
}

impl Wanted {
    /// An acceptance does not wait for commits in the partitions that stay: those may never pause.
    fn take_command(
        &mut self,
        member: &GroupMember,
        attachment: Attachment,
        is_unchecked: impl Fn(PartitionId) -> bool,
    ) -> Option<GroupCommand> {
        let key = member.key;
        let is_ready = |assignment: &u64| {
            let mut given_up = member.revoked.iter().filter(|(_, by)| *by <= assignment).peekable();
            given_up.peek().is_some()
                && given_up.all(|(partition, _)| !self.commit.contains_key(partition) && !is_unchecked(*partition))
        };
        Some(match self.accept.filter(is_ready) {
            _ if !self.is_attached => GroupCommand::Attach { key, attachment },
            Some(assignment) if self.leave.is_none() => GroupCommand::Accept { key, assignment },
            _ if !self.commit.is_empty() => GroupCommand::Commit { key, offsets: std::mem::take(&mut self.commit) },
            _ if self.leave.is_some() && !member.held().any(&is_unchecked) => GroupCommand::Leave { key, attachment },
            _ => return None,
        })
    }
}

impl News {
    fn has_any(&self, member: &GroupMember) -> bool {
        let has_answer = self.heartbeat.is_some() || !self.committed.is_empty() || self.refused.is_some();
        self.told != member.assignment || has_answer || self.polled.is_some()
    }
}

fn raise(offsets: &mut Offsets, partition: PartitionId, offset: Offset) {
    offsets.entry(partition).and_modify(|known| *known = offset.max(*known)).or_insert(offset);
}

/// Offsets as clients name them, without those of deleted topics.
fn name_all(catalog: &Catalog, offsets: impl IntoIterator<Item = (PartitionId, Offset)>) -> Vec<v1::PartitionOffset> {
    let name = |(id, offset): (PartitionId, Offset)| {
        let partition = catalog.partition(id)?;
        let topic = catalog.topic(partition.topic)?.name.clone();
        Some(v1::PartitionOffset { topic, partition: partition.number, offset: offset.0 })
    };
    offsets.into_iter().filter_map(name).collect()
}

/// What a member is told that is not in its group. Two processes under one instance must not take turns for ever.
pub(super) fn lost(catalog: &Catalog, group: GroupId, instance: &str) -> Error {
    if catalog.member_as(group, instance).is_some() {
        return Error::new(ErrorCode::Conflict, format!("another process has joined as instance {instance:?}"));
    }
    Error::member_lost()
}

#[cfg(test)]
mod tests {
    use tidelog_proto::NodeId;

    use super::*;

    #[test]
    fn an_acceptance_waits_for_the_commits_of_what_it_gives_up_and_for_no_others() {
        let (kept, revoked) = (PartitionId(1), PartitionId(2));
        let member = GroupMember { assigned: [kept].into(), revoked: [(revoked, 2)].into(), ..GroupMember::default() };
        let next_with_commit_in = |partition| {
            let commit = [(partition, Offset(5))].into();
            let mut wanted = Wanted { is_attached: true, commit, accept: Some(2), leave: None };
            wanted.take_command(&member, Attachment { broker: NodeId(1), token: 1 }, |_| false)
        };
        assert!(matches!(next_with_commit_in(revoked), Some(GroupCommand::Commit { .. })));
        assert!(matches!(next_with_commit_in(kept), Some(GroupCommand::Accept { assignment: 2, .. })));
    }
}
