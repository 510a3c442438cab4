//! The members of the share groups that this broker coordinates.
//!
//! They are only in memory. A new coordinator has them join again, which takes no message from anybody. One that has gone
//! silent is removed when somebody looks, so there is no timer.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use parking_lot::{Mutex, MutexGuard};
use tidelog_proto::TopicId;
use tokio::time::Instant;

use crate::memory::{Pool, Share};
use crate::refusal::{Refusal, Refused};

const GROUP_MEMBERS: usize = 1_000;

/// What a member costs with its labels, and what each of its topics costs beside its name.
const MEMBER_BYTES: usize = 2 << 10;
const TOPIC_BYTES: usize = 128;

const SWEEP_GAP: Duration = Duration::from_secs(1);

/// Topics, each with its number of partitions.
pub(super) type Assignment = Vec<(TopicId, u32)>;

/// What a member has said of itself.
#[derive(Clone, Default)]
pub(super) struct Profile {
    pub(super) client: String,
    pub(super) host: String,
    pub(super) rack: Option<String>,
    pub(super) topics: Arc<BTreeSet<String>>,
}

#[derive(Clone)]
pub(super) struct Member {
    pub(super) profile: Profile,
    pub(super) assignment: Assignment,
    /// It rises with each change of the assignment.
    pub(super) epoch: i32,
    /// The one that it has last sent, and sends again if it has missed the answer.
    pub(super) sent_epoch: i32,
    pub(super) expires_at: Instant,
}

#[derive(Default)]
pub(crate) struct Members(Mutex<State>);

#[derive(Default)]
struct State {
    groups: BTreeMap<String, BTreeMap<String, (Member, Share)>>,
    swept_at: Option<Instant>,
}

impl Members {
    pub(super) fn get(&self, group: &str, id: &str) -> Option<Member> {
        Some(self.swept().groups.get(group)?.get(id)?.0.clone())
    }

    /// With their ids, in order.
    pub(super) fn of(&self, group: &str) -> Vec<(String, Member)> {
        let state = self.swept();
        state.groups.get(group).into_iter().flatten().map(|(id, (member, _))| (id.clone(), member.clone())).collect()
    }

    pub(super) fn has_any(&self, group: &str) -> bool {
        self.swept().groups.contains_key(group)
    }

    pub(super) fn put(&self, pool: &Pool, (group, id): (&str, &str), member: Member) -> Refused<()> {
        let size_bytes = MEMBER_BYTES + member.profile.topics.iter().map(|it| TOPIC_BYTES + it.len()).sum::<usize>();
        let no_memory = || Refusal::new(ResponseError::CoordinatorLoadInProgress, "the broker has too many members");
        let mut state = self.swept();
        if let Some((known, share)) = state.groups.get_mut(group).and_then(|members| members.get_mut(id)) {
            return share.resize(size_bytes).then(|| *known = member).ok_or_else(no_memory);
        }
        if state.groups.get(group).is_some_and(|members| members.len() >= GROUP_MEMBERS) {
            let why = format!("a share group has at most {GROUP_MEMBERS} members");
            return Err(Refusal::new(ResponseError::GroupMaxSizeReached, why));
        }
        let share = pool.try_take(size_bytes).ok_or_else(no_memory)?;
        state.groups.entry(group.to_owned()).or_default().insert(id.to_owned(), (member, share));
        Ok(())
    }

    pub(super) fn remove(&self, group: &str, id: &str) {
        let mut state = self.swept();
        let Some(members) = state.groups.get_mut(group) else { return };
        members.remove(id);
        if members.is_empty() {
            state.groups.remove(group);
        }
    }

    fn swept(&self) -> MutexGuard<'_, State> {
        let (mut state, now) = (self.0.lock(), Instant::now());
        if state.swept_at.is_none_or(|at| now >= at + SWEEP_GAP) {
            state.swept_at = Some(now);
            state.groups.retain(|_, members| {
                members.retain(|_, (member, _)| member.expires_at > now);
                !members.is_empty()
            });
        }
        state
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Pools;

    #[tokio::test(start_paused = true)]
    async fn a_group_is_bounded_and_its_silent_members_make_room() {
        let (members, pool, timeout) = (Members::default(), Pools::default().groups, Duration::from_secs(45));
        let join = |id: usize| {
            let (profile, assignment, expires_at) = (Profile::default(), Vec::new(), Instant::now() + timeout);
            let member = Member { profile, assignment, epoch: 1, sent_epoch: 0, expires_at };
            members.put(&pool, ("g", &id.to_string()), member).map_err(|refusal| refusal.error)
        };
        (0..GROUP_MEMBERS).try_for_each(join).unwrap();
        tokio::time::sleep(timeout / 2).await;
        assert_eq!((join(GROUP_MEMBERS), join(7)), (Err(ResponseError::GroupMaxSizeReached), Ok(())));
        tokio::time::sleep(timeout / 2).await;
        assert_eq!((members.of("g").len(), join(GROUP_MEMBERS)), (1, Ok(())));
        tokio::time::sleep(timeout).await;
        assert!(!members.has_any("g"));
    }
}
