//! Finds room under a length limit: for publishes where the limit refuses them, and for dead letters that return.
//!
//! A broker that has measured sets a share of the free room aside as its allowance, and admits publishes from that without
//! asking anybody. The others count the allowance as taken. Only when a batch seems not to fit are all allowances
//! withdrawn, and it is refused only if it still does not. So nothing is refused under the limit, and the limit is passed
//! only by publishes that are under way at different brokers at the same moment.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_metadata::Subscription;
use tidelog_proto::batch::{Batch, Compression};
use tidelog_proto::subscription::Filter;
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::{Measure, measure};
use crate::core::{Core, Route};
use crate::partition::{Admission, Claim, Grant};

/// Covers two measures that each wait for an owner in vain.
const ADMIT_PATIENCE: Duration = Duration::from_secs(6);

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

/// Finds room for a batch in each subscription of its topic that refuses publishes when it is full.
pub(crate) async fn admit(core: &Core, route: &Route, batch: &Batch) -> Result<Admission> {
    let (catalog, mut admission) = (core.metadata()?.catalog(), Admission::default());
    for subscription in catalog.subscriptions_of(route.topic.id).filter(|it| it.settings.limits_publishes()) {
        let (hub, name) = (core.queues().hub(subscription.key.1), &subscription.name);
        let meant = Box::pin(passing(core, &subscription.settings.filter, batch)).await?;
        let claiming = Box::pin(hub.room.claim(core, subscription, route.partition, meant.len() as u64));
        let claim = timeout(ADMIT_PATIENCE, claiming).await.ok().transpose()?.flatten();
        let counting = || Error::unavailable(format!("subscription {name:?} is counting its messages; try again"));
        admission.0.push(Grant { subscription: subscription.clone(), meant, claim: claim.ok_or_else(counting)? });
    }
    Ok(admission)
}

/// The indexes of the messages that pass a filter.
async fn passing(core: &Core, filter: &Filter, batch: &Batch) -> Result<Vec<u32>> {
    if filter.is_empty() {
        return Ok((0..batch.message_count()).collect());
    }
    let (is_compressed, filter, batch) = (batch.compression()? != Compression::None, filter.clone(), batch.clone());
    let sift = move || {
        let judged = batch.records()?.map(|record| record.map(|(at, message)| filter.passes(&message).then_some(at)));
        judged.filter_map(Result::transpose).collect()
    };
    if is_compressed { core.decompress(sift).await } else { sift() }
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
        core: &Core,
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
            (measure(core, subscription, Measure::Cautiously).await?, subscription.settings.max_length);
        if measured.room(subscription) < wanted {
            drop(self.under_way.subscribe().wait_for(|under_way| *under_way == 0).await);
            let number = self.exact_measures.fetch_add(1, SeqCst) + 1;
            measured = measure(core, subscription, Measure::Exactly).await?;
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
            let after = measure(core, subscription, Measure::Cautiously).await?;
            if after.length + after.claimed > most {
                measure(core, subscription, Measure::Exactly).await?;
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
        core: &Core,
        subscription: &Subscription,
        wanted: u64,
    ) -> Result<Claim> {
        let most = subscription.settings.max_length;
        let full = || Error::new(ErrorCode::SubscriptionFull, format!("it is at its `max_length` of {most}"));
        let mut full_at = self.returning.lock().await;
        if full_at.is_some_and(|at| at.elapsed() < FULL_FOR) {
            return Err(full());
        }
        let before = measure(core, subscription, Measure::Exactly).await?;
        let claim = Claim::new(before.room(subscription).min(wanted), &self.under_way);
        if claim.count > 0 {
            let after = measure(core, subscription, Measure::Cautiously).await?.complete()?;
            if after.length + after.claimed <= most {
                return Ok(claim);
            }
        }
        *full_at = Some(Instant::now());
        Err(full())
    }
}
