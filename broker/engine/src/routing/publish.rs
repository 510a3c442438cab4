//! A publish, from a door to the partition's owner.

use std::sync::{Arc, OnceLock};

use futures::future::BoxFuture;
use tidelog_proto::batch::{Batch, Compression};
use tidelog_proto::trace::TraceParent;
use tidelog_proto::{Acks, Error, ErrorCode, Published, Result};
use tokio::time::Instant;

use super::route::{Attempts, Owner};
use super::{Route, Router};
use crate::log_state::Offer;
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

impl Router {
    /// Validates a batch and has its partition's owner store it, following a change of owner on the way.
    pub(crate) async fn publish(
        &self,
        route: &Route,
        batch: Batch,
        acks: Acks,
        reservation: Reservation,
        mut turn: Turn,
        limits: Option<&dyn LengthLimits>,
    ) -> Result<Published> {
        let _under_way = (!turn.is_in_stream()).then(|| self.0.publishes.token());
        let (offer, traces) = self.validate(route, &batch, acks).await?;
        let spans = Spans::of_publish(&traces, (&route.topic.name, route.partition), batch.message_count());
        // Repeating a batch that has only ids could put it behind a later batch of its stream.
        let repeatable = offer.producer.is_some() || (offer.has_id_on_every_message() && !turn.is_in_stream());
        let publish = Arc::new(Publish {
            batch,
            offer,
            acks,
            routed_by: route.routed_by,
            has_dead_letters: route.has_dead_letters,
            elsewhere: OnceLock::new(),
            go_ahead: turn.go_ahead(),
            _reservation: reservation,
        });
        turn.wait().await;

        // The time spent waiting in a stream says nothing about the owner.
        let (mut attempts, mut in_doubt) =
            (Attempts::until(Instant::now() + timing::OWNER_PATIENCE, self, route), false);
        let error = loop {
            let error = match self.publish_once(route, &publish, limits).await {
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

    async fn publish_once(
        &self,
        route: &Route,
        publish: &Arc<Publish>,
        limits: Option<&dyn LengthLimits>,
    ) -> Result<Published> {
        match self.owner(route)? {
            Owner::Here(partition) => {
                let started = Instant::now();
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
                let admission = match limits.filter(|_| is_limited()) {
                    Some(limits) => limits.admit(route, &publish.batch).await?,
                    None => Admission::default(),
                };
                let published = partition.publish(publish.clone(), admission).await?;
                if publish.acks == Acks::Majority {
                    self.context().metrics.publish_seconds.observe(started.elapsed());
                }
                Ok(published)
            }
            Owner::There { address, epoch } => {
                // Boxed, so that publishes which are not forwarded do not carry this future's size.
                Box::pin(self.forward_publish(route, (&address, epoch), publish.batch.clone(), publish.acks)).await
            }
        }
    }

    async fn validate(&self, route: &Route, batch: &Batch, acks: Acks) -> Result<(Offer, Vec<TraceParent>)> {
        if batch.producer().is_some() && acks != Acks::Majority {
            return Err(Error::invalid("an idempotent producer needs acks=majority"));
        }
        let mut summary = if batch.compression()? == Compression::None || batch.size_bytes() <= INLINE_COMPRESSED_BYTES
        {
            batch.validate()?
        } else {
            let batch = batch.clone();
            self.decompress(move || batch.validate()).await?
        };
        if route.ignore_ids {
            summary.ids.clear();
        }
        match summary.first_keyless {
            Some(index) if route.topic.settings.compact && !route.is_private => Err(Error::invalid(format!(
                "message {index}: topic {:?} is compacted, so it needs a key",
                route.topic.name
            ))),
            _ => {
                let mut offer = Offer::new(batch, &summary, route.is_private);
                offer.is_oldest_unanswered = route.is_oldest_unanswered;
                Ok((offer, summary.traces))
            }
        }
    }
}
