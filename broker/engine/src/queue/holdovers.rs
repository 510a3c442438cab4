//! The keys that have unsettled messages from before a growth of the topic, in any partition.
//!
//! All queues of a subscription on one broker share each answer. An answer that is old does no harm: until a seek, keys
//! only leave it. Gathering the keys is dear, so that is done again only when the number of such messages has changed, and
//! the longer it has not, the more seldom it is asked for.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select_all;
use parking_lot::Mutex;
use tidelog_env::backoff::Backoff;
use tidelog_metadata::Subscription;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::{Release, Result};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::Queues;
use super::live::Live;
use super::machine::{Gate, Queue};

const GAPS: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(1));

/// With more than this, all later messages wait until there are fewer.
const KEYS: usize = 500_000;

type Keys = Arc<BTreeSet<u64>>;

/// By the number of partitions before the growth.
#[derive(Default)]
pub(super) struct Holdovers(Mutex<BTreeMap<u32, Arc<Inquiry>>>);

/// What is known about one growth.
struct Inquiry {
    /// The subscription's token, which a seek changes.
    token: u64,
    keys: watch::Sender<Option<Keys>>,
    /// Held by the one queue that asks for all.
    asking: tokio::sync::Mutex<Asking>,
}

struct Asking {
    due: Instant,
    gaps: Backoff,
    /// The unsettled messages from before the growth when the keys were last gathered.
    count: Option<u64>,
}

impl Live {
    /// Tells the queue which keys still have messages from before a growth, for as long as some do.
    pub(super) async fn open_gates(&self) -> Result<Infallible> {
        let closed = |queue: &Queue| {
            let is_closed = |gate: &&Gate| gate.holdovers.as_ref().is_none_or(|keys| !keys.is_empty());
            let reached = queue.gates().iter().filter(is_closed).filter(|gate| queue.has_unsettled_from(gate.boundary));
            reached.cloned().collect::<Vec<_>>()
        };
        loop {
            let (gates, subscription) = self
                .chore(|queue, it| {
                    Some(closed(queue)).filter(|all| !all.is_empty()).map(|all| (all, it.subscription.clone()))
                })
                .await?;
            let news =
                gates.iter().map(|gate| Box::pin(self.hub.holdovers.next(&self.host.queues, &subscription, gate)));
            let is_outdated = self.chore(|queue, it| {
                (it.subscription.token != subscription.token || closed(queue) != gates).then_some(())
            });
            tokio::select! {
                biased;
                outdated = is_outdated => outdated?,
                (keys, place, _) = select_all(news) => self.change(|queue, it| {
                    if it.subscription.token == subscription.token {
                        queue.handle_holdovers(gates[place].partitions, keys, it.now);
                    }
                })?,
            }
        }
    }
}

impl Holdovers {
    /// Waits until the keys are other than the gate knows.
    async fn next(&self, queues: &Queues, subscription: &Subscription, gate: &Gate) -> Keys {
        let inquiry = self.inquiry(subscription.token, gate.partitions);
        let mut answers = inquiry.keys.subscribe();
        let news = async { answers.wait_for(|keys| keys.is_some() && *keys != gate.holdovers).await.ok()?.clone() };
        tokio::select! {
            biased;
            Some(keys) = news => keys,
            never = inquiry.keep_asking(queues, subscription, gate.partitions) => match never {},
        }
    }

    fn inquiry(&self, token: u64, partitions: u32) -> Arc<Inquiry> {
        let mut all = self.0.lock();
        if all.get(&partitions).is_none_or(|known| known.token != token) {
            let asking = Asking { due: Instant::now(), gaps: GAPS, count: None }.into();
            all.insert(partitions, Arc::new(Inquiry { token, keys: Default::default(), asking }));
        }
        all[&partitions].clone()
    }
}

impl Inquiry {
    async fn keep_asking(&self, queues: &Queues, subscription: &Subscription, partitions: u32) -> Infallible {
        let mut asking = self.asking.lock().await;
        loop {
            sleep_until(asking.due).await;
            let count = queues.count_unsettled(subscription, partitions).await;
            let is_outdated = count.is_none() || count != asking.count;
            tracing::debug!(subscription = subscription.name, count, is_outdated, "keys wait for a growth");
            if is_outdated && let Some(keys) = queues.gather_holdovers(subscription, partitions).await {
                (asking.count, asking.gaps) = (count, GAPS);
                self.keys
                    .send_modify(|known| *known = (keys.len() <= KEYS).then(|| Arc::new(keys.into_iter().collect())));
            }
            asking.due = Instant::now() + asking.gaps.next_pause(queues.router.env());
        }
    }
}

impl Queues {
    async fn count_unsettled(&self, subscription: &Subscription, partitions: u32) -> Option<u64> {
        let catalog = Some(self.router.catalog()).filter(|catalog| catalog.format() >= Release::FORMAT_2)?;
        let growth =
            catalog.topic(subscription.key.0)?.growths.iter().find(|it| it.ends.len() == partitions as usize)?;
        let questions: Vec<_> = (0..partitions).map(|at| (at, Question::CountBefore(growth.boundary(at).0))).collect();
        Some(self.ask(subscription, questions).await.ok()?.values().map(|answer| answer.affected).sum())
    }

    /// `None` while some partition cannot tell yet.
    async fn gather_holdovers(&self, subscription: &Subscription, partitions: u32) -> Option<Vec<u64>> {
        let questions = (0..partitions).map(|number| (number, Question::Holdovers(partitions)));
        let parts = self.ask(subscription, questions).await.ok()?.into_values().map(|answer| answer.holdovers);
        Some(parts.collect::<Option<Vec<_>>>()?.into_iter().flat_map(|part| part.keys).collect())
    }
}
