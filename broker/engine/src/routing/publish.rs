//! A publish, from a door to the partition's owner.

use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use tidelog_metadata::Catalog;
use tidelog_proto::batch::{Batch, Compression};
use tidelog_proto::limits::ID_WINDOW;
use tidelog_proto::trace::TraceParent;
use tidelog_proto::wire::batch::v1::Placement;
use tidelog_proto::wire::v1;
use tidelog_proto::{Acks, Error, ErrorCode, ProducerId, Published, Result, limits};
use tokio::time::Instant;

use super::route::{Attempts, Owner};
use super::{Route, Router};
use crate::log_state::{Offer, Step};
use crate::partition::{Admission, Publish, Reservation, Turn};
use crate::timing;
use crate::traces::Spans;

/// Up to this size a compressed batch is validated in place; a larger one could hold up the thread's other tasks.
const INLINE_COMPRESSED_BYTES: usize = 8 << 10;

/// Finds room for a batch in the subscriptions that refuse publishes when they are full. Only the queues know their
/// length, and they are a layer above.
pub(crate) trait LengthLimits: Sync {
    fn admit<'a>(&'a self, route: &'a Route, batch: &'a Batch) -> BoxFuture<'a, Result<Admission>>;
}

/// Makes a partition part of a transaction. Only the coordinators can, and they are a layer above.
pub(crate) trait Joining: Sync {
    /// Returns the transaction's number.
    fn join<'a>(&'a self, route: &'a Route, transaction: &'a v1::Transaction) -> BoxFuture<'a, Result<u64>>;
}

/// What an owner may have to ask before it stores a batch.
#[derive(Clone, Copy, Default)]
pub(crate) struct Approvers<'a> {
    pub(crate) limits: Option<&'a dyn LengthLimits>,
    pub(crate) coordinators: Option<&'a dyn Joining>,
}

impl Router {
    /// Validates a batch and has its partition's owner store it, following a change of owner on the way.
    pub(crate) async fn publish(
        &self,
        route: &Route,
        batch: Batch,
        acks: Acks,
        reservation: Reservation,
        mut turn: Turn,
        approvers: Approvers<'_>,
    ) -> Result<Published> {
        let _under_way = (!turn.is_in_stream()).then(|| self.0.publishes.token());
        let (offer, traces) = self.validate(route, &batch, acks).await?;
        if route.is_from_afar {
            self.context().metrics.cross_zone.clients.inc_by(batch.size_bytes() as u64);
        }
        let spans = Spans::of_publish(&traces, (&route.topic.name, route.partition), batch.message_count());
        // Repeating a batch that has only ids could put it behind a later batch of its stream.
        let repeatable = offer.producer.is_some()
            || offer.placement.is_some()
            || (offer.has_id_on_every_message() && !turn.is_in_stream());
        let publish = Arc::new(Publish {
            batch,
            offer,
            acks,
            routed_by: route.routed_by,
            uses_reserve: route.has_dead_letters,
            joined: OnceLock::new(),
            elsewhere: OnceLock::new(),
            go_ahead: turn.go_ahead(),
            _reservation: Some(reservation),
        });
        turn.wait().await;

        // The time spent waiting in a stream says nothing about the owner.
        let (mut attempts, mut in_doubt) =
            (Attempts::until(Instant::now() + timing::OWNER_PATIENCE, self, route), false);
        let error = loop {
            let error = match self.publish_once(route, &publish, approvers).await {
                Ok(published) => return spans.end(Ok(published)),
                Err(error) => error,
            };
            in_doubt |= error.code == ErrorCode::OutcomeUnknown;
            if in_doubt && !repeatable {
                break error;
            }
            if let Err(error) = attempts.after(error).await {
                break error;
            }
        };
        let unknown = || Error::outcome_unknown(format!("the messages may or may not have been stored: {error}"));
        spans.end(Err(if in_doubt { unknown() } else { error }))
    }

