//! The start of a member's stream: it joins its group, or goes on as the member that it was.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::{FutureExt, TryStreamExt};
use tidelog_metadata::{Attachment, GroupCommand, MetadataError, Offsets, Terms};
use tidelog_proto::units::duration_within;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::join_request::Request;
use tidelog_proto::{
    Error, FetchLimits, GroupId, MemberId, Result, check_group_name, check_label, check_name, duration_from_wire,
    limits,
};
use tokio::time::timeout;

use super::Requests;
use super::session::{Session, lost};
use crate::access::{Caller, rules};
use crate::services::groups::Groups;
use crate::services::groups::attendance::Seat;
use crate::services::reading::DEFAULT_MESSAGES;

const HELLO_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a member that returns waits for metadata. After that it goes on by what this broker last knew.
const RETURN_PATIENCE: Duration = Duration::from_millis(250);

impl Groups {
    pub(super) async fn greet(&self, caller: &Caller, requests: &mut Requests) -> Result<Session> {
        let first = timeout(HELLO_TIMEOUT, requests.try_next()).await.unwrap_or(Ok(None))?;
        let Some(Request::Hello(hello)) = first.and_then(|first| first.request) else {
            return Err(Error::invalid("the stream must begin with a `hello`"));
        };
        caller.admit(rules::COMMIT.on(&hello.group)).await?;
        hello.topics.iter().try_for_each(|topic| caller.require(rules::COMMIT_IN_TOPIC.on(topic)))?;
        check_group_name(&hello.group)?;
        let max_messages = if hello.max_messages == 0 { DEFAULT_MESSAGES } else { hello.max_messages as usize };
        let page = FetchLimits { max_messages, ..FetchLimits::default() }.checked()?;
        let attachment = Attachment { broker: self.router.id(), token: self.router.env().random.next_u64() };
        let (seat, committed) = match hello.member_id {
            0 => (self.join_anew(&hello, attachment).await?, Offsets::new()),
            member => self.come_back(caller, &hello, MemberId(member), attachment).await?,
        };
        Session::new(self, caller, (seat, committed), hello, page)
    }

    async fn join_anew(&self, hello: &v1::Hello, attachment: Attachment) -> Result<Seat> {
        let mut terms = terms(hello)?;
        // A name may have passed to another topic.
        let catalog = self.router.current_catalog().await?;
        let mut topics = Vec::new();
        for name in hello.topics.iter().collect::<BTreeSet<_>>() {
            topics.push(self.router.topic(name).await?);
        }
        if topics.iter().map(|topic| topic.partitions.len()).sum::<usize>() > limits::COMMIT_OFFSETS {
            return Err(Error::too_large(format!(
                "a member's topics may have {} partitions in all",
                limits::COMMIT_OFFSETS
            )));
        }
        terms.topics = topics.iter().map(|topic| topic.id).collect();
        let from = hello.from.unwrap_or_default().try_into()?;
        let offsets = self.starting_offsets(&catalog, &hello.group, &topics, from).await?;
        // If another gets the instance first, the join fails with `unavailable`. It is for the caller to try again, so that
        // a stream which it has given up takes nobody's place.
        let group = catalog.group_named(&hello.group).filter(|_| !hello.instance.is_empty());
        let replaces = group.and_then(|group| catalog.member_as(group.id, &hello.instance)).map(|former| former.key.1);

        let (metadata, member) = (self.router.metadata(), MemberId(self.router.env().random.next_u64().max(1)));
        let mut seat = self.attendance.seat((GroupId(0), member), attachment);
        let join = GroupCommand::Join { group: hello.group.clone(), member, replaces, terms, attachment, offsets };
        let joined = metadata.propose(join.into()).await;
        // If the seat has had news, the refusal is of a repeat: the member was in, and a later one has taken its place.
        let is_replaced =
            matches!(joined, Err(MetadataError::Refused(_))) && seat.news.notified().now_or_never().is_some();
        if !is_replaced {
            joined?;
        }
        let catalog = metadata.catalog();
        seat.key.0 = catalog.group_named(&hello.group).ok_or_else(Error::member_lost)?.id;
        if is_replaced { Err(lost(&catalog, seat.key.0, &hello.instance)) } else { Ok(seat) }
    }

    /// Also returns what the member has committed through other brokers.
    async fn come_back(
        &self,
        caller: &Caller,
        hello: &v1::Hello,
        member: MemberId,
        attachment: Attachment,
    ) -> Result<(Seat, Offsets)> {
        let metadata = self.router.metadata();
        let synced = timeout(RETURN_PATIENCE, metadata.sync_groups(vec![hello.group.clone()])).await;
        let synced = synced.unwrap_or_else(|_| Err(MetadataError::Unavailable("it does not answer".to_owned())));
        let catalog = synced.clone().unwrap_or_else(|_| metadata.catalog());
        let group = catalog.group_named(&hello.group).map(|group| group.id).unwrap_or_default();
        let Some(found) = catalog.member((group, member)).filter(|_| !catalog.has_kafka_members(group)) else {
            synced?;
            return Err(lost(&catalog, group, &hello.instance));
        };
        // It reads what it joined with, whatever this hello names.
        let mut topics = found.terms.topics.iter().filter_map(|id| catalog.topic(*id));
        topics.try_for_each(|topic| caller.require(rules::COMMIT_IN_TOPIC.on(&topic.name)))?;
        let committed = found.assigned.iter().filter_map(|id| Some((*id, catalog.committed(group, *id)?)));
        Ok((self.attendance.seat((group, member), attachment), committed.collect()))
    }
}

/// What the member asks for, but for its topics.
fn terms(hello: &v1::Hello) -> Result<Terms> {
    if !(1..=limits::MEMBER_TOPICS).contains(&hello.topics.len()) {
        return Err(Error::invalid(format!("`topics` must name 1 to {} topics", limits::MEMBER_TOPICS)));
    }
    if !hello.instance.is_empty() {
        check_name("instance", &hello.instance)?;
    }
    check_label(&hello.label)?;
    let duration = |name, given: Option<_>, default, range| {
        duration_within(name, given.map_or(Ok(default), |given| duration_from_wire(name, given))?, range)
    };
    Ok(Terms {
        kafka: None,
        instance: hello.instance.clone(),
        label: hello.label.clone(),
        topics: BTreeSet::new(),
        session_timeout: duration(
            "session_timeout",
            hello.session_timeout,
            limits::DEFAULT_SESSION_TIMEOUT,
            limits::SESSION_TIMEOUT,
        )?,
        processing_timeout: duration(
            "processing_timeout",
            hello.processing_timeout,
            limits::DEFAULT_PROCESSING_TIMEOUT,
            limits::PROCESSING_TIMEOUT,
        )?,
    })
}
