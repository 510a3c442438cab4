//! Finds a queue's dead letters again after a loss of its state, by what they say of their origin.

use std::sync::Arc;

use tidelog_metadata::{Subscription, Topic};
use tidelog_proto::batch::Batch;
use tidelog_proto::subscription::default_dead_letter_topic;
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{Offset, Position, Result, StoredMessage, dead_letter};

use crate::offset_set::OffsetSet;
use crate::queue::live::Live;

impl Live {
    /// Does nothing unless the partition has been reopened or recovered since the last search. It looks in the
    /// dead-letter topic, in the default one, and in those that the subscription has had before.
    pub(super) async fn search_after_loss(&self) -> Result<()> {
        let Some((mut ids, names)) = self.look(|queue, it| {
            let default = default_dead_letter_topic(&it.topic.name, &it.subscription.name);
            let Subscription { settings, former_dead_letter_topics: former, .. } = &**it.subscription;
            let names = [&default, &settings.dead_letter_topic].into_iter().chain(former).cloned();
            queue.must_search().then(|| (queue.letter_topics(), Vec::from_iter(names)))
        })?
        else {
            return Ok(());
        };
        let (catalog, mut found) = (self.host.router.metadata().sync().await?, Vec::new());
        ids.extend(names.iter().filter_map(|name| Some(catalog.topic_named(name)?.id)));
        for dead in ids.into_iter().filter_map(|id| catalog.topic(id)) {
            for number in 0..dead.settings.partitions {
                found.push(((dead.id, number), self.search(dead, number).await?));
            }
        }
        self.change(|queue, _| queue.handle_searched(found))
    }

    /// The queue's letters in one partition, after the last one that it knows.
    async fn search(&self, dead: &Arc<Topic>, number: u32) -> Result<OffsetSet> {
        let (mut next, topic, subscription) = self.look(|queue, it| {
            (queue.known_letters_end((dead.id, number)), it.topic.clone(), it.subscription.clone())
        })?;
        let (queues, mut found) = (&self.host.queues, OffsetSet::new());
        let route = queues.router.route_to(dead, number).await?.with_isolation(Isolation::Everything);
        let end = queues.router.locate(&route, Position::Latest).await?.0;
        // Anybody who may publish there can write such headers, but not under a mover's producer id.
        let is_own = |batch: &Batch, StoredMessage { message, .. }: &StoredMessage| {
            batch.producer().is_some_and(|stamp| stamp.id.is_mover())
                && dead_letter::is_from(message, &topic.name, (self.key.1, &subscription.name))
                && dead_letter::origin_partition(message) == Some(self.host.place.1)
        };
        while next < end {
            let (letters, Offset(reached)) =
                queues.router.read_letters((dead, number), (Offset(next), route.isolation), is_own).await?;
            found.extend(letters.iter().map(|letter| letter.offset.0));
            next = if reached > next { reached } else { end };
        }
        Ok(found)
    }
}
