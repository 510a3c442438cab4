//! Groups whose partitions the metadata leader assigns: those with members of the consumer protocol (KIP-848).
//!
//! Such a member is a record of the catalog like a native one, and has the same assignor, hand-overs and fence. Its epoch is
//! the number of its assignment. In the place of a stream it sends a [`heartbeat`] now and then. So all that its coordinator
//! keeps is when it has last heard one, and the member's [`holdings`]. A classic member may be a [guest](guests) here.

mod describe;
pub(super) mod guests;
mod heartbeat;
mod holdings;
mod subscription;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use kafka_protocol::ResponseError;
use parking_lot::Mutex;
use tidelog_broker_engine::services::groups::kafka::Presence;
use tidelog_metadata::{Catalog, GroupMember, Terms};
use tidelog_proto::{ErrorCode, MemberId, TopicId};
use tokio::sync::{Notify, OwnedMutexGuard};
use tokio::time::{Instant, sleep};

pub(crate) use self::describe::describe;
pub(super) use self::describe::{assignor, state};
pub(super) use self::guests::convert;
pub(crate) use self::heartbeat::heartbeat;
use self::holdings::Holdings;
use super::{promptly, unless_final};
use crate::Door;
use crate::refusal::{Refusal, Refused};

/// Kafka's default. librdkafka waits only as long for the answer, which may be behind that to a commit.
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// For a member that has nothing to read yet, or something to give up.
const EAGER_HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);

/// Kafka's default. Under this protocol a member has no say in it.
pub(crate) const SESSION_TIMEOUT: Duration = Duration::from_secs(45);

const EXPIRY_GAP: Duration = Duration::from_millis(500);

/// The members that this broker has heard from, by group and id.
#[derive(Default)]
pub(crate) struct Roll {
    members: Mutex<BTreeMap<(String, MemberId), Entry>>,
    has_new: Notify,
}

struct Entry {
    expires_at: Instant,
    /// Locked for the length of a request, so that a member's requests take effect one by one.
    state: Arc<tokio::sync::Mutex<State>>,
}

struct State {
    presence: Presence,
    holdings: Holdings,
    /// Its subscription has been compared with all topics up to this one.
    resolved_through: Option<TopicId>,
}

pub(super) fn is_assigned(catalog: &Catalog, group: &str) -> bool {
    catalog.group_named(group).is_some_and(|it| catalog.roster(it.id).is_none() && catalog.has_kafka_members(it.id))
}

/// Never returns. Removes the members that have gone silent, unless they may just have gone to another coordinator.
pub(crate) async fn expire_silent(door: Door) {
    loop {
        if door.roll.members.lock().is_empty() {
            door.roll.has_new.notified().await;
        }
        sleep(EXPIRY_GAP).await;
        let (now, catalog) = (Instant::now(), door.services.catalogs.current());
        let silent = Vec::from_iter(door.roll.members.lock().extract_if(.., |_, entry| entry.expires_at <= now));
        let own = silent.iter().filter(|((group, _), _)| door.coordinates(&catalog, group));
        // If that fails, the metadata leader removes the member after another session timeout.
        join_all(Vec::from_iter(own.map(async |(_, entry)| entry.state.lock().await.presence.leave().await))).await;
    }
}

/// The member with this id and instance, from a catalog that has its `epoch` if any does.
async fn find(door: &Door, group: &str, (id, instance): (MemberId, &str), epoch: i32) -> Refused<Arc<GroupMember>> {
    let look = |catalog: &Catalog| catalog.member((catalog.group_named(group)?.id, id)).cloned();
    let mut catalog = coordinated(door, group)?;
    if look(&catalog).is_none_or(|member| i64::from(epoch) > member.assignment as i64) {
        catalog = promptly(door.services.catalogs.sync()).await.map_err(unless_final)?;
    }
    if holder(&catalog, group, instance).is_some_and(|holder| holder != id) {
        return Err(Refusal::new(ResponseError::FencedInstanceId, "another process has joined with this instance"));
    }
    let unknown = || Refusal::new(ResponseError::UnknownMemberId, "the group has no such member; join again");
    look(&catalog).filter(|member| member.terms.kafka.is_some()).ok_or_else(unknown)
}

