//! Share sessions: the partitions that one member reads at this broker, and the holder of its messages.
//!
//! A session may be used over any connection, and ends with the one that has opened it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kafka_protocol::ResponseError;
use kafka_protocol::messages::GroupId;
use kafka_protocol::protocol::StrBytes;
use parking_lot::Mutex;
use tidelog_broker_engine::access::Use;
use tidelog_broker_engine::services::subscriptions::sharing::Holder;
use tokio::sync::OwnedMutexGuard;

use super::Place;
use crate::Door;
use crate::groups::{self, check_group, is_label};
use crate::memory::Share;
use crate::refusal::{Refusal, Refused};

/// In the place of an epoch.
pub(super) const OPENING: i32 = 0;
pub(super) const CLOSING: i32 = -1;

/// What a session costs with its names, and what each of its partitions does, also while it is fetched from.
const SESSION_BYTES: usize = 4 << 10;
const PARTITION_BYTES: usize = 512;

/// A group and a member.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Key {
    pub(super) group: String,
    member: String,
}

impl Key {
    /// From a request, if its caller may use the group.
    pub(super) fn of(door: &Door, group: Option<&GroupId>, member: Option<&StrBytes>) -> Refused<Self> {
        let invalid = |why| Refusal::new(ResponseError::InvalidRequest, why);
        let group = group.filter(|group| check_group(group).is_ok()).ok_or_else(|| invalid("name a valid group"))?;
        groups::require(door, Use::Acknowledge, group)?;
        let member =
            member.filter(|id| !id.is_empty() && is_label(id)).ok_or_else(|| invalid("name a valid member"))?;
        Ok(Self { group: group.to_string(), member: member.to_string() })
    }
}

pub(super) struct Session {
    /// That of the next request.
    pub(super) epoch: i32,
    pub(super) partitions: BTreeSet<Place>,
    pub(super) holder: Holder,
    memory: Share,
}

impl Session {
    /// Accounts for its partitions. If that fails, it must be closed.
    pub(super) fn fit(&mut self) -> Refused<()> {
        let partitions = self.partitions.len().max(self.holder.partitions_used());
        self.memory.resize(SESSION_BYTES + partitions * PARTITION_BYTES).then_some(()).ok_or_else(too_many)
    }
}

/// Locked for the length of a request.
type Shared = Arc<tokio::sync::Mutex<Session>>;

/// All sessions of this broker.
#[derive(Default)]
pub(crate) struct Sessions(Mutex<Table>);

#[derive(Default)]
struct Table {
    /// With the number of its opener.
    sessions: BTreeMap<Key, (Shared, u64)>,
    by_opener: BTreeSet<(u64, Key)>,
    openers: u64,
}

impl Table {
    fn remove(&mut self, key: &Key) -> Option<Shared> {
        let (session, opener) = self.sessions.remove(key)?;
        self.by_opener.remove(&(opener, key.clone()));
        Some(session)
    }
}

/// Stands for a connection. Dropping it ends the sessions that it has opened.
#[derive(Default)]
pub(crate) struct Opener(Option<(Arc<Sessions>, u64)>);

impl Opener {
    /// Begins a session, in the place of any that the member has.
    pub(super) async fn open(&mut self, door: &Door, key: &Key) -> Refused<OwnedMutexGuard<Session>> {
        let memory = door.pools.sessions.try_take(SESSION_BYTES).ok_or_else(too_many)?;
        let session = Session {
            epoch: 1,
            partitions: BTreeSet::new(),
            holder: door.services.share_groups.holder(&key.member),
            memory,
        };
        let shared = Shared::new(session.into());
        let session = shared.clone().lock_owned().await;
        let mut table = door.share_sessions.0.lock();
        table.openers += 1;
        let (_, opener) = *self.0.get_or_insert_with(|| (door.share_sessions.clone(), table.openers));
        table.remove(key);
        table.sessions.insert(key.clone(), (shared, opener));
        table.by_opener.insert((opener, key.clone()));
        Ok(session)
    }
}

impl Drop for Opener {
    fn drop(&mut self) {
        let Some((sessions, opener)) = self.0.take() else { return };
        let mut table = sessions.0.lock();
        let opened = table.by_opener.range((opener, Key::default())..(opener + 1, Key::default()));
        for key in Vec::from_iter(opened.map(|(_, key)| key.clone())) {
            table.remove(&key);
        }
    }
}

impl Sessions {
    /// The session that a request with this epoch goes on with. One that is closing is no longer found afterwards.
    pub(super) async fn resume(&self, key: &Key, epoch: i32) -> Refused<OwnedMutexGuard<Session>> {
        let wrong_epoch = || Refusal::new(ResponseError::InvalidShareSessionEpoch, "the session is at another epoch");
        let found = match epoch {
            OPENING => return Err(wrong_epoch()),
            CLOSING => self.0.lock().remove(key),
            _ => self.0.lock().sessions.get(key).map(|(session, _)| session.clone()),
        };
        let missing = || Refusal::new(ResponseError::ShareSessionNotFound, "the member has no session here; open one");
        let mut session = found.ok_or_else(missing)?.lock_owned().await;
        if ![CLOSING, session.epoch].contains(&epoch) {
            return Err(wrong_epoch());
        }
        session.epoch = session.epoch % i32::MAX + 1;
        Ok(session)
    }

    pub(super) fn close(&self, key: &Key) {
        self.0.lock().remove(key);
    }
}

fn too_many() -> Refusal {
    Refusal::new(ResponseError::ShareSessionLimitReached, "the broker's sessions have too many partitions")
}
