//! The keys that have unsettled messages from before a growth of the topic, in any partition.
//!
//! All queues of a subscription on one broker share each answer. An answer that is old does no harm: until a seek, keys
//! only leave it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::Subscription;
use tidelog_proto::wire::queue::v1::question::Question;
use tokio::time::Instant;

use crate::core::Core;
use crate::subscriptions::ask;

const FRESH_FOR: Duration = Duration::from_millis(100);

/// With more than this, all later messages wait until there are fewer.
const KEYS: usize = 500_000;

type Keys = Arc<BTreeSet<u64>>;

/// The subscription's revision, the time, and the answer.
type Asked = (u64, Instant, Option<Keys>);

/// By the number of partitions before the growth.
#[derive(Default)]
pub(super) struct Holdovers(tokio::sync::Mutex<BTreeMap<u32, Asked>>);

impl Holdovers {
    /// `None` while some partition cannot tell yet.
    pub(super) async fn ask(&self, core: &Core, subscription: &Subscription, partitions: u32) -> Option<Keys> {
        let mut known = self.0.lock().await;
        let is_fresh = |(revision, at, _): &&_| *revision == subscription.revision && Instant::elapsed(at) < FRESH_FOR;
        if let Some((.., keys)) = known.get(&partitions).filter(is_fresh) {
            return keys.clone();
        }
        let answers =
            ask(core, subscription, (0..partitions).map(|number| (number, Question::Holdovers(partitions)))).await;
        let parts: Option<Vec<_>> =
            answers.ok().and_then(|answers| answers.into_values().map(|it| it.holdovers).collect());
        let parts = parts.filter(|parts| parts.iter().map(|part| part.keys.len()).sum::<usize>() <= KEYS);
        let keys = parts.map(|parts| Arc::new(parts.into_iter().flat_map(|part| part.keys).collect()));
        known.insert(partitions, (subscription.revision, Instant::now(), keys.clone()));
        keys
    }
}
