//! Finds room under a length limit: for publishes where the limit refuses them, and for dead letters that return.
//!
//! A broker that has measured sets a share of the free room aside as its allowance, and admits publishes from that without
//! asking anybody. The others count the allowance as taken. Only when a batch seems not to fit are all allowances
//! withdrawn, and it is refused only if it still does not. So nothing is refused under the limit, and the limit is passed
//! only by publishes that are under way at different brokers at the same moment.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tidelog_metadata::Subscription;
use tidelog_proto::batch::{Batch, Compression};
use tidelog_proto::subscription::Filter;
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::Measure;
use crate::partition::{Admission, Claim, Grant};
use crate::queue::Queues;
use crate::routing::{LengthLimits, Route, Router};
use crate::timing;

/// After one queue has found no room for its returning letters, the others of the broker take its word for this long.
const FULL_FOR: Duration = Duration::from_millis(10);

/// An allowance lasts this long if a partition was not counted, whose messages may be taking the very room.
const PARTIAL_FOR: Duration = Duration::from_millis(100);

/// What one broker has claimed of a subscription's limit.
#[derive(Default)]
pub(crate) struct Room {
    allowance: Mutex<Allowance>,
    /// The sum of all [`Claim`]s.
    under_way: watch::Sender<u64>,
    /// Held while measuring. It has the number of the last exact measure, if that left no room at all.
    full_as_of: tokio::sync::Mutex<Option<u64>>,
    exact_measures: AtomicU64,
    /// Held while finding room for letters. It has the time at which there last was none.
    returning: tokio::sync::Mutex<Option<Instant>>,
}

#[derive(Clone, Copy, Default)]
struct Allowance {
    count: u64,
    /// Of the subscription. A new limit or a seek ends the allowance.
    revision: u64,
    until: Option<Instant>,
}

impl LengthLimits for Queues {
    fn admit<'a>(&'a self, route: &'a Route, batch: &'a Batch) -> BoxFuture<'a, Result<Admission>> {
        Box::pin(async move {
            let (catalog, mut admission) = (self.router.catalog(), Admission::default());
            for subscription in catalog.subscriptions_of(route.topic.id).filter(|it| it.settings.limits_publishes()) {
                let (hub, name) = (self.hub(subscription.key), &subscription.name);
                let meant = passing(&self.router, &subscription.settings.filter, batch).await?;
                let claiming = hub.room.claim(self, subscription, route.partition, meant.len() as u64);
                let claim = timeout(timing::ADMIT_PATIENCE, claiming).await.ok().transpose()?.flatten();
                let counting =
                    || Error::unavailable(format!("subscription {name:?} is counting its messages; try again"));
                admission.0.push(Grant {
                    subscription: subscription.clone(),
                    meant,
                    claim: claim.ok_or_else(counting)?,
                });
            }
            Ok(admission)
        })
    }
}

/// The indexes of the messages that pass a filter.
async fn passing(router: &Router, filter: &Filter, batch: &Batch) -> Result<Vec<u32>> {
    if filter.is_empty() {
        return Ok((0..batch.message_count()).collect());
    }
    let (is_compressed, filter, batch) = (batch.compression()? != Compression::None, filter.clone(), batch.clone());
    let sift = move || {
        let judged = batch.records()?.map(|record| record.map(|(at, message)| filter.passes(&message).then_some(at)));
        judged.filter_map(Result::transpose).collect()
    };
    if is_compressed { router.decompress(sift).await } else { sift() }
}

impl Room {
    pub(super) fn claimed(&self) -> u64 {
        let allowance = self.allowance.lock();
        allowance.count + *self.under_way.borrow()
    }

    pub(super) fn withdraw(&self) {
        self.allowance.lock().count = 0;
    }

    /// Room for `wanted` messages in `partition`, or for as many as there is. `None` if that cannot be told now.
    async fn claim(
        &self,
        queues: &Queues,
        subscription: &Subscription,
        partition: u32,
        wanted: u64,
    ) -> Result<Option<Claim>> {
        if let Some(claim) = self.claim_from_allowance(subscription, wanted) {
            return Ok(Some(claim));
        }
        let earlier_measures = self.exact_measures.load(SeqCst);
        let mut full_as_of = self.full_as_of.lock().await;
        if let Some(claim) = self.claim_from_allowance(subscription, wanted) {
            return Ok(Some(claim));
        }
        if full_as_of.is_some_and(|measure| measure > earlier_measures) {
            return Ok(Some(Claim::new(0, &self.under_way)));
        }

        self.withdraw();
        let (mut measured, most) =
            (queues.measure(subscription, Measure::Cautiously).await?, subscription.settings.max_length);
        if measured.room(subscription) < wanted {
            drop(self.under_way.subscribe().wait_for(|under_way| *under_way == 0).await);
            let number = self.exact_measures.fetch_add(1, SeqCst) + 1;
            measured = queues.measure(subscription, Measure::Exactly).await?;
            *full_as_of = (measured.length >= most).then_some(number);
        }
        let room = measured.room(subscription);
        let is_in_doubt = room < wanted && measured.length + wanted <= most;
        if is_in_doubt || !measured.ends.contains_key(&partition) {
            return Ok(None);
        }
        let claim = Claim::new(room.min(wanted), &self.under_way);
        *self.allowance.lock() = Allowance {
            count: room.saturating_sub(wanted) / measured.owners,
            revision: subscription.revision,
            until: (!measured.is_complete).then(|| Instant::now() + PARTIAL_FOR),
        };
        // Brokers that measure at the same time see the same room. Whichever looks again last sees what they have made of it.
        if measured.owners > 1 && claim.count > 0 {
            let after = queues.measure(subscription, Measure::Cautiously).await?;
            if after.length + after.claimed > most {
                queues.measure(subscription, Measure::Exactly).await?;
            }
        }
        Ok(Some(claim))
    }

    fn claim_from_allowance(&self, subscription: &Subscription, wanted: u64) -> Option<Claim> {
        let mut allowance = self.allowance.lock();
        let has_lapsed = allowance.until.is_some_and(|until| until <= Instant::now());
        let is_valid = wanted == 0 || (allowance.revision == subscription.revision && !has_lapsed);
        allowance.count = allowance.count.checked_sub(wanted).filter(|_| is_valid)?;
        Some(Claim::new(wanted, &self.under_way))
    }

    /// Room for at least one of `wanted` dead letters that return. Where the limit drops the oldest, passing it would cost a
    /// message, so the claim is made first and then checked against those that other brokers have made meanwhile.
    pub(crate) async fn claim_for_letters(
        &self,
        queues: &Queues,
        subscription: &Subscription,
        wanted: u64,
    ) -> Result<Claim> {
        let most = subscription.settings.max_length;
        let full = || Error::new(ErrorCode::SubscriptionFull, format!("it is at its `max_length` of {most}"));
        let mut full_at = self.returning.lock().await;
        if full_at.is_some_and(|at| at.elapsed() < FULL_FOR) {
            return Err(full());
        }
        let before = queues.measure(subscription, Measure::Exactly).await?;
        let claim = Claim::new(before.room(subscription).min(wanted), &self.under_way);
        if claim.count > 0 {
            let after = queues.measure(subscription, Measure::Cautiously).await?.complete()?;
            if after.length + after.claimed <= most {
                return Ok(claim);
            }
        }
        *full_at = Some(Instant::now());
        Err(full())
    }
}