/// The static member that has this instance.
fn holder(catalog: &Catalog, group: &str, instance: &str) -> Option<MemberId> {
    Some(catalog.member_as(catalog.group_named(group)?.id, instance)?.key.1)
}

fn coordinated(door: &Door, group: &str) -> Refused<Arc<Catalog>> {
    super::coordinated_once_upgraded(
        door,
        group,
        "the consumer protocol has to wait until every node of the cluster has been upgraded",
    )
}

/// One request of one member.
struct Visit<'a> {
    door: &'a Door,
    group: &'a str,
    id: MemberId,
    state: OwnedMutexGuard<State>,
}

impl<'a> Visit<'a> {
    /// Renews the member's session.
    async fn begin(door: &'a Door, group: &'a str, id: MemberId, session_timeout: Duration) -> Self {
        let expires_at = Instant::now() + session_timeout;
        let new = || {
            door.roll.has_new.notify_one();
            let state = State {
                presence: door.services.groups.presence(id),
                holdings: Holdings::default(),
                resolved_through: None,
            };
            Entry { expires_at, state: Arc::new(state.into()) }
        };
        let state = {
            let mut members = door.roll.members.lock();
            let entry = members.entry((group.to_owned(), id)).or_insert_with(new);
            entry.expires_at = expires_at;
            entry.state.clone()
        };
        Self { door, group, id, state: state.lock_owned().await }
    }

    /// Has the catalog show the member here, with these terms and the topics that they stand for now. It is joining unless it
    /// is `known`.
    async fn record(&mut self, known: Option<Arc<GroupMember>>, mut terms: Terms) -> Refused<Arc<GroupMember>> {
        let catalog = self.door.services.catalogs.current();
        let newest_topic = Some(catalog.counters().last_topic);
        let recording = async {
            if self.state.resolved_through != newest_topic
                || known.as_ref().is_none_or(|it| it.terms.kafka != terms.kafka)
            {
                terms.topics = subscription::topics(self.door, &catalog, &terms).await?;
            }
            match &known {
                Some(member) if member.terms == terms && self.state.presence.has(member) => Ok(member.clone()),
                _ => self.enrol(terms, known.is_none()).await,
            }
        };
        let recorded = recording.await;
        match &recorded {
            Ok(_) => self.state.resolved_through = newest_topic,
            Err(_) if known.is_none() => self.forget(),
            Err(_) => {}
        }
        recorded
    }

    async fn enrol(&mut self, terms: Terms, is_joining: bool) -> Refused<Arc<GroupMember>> {
        let instance = terms.instance.clone();
        let enrolled = promptly(self.state.presence.enrol(&self.door.caller, self.group, terms, is_joining)).await;
        enrolled.map_err(|error| {
            let catalog = self.door.services.catalogs.current();
            let holder = holder(&catalog, self.group, &instance);
            match error.code {
                ErrorCode::Conflict if holder.is_some_and(|holder| holder != self.id) => {
                    Refusal::new(ResponseError::UnreleasedInstanceId, error)
                }
                ErrorCode::Conflict => Refusal::new(ResponseError::GroupMaxSizeReached, error),
                _ => unless_final(error),
            }
        })
    }

    /// Frees what the member was to give up and no longer has.
    async fn release(&self, member: &GroupMember) -> Refused<()> {
        match self.state.holdings.accepted(member) {
            Some(assignment) => promptly(self.state.presence.accept(assignment)).await.map_err(unless_final),
            None => Ok(()),
        }
    }

    /// Ends the member's session. One that `returns` keeps its partitions for the length of another.
    async fn leave(mut self, member: &GroupMember, returns: bool) -> Refused<()> {
        if !self.state.presence.has(member) {
            self.enrol(member.terms.clone(), false).await?;
        }
        let left = match returns {
            true => promptly(self.state.presence.step_aside()).await,
            false => promptly(self.state.presence.leave()).await,
        };
        left.map(|()| self.forget()).map_err(unless_final)
    }

    fn forget(&self) {
        self.door.roll.members.lock().remove(&(self.group.to_owned(), self.id));
    }
}
