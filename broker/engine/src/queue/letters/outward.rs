//! The way from a queue to its dead-letter topic.

use std::sync::Arc;

use tidelog_metadata::Topic;
use tidelog_proto::dead_letter::{self, Provenance};
use tidelog_proto::{Error, ErrorCode, Message, Result, StoredMessage, TopicSettings};

use super::mover::Plan;
use super::rings;

use crate::queue::length::Measure;
use crate::queue::live::Live;
use crate::queue::machine::Transfer;
use crate::queue::reader::Keep;
use crate::returned::routed_by;
use crate::routing::{MOVE_BYTES, MOVE_MESSAGES};

impl Live {
    /// The move of the first few condemned messages, if there still are some.
    pub(super) async fn plan_outward(&self) -> Result<Option<Plan>> {
        let dead = self.dead_letter_topic().await?;
        let most = self.room_in(&dead).await?;
        let offsets = self.look(|queue, _| queue.condemned(most))?;
        let (count, messages) = self.read_condemned(&offsets).await?;
        let (from, to) = (self.host.place, (dead.id, self.host.place.1 % dead.settings.partitions));
        let transfer = Transfer { from, to, offsets: offsets[..count].iter().copied().collect(), routed_by: 0 };
        Ok((count > 0).then_some(Plan { transfer, messages, claim: None }))
    }

    /// The letters for the first few of `offsets`, and how many of those they cover.
    pub(super) async fn read_condemned(&self, offsets: &[u64]) -> Result<(usize, Vec<Message>)> {
        let read = self.audience()?.messages(&self.host, offsets, MOVE_BYTES, true, Keep::Messages).await?;
        let letters = self.look(|queue, it| {
            let letter = |stored: &StoredMessage| {
                let (attempts, reason) = queue.attempts_and_reason(stored.offset.0);
                let routed_by = routed_by(it.topic, &stored.message, stored.partition, stored.offset);
                Provenance { topic: &it.topic.name, reader: &it.subscription.name, attempts, reason: &reason }
                    .letter_of(self.key.1, stored, routed_by)
            };
            read.messages.iter().map(letter).collect()
        })?;
        Ok((read.count, letters))
    }

    /// It is created if it is missing.
    async fn dead_letter_topic(&self) -> Result<Arc<Topic>> {
        let queues = &self.host.queues;
        let (name, replicas) =
            self.look(|_, it| (it.subscription.settings.dead_letter_topic.clone(), it.topic.settings.replicas))?;
        let dead = match queues.router.topic(&name).await {
            Err(error) if error.code == ErrorCode::TopicNotFound => {
                queues
                    .router
                    .create_topic(&name, TopicSettings::default().with(dead_letter::topic_settings(replicas))?)
                    .await?
                    .0
            }
            found => found?,
        };
        if dead.settings.compact {
            return Err(Error::invalid(format!("topic {name:?} is compacted, and would not keep them; name another")));
        }
        Ok(dead)
    }

    /// How many letters a move may have. It fails if that is none.
    async fn room_in(&self, dead: &Topic) -> Result<usize> {
        let (queues, own) = (&self.host.queues, self.audience()?.subscription);
        let (catalog, mut most) = (queues.router.catalog(), MOVE_MESSAGES as u64);
        for other in catalog.subscriptions_of(dead.id) {
            if other.settings.limits_publishes() || rings::overflows_back(&catalog, other, &own) {
                most = most.min(queues.measure(other, Measure::Exactly).await?.complete()?.room(other));
            }
            if most == 0 {
                let why = format!("its subscription {:?} is at its `max_length`", other.name);
                return Err(Error::new(ErrorCode::SubscriptionFull, why));
            }
        }
        Ok(most as usize)
    }
}