    async fn publish_once(&self, route: &Route, publish: &Arc<Publish>, approvers: Approvers<'_>) -> Result<Published> {
        match self.owner(route)? {
            Owner::Here(partition) => {
                let started = Instant::now();
                if check_open(&self.catalog(), route).is_err() {
                    // The mirror may have begun or ended a moment ago.
                    check_open(&*Box::pin(self.current_catalog()).await?, route)?;
                    return Err(Error::unavailable("the topic has just changed; try again"));
                }
                if publish.routed_by > 0 && publish.offer.has_ids() {
                    Box::pin(self.ask_former_homes(route, publish)).await?;
                }
                if let Some(group) = publish.offer.group
                    && self.catalog().group(group).is_none()
                {
                    // It would take the entry for somebody else's, and let the group read past it.
                    return Err(Error::unavailable("the partition's owner does not know the group; try again"));
                }
                let is_limited =
                    || self.catalog().subscriptions_of(route.topic.id).any(|it| it.settings.limits_publishes());
                let published = loop {
                    let admission = match approvers.limits.filter(|_| is_limited()) {
                        Some(limits) => limits.admit(route, &publish.batch).await?,
                        None => Admission::default(),
                    };
                    match (
                        partition.publish(publish.clone(), admission).await,
                        &route.transaction,
                        approvers.coordinators,
                    ) {
                        // It is the transaction's first batch here, or a late one. Only the coordinator can tell.
                        (Err(error), Some(transaction), Some(coordinators))
                            if error.code == ErrorCode::TransactionEnded && publish.joined.get().is_none() =>
                        {
                            let number = coordinators.join(route, transaction).await?;
                            publish.joined.get_or_init(|| number);
                        }
                        (published, ..) => break published?,
                    }
                };
                if publish.acks == Acks::Majority {
                    self.context().metrics.publish_seconds.observe(started.elapsed());
                }
                Ok(published)
            }
            Owner::There(owner) => {
                // Boxed, so that publishes which are not forwarded do not carry this future's size.
                Box::pin(self.forward_publish(route, &owner, publish.batch.clone(), publish.acks)).await
            }
        }
    }

    async fn validate(&self, route: &Route, batch: &Batch, acks: Acks) -> Result<(Offer, Vec<TraceParent>)> {
        if batch.producer().is_some() && acks != Acks::Majority {
            return Err(Error::invalid("an idempotent producer needs acks=majority"));
        }
        if let Some(placement) = route.placement {
            check_copy(route, batch, acks, placement)?;
            if batch.is_marker() {
                return Ok((Offer::of_gap(placement), Vec::new()));
            }
        }
        let mut summary = if batch.compression()? == Compression::None || batch.size_bytes() <= INLINE_COMPRESSED_BYTES
        {
            batch.validate()?
        } else {
            let batch = batch.clone();
            self.decompress(move || batch.validate()).await?
        };
        // The ids of recent copies are remembered for the producers that repeat them after a cut-over.
        if route.ignore_ids || (route.placement.is_some() && self.now().since(summary.max_timestamp) > ID_WINDOW) {
            summary.ids.clear();
        }
        match summary.first_keyless {
            Some(index) if route.topic.settings.compact && !route.is_private && route.placement.is_none() => {
                Err(Error::invalid(format!(
                    "message {index}: topic {:?} is compacted, so it needs a key",
                    route.topic.name
                )))
            }
            _ => {
                let mut offer = Offer::new(batch, &summary, route.is_private);
                offer.is_oldest_unanswered = route.is_oldest_unanswered;
                offer.placement = route.placement;
                offer.transaction = step_of(route, batch, acks)?;
                Ok((offer, summary.traces))
            }
        }
    }
}

/// Fails unless the topic takes such a publish: a mirror takes only copies, and a read-only cluster nothing.
fn check_open(catalog: &Catalog, route: &Route) -> Result<()> {
    let topic = catalog.kept_topic(route.topic.id).unwrap_or(&route.topic);
    match (route.placement, topic.mirror_of()) {
        (None, _) => catalog.check_takes_publishes(topic),
        (Some(_), Some(_)) => catalog.store().check_writable(),
        (Some(_), None) => {
            Err(Error::new(ErrorCode::Conflict, format!("topic {:?} is no mirror, and takes no copies", topic.name)))
        }
    }
}

fn check_copy(route: &Route, batch: &Batch, acks: Acks, Placement { after, first }: Placement) -> Result<()> {
    if first.checked_sub(after).is_none_or(|gap| gap > limits::GAP_OFFSETS) || first > i64::MAX as u64 {
        return Err(Error::invalid(format!("a copy goes up to {} offsets after the one before", limits::GAP_OFFSETS)));
    }
    let has_producer = batch.producer().is_some() && !batch.is_marker();
    if has_producer || route.transaction.is_some() || route.routed_by > 0 || acks != Acks::Majority {
        return Err(Error::invalid("a copy needs acks=majority, and has no producer, transaction or `routed_by`"));
    }
    Ok(())
}

/// What a batch does in a transaction. A Kafka producer's names that itself, and must agree with its route.
fn step_of(route: &Route, batch: &Batch, acks: Acks) -> Result<Option<Step>> {
    let step = route.transaction.as_ref().map(|it| Step {
        producer: ProducerId(it.producer),
        epoch: it.epoch as u16,
        ends: None,
    });
    let named = batch.producer().map(|stamp| Step { producer: stamp.id, epoch: stamp.epoch, ends: None });
    match step {
        None if batch.is_transactional() => Err(Error::invalid("a transactional batch needs a transactional id")),
        Some(_) if acks != Acks::Majority => Err(Error::invalid("a transaction needs acks=majority")),
        Some(_) if named != step.filter(|_| batch.is_transactional()) => {
            Err(Error::invalid("the batch's producer is not that of its transaction"))
        }
        step => Ok(step),
    }
}
