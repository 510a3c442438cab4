//! Describes topics.
//!
//! A description first catches up with metadata, so that a change made through one broker shows through every other.
//! It does not depend on that: while metadata is out of reach, it tells what this broker last knew.

use std::collections::BTreeMap;
use std::sync::Arc;

use tidelog_metadata::{Catalog, Partition, Seal, Topic};
use tidelog_proto::wire::batch::v1::{GetEndsResponse, Rate};
use tidelog_proto::wire::v1;
use tidelog_proto::{LogKind, Offset, PartitionId, Result};

use super::{Topics, hot_keys};
use crate::access::{Caller, rules};
use crate::metrics::total_rate;
use crate::partition::Reader;

impl Topics {
    /// A topic, in as much detail as is asked for.
    pub async fn describe(&self, caller: &Caller, request: v1::GetTopicRequest) -> Result<v1::Topic> {
        let v1::GetTopicRequest { name, without_ends, for_publishing, with_hot_keys, zone } = request;
        for (applies, rule) in
            [(true, rules::SEE_TOPIC), (for_publishing, rules::PUBLISH), (with_hot_keys, rules::READ)]
        {
            if applies {
                caller.admit(rule.on(&name)).await?;
            }
        }
        let found = if for_publishing { self.find_or_create(&name).await } else { self.router.topic(&name).await }?;
        // A client that only routes must not wait for metadata.
        let mut described = match without_ends && !with_hot_keys {
            true => describe_topic(&self.router.catalog(), &found, &Default::default()),
            false => self.latest(&name).await?,
        };
        if !zone.is_empty() {
            let catalog = self.router.catalog();
            for (partition, id) in described.partitions.iter_mut().zip(&found.partitions) {
                let reader = catalog.partition(*id).and_then(|record| catalog.reader_in(&zone, record));
                partition.reader = reader.map(|broker| broker.client_address.clone()).unwrap_or_default();
            }
        }
        if with_hot_keys {
            described.hot_keys =
                hot_keys::find(&self.router, &self.router.topic(&name).await?, &described.partitions).await;
        }
        Ok(described)
    }

    /// Up to `most` topics whose names come after `after`, and whether there are more. No owner is asked.
    pub async fn list(
        &self,
        caller: &Caller,
        after: String,
        most: usize,
        with_partitions: bool,
    ) -> (Vec<v1::Topic>, bool) {
        let (catalog, caller) = (self.router.latest_catalog().await, caller.clone());
        let listing = move || {
            let mut rest = caller.topics_in(&catalog).skip_while(|topic| topic.name <= after);
            let describe = |topic: &Arc<Topic>| match with_partitions {
                true => describe_topic(&catalog, topic, &Default::default()),
                false => outline_topic(topic),
            };
            (rest.by_ref().take(most).map(describe).collect(), rest.next().is_some())
        };
        self.router.env().compute(listing).await
    }

    async fn latest(&self, name: &str) -> Result<v1::Topic> {
        self.router.latest_catalog().await;
        Ok(self.with_ends(&*self.router.topic(name).await?).await)
    }

    /// A topic, with the ends and the numbers of messages that its owners tell.
    pub async fn with_ends(&self, topic: &Topic) -> v1::Topic {
        let survey = self.router.survey(topic, "", BTreeMap::new()).await;
        let catalog = self.router.catalog();
        let growths = topic.growths.iter().map(|it| v1::Growth { ends: it.ends.iter().map(|end| end.0).collect() });
        let mut described = v1::Topic {
            growths: growths.collect(),
            growing: topic.is_growing(),
            ..describe_topic(&catalog, topic, &survey)
        };
        let kept = described.partitions.iter().map(|it| (it.partition, Offset(it.start)..Offset(it.end())));
        let counts = self.router.count_messages(topic, Reader::ANYONE, &kept.collect::<Vec<_>>()).await;
        for ((partition, id), count) in described.partitions.iter_mut().zip(&topic.partitions).zip(counts) {
            partition.messages = partition.end.and(count);
            let deferred = catalog.partition(*id).and_then(|record| record.next_deferred(Offset(0)));
            partition.set_aside_from = deferred.map(|offset| offset.0).filter(|offset| *offset < partition.start);
            let overdue = match topic.settings.age_limit() {
                Some(limit) => {
                    let oldest = catalog.log(*id, LogKind::Messages).next().and_then(|segment| segment.seal);
                    oldest.filter(|seal| seal.appended_at.plus(limit) <= self.router.now())
                }
                None if topic.settings.compact => oldest_uncompacted(&catalog, *id),
                None => None,
            };
            let holders = overdue.into_iter().flat_map(|seal| catalog.holding_back(*id, seal.next_offset));
            partition.held_by =
                holders.map(|it| format!("{}{}", it.name, it.deletion.map_or("", |_| " (deleted)"))).collect();
        }
        described
    }

