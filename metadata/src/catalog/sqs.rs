//! What subscriptions have only for the sake of SQS's clients.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_proto::Timestamp;
pub use tidelog_proto::wire::metadata::v1::MoveState;

use super::{Catalog, Subscription, SubscriptionKey};

/// The part of an SQS queue that is not a setting of its subscription. A time that is not known is zero.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SqsRecord {
    /// Random, and new each time the record is written. Zero stands for no record.
    pub token: u64,
    /// Whether the topic was created for this queue, and so goes with it.
    pub owns_topic: bool,
    /// When the queue was created.
    pub created_at: Timestamp,
    /// When its attributes were last set.
    pub modified_at: Timestamp,
    /// When it was last purged.
    pub purged_at: Timestamp,
    /// By SQS's names, as they are read back.
    pub attributes: BTreeMap<String, String>,
    /// They have no effect.
    pub tags: BTreeMap<String, String>,
    /// The latest first. Only that one can be running.
    pub moves: Vec<MoveTask>,
}

/// Moves the messages of a dead-letter queue to other queues.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MoveTask {
    /// Random.
    pub id: u64,
    /// When it was asked for.
    pub started_at: Timestamp,
    /// `None` if each message goes back to the queue that it came from.
    pub target: Option<MoveTarget>,
    /// The most messages a second. Zero means no limit.
    pub per_second: u32,
    /// How many there were at its start. It moves no more, so messages that die again do not keep it going.
    pub to_move: u64,
    /// It lags behind a little.
    pub moved: u64,
    /// Whether it is running, or how it has ended.
    pub state: MoveState,
}

/// The queue that a task moves messages to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoveTarget {
    /// Its name for SQS.
    pub name: String,
    /// Its subscription.
    pub key: SubscriptionKey,
}

impl Subscription {
    /// The task that is moving its messages away.
    pub fn running_move(&self) -> Option<&MoveTask> {
        self.sqs.as_ref()?.moves.first().filter(|task| task.state == MoveState::Running)
    }
}

impl Catalog {
    /// The subscriptions that have a [`Subscription::running_move`].
    pub fn subscriptions_with_moves(&self) -> impl Iterator<Item = &Arc<Subscription>> {
        self.with_moves.iter().filter_map(|key| self.subscription(*key))
    }
}
