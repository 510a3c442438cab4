//! The commits of a stream that has not polled, until they are known not to lie past their partitions' ends.
//!
//! Such a member fetches for itself, so only the partitions' owners know how far it can have got. No member can take a
//! commit back, and one past the end would skip the messages that are yet to be published up to there.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::FutureExt;
use futures::future::BoxFuture;
use tidelog_metadata::Offsets;
use tidelog_proto::{Error, ErrorCode, Offset, PartitionId};
use tokio::time::{Instant, sleep};

use crate::services::groups::Groups;

/// A commit is not merged into a higher one before that has passed. Of more than this many, the lowest is dropped.
const COMMITS_PER_PARTITION: usize = 16;

const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// How long a member that is going waits for an owner to answer. It covers a take-over.
const PARTING_PATIENCE: Duration = Duration::from_secs(5);

type Commits = BTreeMap<PartitionId, BTreeSet<Offset>>;

pub(super) struct Unchecked {
    groups: Groups,
    waiting: Commits,
    /// The commits that owners are being asked about, and the highest of each partition as far as its end allows.
    asking: Option<(Commits, BoxFuture<'static, Offsets>)>,
    pause: Duration,
    give_up_at: Option<Instant>,
}

/// What one round of asking has decided.
#[derive(Default)]
pub(super) struct Checked {
    pub(super) passed: Offsets,
    pub(super) refused: Option<(Offsets, Error)>,
}

impl Unchecked {
    pub(super) fn new(groups: &Groups) -> Self {
        Self { groups: groups.clone(), waiting: Commits::new(), asking: None, pause: Duration::ZERO, give_up_at: None }
    }

    pub(super) fn add(&mut self, partition: PartitionId, offset: Offset) {
        let offsets = self.waiting.entry(partition).or_default();
        offsets.insert(offset);
        if offsets.len() > COMMITS_PER_PARTITION {
            offsets.pop_first();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiting.is_empty() && self.asking.is_none()
    }

    pub(super) fn has(&self, partition: PartitionId) -> bool {
        self.waiting.contains_key(&partition) || self.asking.as_ref().is_some_and(|it| it.0.contains_key(&partition))
    }

    /// The member is going, so commits whose partitions have no owner that answers are soon refused.
    pub(super) fn hurry(&mut self) {
        self.give_up_at.get_or_insert_with(|| Instant::now() + PARTING_PATIENCE);
    }

    /// Asks about all that waits. Safe to cancel.
    pub(super) async fn next(&mut self) -> Checked {
        let (asked, limited) = self.asking.get_or_insert_with(|| {
            let (groups, pause, asked) = (self.groups.clone(), self.pause, std::mem::take(&mut self.waiting));
            let highest = asked.iter().filter_map(|(id, offsets)| Some((*id, *offsets.last()?))).collect();
            let limited = async move {
                if !pause.is_zero() {
                    sleep(pause).await;
                }
                groups.limit_to_ends(highest).await
            };
            (asked, limited.boxed())
        });
        let (limits, asked) = (limited.await, std::mem::take(asked));
        (self.asking, self.pause) = (None, Duration::ZERO);

        let mut checked = Checked::default();
        for (id, offsets) in asked {
            let highest = offsets.last().copied().unwrap_or_default();
            let error = match limits.get(&id) {
                Some(limit) => {
                    checked.passed.extend(offsets.range(..=limit).next_back().map(|offset| (id, *offset)));
                    if highest <= *limit {
                        continue;
                    }
                    Error::new(
                        ErrorCode::OffsetOutOfRange,
                        format!("offset {highest} is past its partition's end, {limit}"),
                    )
                }
                None if self.give_up_at.is_some_and(|at| at <= Instant::now()) => {
                    Error::unavailable("the offset cannot be checked, because its partition's owner does not answer")
                }
                None => {
                    offsets.into_iter().for_each(|offset| self.add(id, offset));
                    self.pause = RETRY_PAUSE;
                    continue;
                }
            };
            checked.refused.get_or_insert((Offsets::new(), error)).0.insert(id, highest);
        }
        checked
    }
}