    /// A topic that a request asked to create. If it was `created`, it is empty, and no owner needs to be asked.
    pub async fn after_create(&self, topic: &Topic, created: bool) -> v1::Topic {
        if !created {
            return self.with_ends(topic).await;
        }
        let ends = (0..topic.settings.partitions).map(|partition| (partition, 0)).collect();
        describe_topic(&self.router.catalog(), topic, &GetEndsResponse { ends, ..Default::default() })
    }
}

/// The first segment that is an object and waits to be compacted.
fn oldest_uncompacted(catalog: &Catalog, id: PartitionId) -> Option<Seal> {
    let compacted_to = catalog.partition(id)?.upkeep.compacted_to;
    let oldest = catalog.first_sealed(id, LogKind::Messages, |seal| seal.next_offset > compacted_to)?;
    oldest.object.and(oldest.seal)
}

/// A topic and its settings, without its partitions.
fn outline_topic(topic: &Topic) -> v1::Topic {
    v1::Topic {
        name: topic.name.clone(),
        id: topic.id.0,
        settings: Some(topic.settings.in_effect().into()),
        mirror_of: topic.mirror_of().unwrap_or_default().to_owned(),
        ..v1::Topic::default()
    }
}

/// A topic and its partitions, with as much as their owners have told in a `survey`.
pub(crate) fn describe_topic(catalog: &Catalog, topic: &Topic, survey: &GetEndsResponse) -> v1::Topic {
    let partitions = topic.partitions.iter().filter_map(|id| catalog.partition(*id)).map(|partition| {
        let owner = partition.owner.and_then(|owner| catalog.node(owner));
        let (sealed_bytes, tiered_bytes) = sealed_sizes(catalog, partition);
        v1::Partition {
            set_aside_from: None,
            bookie_bytes: sealed_bytes + survey.open_bytes.get(&partition.number).copied().unwrap_or(0),
            tiered_bytes,
            partition: partition.number,
            owner: owner.map(|owner| owner.client_address.clone()).unwrap_or_default(),
            zone: owner.map(|owner| owner.zone.clone()).unwrap_or_default(),
            reader: String::new(),
            epoch: partition.epoch.0,
            start: partition.start.0,
            held_by: Vec::new(),
            holdup: survey.holdups.get(&partition.number).cloned(),
            end: survey.ends.get(&partition.number).copied(),
            messages: (survey.ends.get(&partition.number) == Some(&partition.start.0)).then_some(0),
            tiered_end: if catalog.store().url.is_empty() {
                partition.start.0
            } else {
                catalog.tiered_end(partition).0
            },
        }
    });
    let sum = |pick: fn(&Rate) -> f64| total_rate(survey.rates.values().map(pick));
    v1::Topic {
        partitions: partitions.collect(),
        messages_per_second: sum(|it| it.messages_per_second),
        bytes_per_second: sum(|it| it.bytes_per_second),
        ..outline_topic(topic)
    }
}

/// The size of a partition's sealed segments on bookies, as one copy, and in the object store.
pub(crate) fn sealed_sizes(catalog: &Catalog, partition: &Partition) -> (u64, u64) {
    let segments = catalog.log(partition.id, LogKind::Messages).chain(&partition.upkeep.set_aside);
    segments.fold((0, 0), |(on_bookies, tiered), segment| {
        let seal = catalog.as_on_bookies(segment).and_then(|it| it.seal);
        (on_bookies + seal.map_or(0, |seal| seal.size_bytes), tiered + segment.tiered_bytes())
    })
}
