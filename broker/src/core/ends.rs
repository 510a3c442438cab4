//! The ends of a topic's partitions, which only their owners know.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::Topic;
use tidelog_proto::wire::batch::v1 as wire;
use tidelog_proto::{Offset, TopicId};
use tokio::time::{Instant, timeout, timeout_at};

use super::Core;

/// How long an owner tries to make sure that it still is one. Without metadata it answers with what it knows.
const CHECK_PATIENCE: Duration = Duration::from_millis(500);

/// How long one round of asking takes at most, and how long further rounds are started.
const ASK_PATIENCE: Duration = Duration::from_secs(2);

const ASK_PAUSE: Duration = Duration::from_millis(20);

impl Core {
    /// The ends by partition number. One whose owner does not answer in time is left out.
    pub(crate) async fn ends(&self, topic: &Topic) -> BTreeMap<u32, Offset> {
        let mut ends = BTreeMap::new();
        let Ok(partitions) = self.partitions() else { return ends };
        let deadline = Instant::now() + ASK_PATIENCE;
        // A partition that is changing owners is missed by one round and found by the next.
        loop {
            let catalog = partitions.context().metadata.catalog();
            let records = topic.partitions.iter().filter_map(|id| catalog.partition(*id));
            let owners: BTreeSet<_> =
                records.filter(|record| !ends.contains_key(&record.number)).map(|record| record.owner).collect();
            let asked = owners.into_iter().filter_map(|owner| catalog.node(owner?)).map(|node| async {
                if node.id == partitions.context().id {
                    self.owned_ends(topic.id).await
                } else {
                    self.ends_at(&node.address, topic.id).await.unwrap_or_default()
                }
            });
            ends.extend(join_all(asked.collect::<Vec<_>>()).await.into_iter().flatten());
            if ends.len() >= topic.partitions.len() || catalog.topic(topic.id).is_none() || Instant::now() >= deadline {
                return ends;
            }
            tokio::time::sleep(ASK_PAUSE).await;
        }
    }

    /// The ends of those of a topic's partitions that this broker serves.
    pub(crate) async fn owned_ends(&self, topic: TopicId) -> BTreeMap<u32, Offset> {
        let mut ends = BTreeMap::new();
        let Ok(partitions) = self.partitions() else { return ends };
        let metadata = &partitions.context().metadata;
        drop(timeout(CHECK_PATIENCE, metadata.sync()).await);

        let (catalog, deadline) = (metadata.catalog(), Instant::now() + ASK_PATIENCE / 2);
        let ids = catalog.topic(topic).map_or(&[][..], |topic| &topic.partitions);
        for (number, id) in (0..).zip(ids) {
            if let Some(owned) = catalog.partition(*id).and_then(|record| partitions.get(record))
                && let Ok(Ok(end)) = timeout_at(deadline, owned.end()).await
            {
                ends.insert(number, end);
            }
        }
        ends
    }

    async fn ends_at(&self, address: &str, topic: TopicId) -> Option<BTreeMap<u32, Offset>> {
        let mut owner = self.0.peers.client(address).ok()?;
        let answer =
            timeout(ASK_PATIENCE, owner.get_ends(wire::GetEndsRequest { topic_id: topic.0 })).await.ok()?.ok()?;
        Some(answer.into_inner().ends.into_iter().map(|(number, end)| (number, Offset(end))).collect())
    }
}
