//! Stores what clients publish: batches as they come, and [`messages`] once it has made batches of them.

mod messages;

use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use futures::future::BoxFuture;
use tidelog_env::Env;
use tidelog_metadata::Topic;
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1::Target;
use tidelog_proto::wire::v1;
use tidelog_proto::{Acks, Published, Result};

pub use self::messages::{Line, Outcome, Prepared, Publish};
use super::topics::Topics;
use crate::access::{Caller, Need, rules};
use crate::coordinator::Coordinators;
use crate::partition::{Reservation, Turn, Turns};
use crate::queue::Queues;
use crate::routing::{Approvers, Route, Router};

/// Work on more bytes than this would hold up the other calls of an async thread for over a millisecond.
const INLINE_BYTES: usize = 256 << 10;

/// The service for publishers.
pub struct Publishing {
    pub(super) router: Router,
    pub(super) queues: Queues,
    pub(super) coordinators: Coordinators,
    pub(super) topics: Topics,
    /// Picks the partition for messages that do not call for one.
    pub(super) round_robin: AtomicU32,
}

/// A partition that a caller may publish to.
pub struct Destination(Route);

impl Destination {
    /// Says whether the batch's producer has no earlier one under way. If so, a partition that does not know the producer
    /// takes any sequence.
    #[must_use]
    pub fn of_oldest_unanswered(mut self, is_oldest_unanswered: bool) -> Self {
        self.0.is_oldest_unanswered = is_oldest_unanswered;
        self
    }

    /// The same partition, for a batch of a transaction. Unless it `is_added` to that already, the batch adds it.
    pub fn in_transaction(mut self, caller: &Caller, transaction: v1::Transaction, is_added: bool) -> Result<Self> {
        caller.require(rules::TRANSACT.on(&transaction.name))?;
        (self.0.transaction, self.0.is_added) = (Some(Box::new(transaction)), is_added);
        Ok(self)
    }
}

impl Publishing {
    /// The partition that a client names, or that another broker forwards to.
    pub async fn destination(&self, caller: &Caller, target: Target) -> Result<Destination> {
        caller.require(rules::PUBLISH.on(&target.topic))?;
        target.transaction.iter().try_for_each(|it| caller.require(rules::TRANSACT.on(&it.name)))?;
        target.placement.iter().try_for_each(|_| caller.require(rules::COPY.on(&target.topic)))?;
        let has_dead_letters = target.has_dead_letters && caller.may(Need::Node);
        let route = self.router.route(target).await?;
        Ok(Destination(if has_dead_letters { route.for_dead_letters() } else { route }))
    }

    /// A partition in which every message is stored, even if its id has been seen.
    pub async fn destination_ignoring_ids(
        &self,
        caller: &Caller,
        topic: &Arc<Topic>,
        partition: u32,
    ) -> Result<Destination> {
        caller.require(rules::PUBLISH.on(&topic.name))?;
        let mut route = self.router.route_to(topic, partition).await?;
        route.ignore_ids = true;
        Ok(Destination(route))
    }

    /// Sets aside memory for batches of `size_bytes`, waiting for earlier ones to be confirmed if need be.
    pub async fn reserve(&self, size_bytes: usize) -> Result<Reservation> {
        self.router.reserve(size_bytes).await
    }

    /// Validates and stores a batch. In a `stream`, it goes after those for which this has been called before.
    pub fn store(
        self: &Arc<Self>,
        Destination(route): Destination,
        batch: Batch,
        acks: Acks,
        memory: Reservation,
        stream: Option<&mut Turns>,
    ) -> BoxFuture<'static, Result<Published>> {
        let (this, turn) =
            (self.clone(), stream.map_or_else(Turn::default, |turns| turns.next_in(route.partition_id())));
        Box::pin(async move { this.publish(&route, batch, acks, memory, turn).await })
    }

    fn publish(
        &self,
        route: &Route,
        batch: Batch,
        acks: Acks,
        memory: Reservation,
        turn: Turn,
    ) -> impl Future<Output = Result<Published>> {
        let approvers = Approvers { limits: Some(&self.queues), coordinators: Some(&self.coordinators) };
        self.router.publish(route, batch, acks, memory, turn, approvers)
    }
}

/// Runs `job` at once, or off the async threads if it has many bytes to go through.
pub async fn compute<T: Send + 'static>(env: &Env, work_bytes: usize, job: impl FnOnce() -> T + Send + 'static) -> T {
    if work_bytes <= INLINE_BYTES { job() } else { env.compute(job).await }
}
