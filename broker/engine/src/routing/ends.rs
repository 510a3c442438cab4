//! The ends of a topic's partitions, and what lies between readers and those ends. Only the owners know.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join_all;
use futures::{StreamExt, stream};
use tidelog_metadata::{Offsets, Topic};
use tidelog_proto::wire::batch::v1 as wire;
use tidelog_proto::{Error, LogKind, Offset, PartitionId, Result, TopicId};
use tokio::time::{Instant, timeout, timeout_at};

use super::Router;
use crate::partition::Reader;
use crate::timing;

const BACKLOGS_AT_ONCE: usize = 64;

impl Router {
    /// The ends by partition number, before any open transaction. One whose owner does not answer in time is left out.
    pub(crate) async fn ends(&self, topic: &Topic) -> BTreeMap<u32, Offset> {
        let ends = self.survey(topic, "", BTreeMap::new()).await.ends;
        ends.into_iter().map(|(number, end)| (number, Offset(end))).collect()
    }

    /// The end of all that each partition has confirmed, also behind an open transaction.
    pub(crate) async fn confirmed_ends(&self, topic: &Topic) -> Result<Offsets> {
        let found = self.survey(topic, "", BTreeMap::new()).await;
        let end = |(number, id): (u32, &PartitionId)| match found.unstable_ends.get(&number).or(found.ends.get(&number))
        {
            Some(end) => Ok((*id, Offset(*end))),
            None => Err(Error::unavailable(format!("the owner of partition {number} does not answer; try again"))),
        };
        (0..).zip(&topic.partitions).map(end).collect()
    }

    /// The ends, and the backlogs of a group's `readers`: offsets by partition number.
    pub(crate) async fn survey(
        &self,
        topic: &Topic,
        group: &str,
        readers: BTreeMap<u32, u64>,
    ) -> wire::GetEndsResponse {
        let mut found = wire::GetEndsResponse::default();

        let (question, deadline) = (
            wire::GetEndsRequest { topic_id: topic.id.0, readers, group: group.to_owned() },
            Instant::now() + timing::ASK_PATIENCE,
        );
        // A partition that is changing owners is missed by one round and found by the next.
        loop {
            let catalog = self.catalog();
            let records = topic.partitions.iter().filter_map(|id| catalog.partition(*id));
            let owners: BTreeSet<_> =
                records.filter(|record| !found.ends.contains_key(&record.number)).map(|record| record.owner).collect();
            let asked = owners.into_iter().filter_map(|owner| catalog.node(owner?)).map(|node| async {
                if node.id == self.id() {
                    self.survey_owned(&question).await
                } else {
                    self.survey_at(&node.address, question.clone()).await.unwrap_or_default()
                }
            });
            for answer in join_all(asked.collect::<Vec<_>>()).await {
                found.ends.extend(answer.ends);
                found.backlogs.extend(answer.backlogs);
                found.open_bytes.extend(answer.open_bytes);
                found.holdups.extend(answer.holdups);
                found.rates.extend(answer.rates);
                found.unstable_ends.extend(answer.unstable_ends);
            }
            let is_complete = found.ends.len() >= topic.partitions.len();
            if is_complete || catalog.topic(topic.id).is_none() || Instant::now() >= deadline {
                return found;
            }
            tokio::time::sleep(timing::ASK_PAUSE).await;
        }
    }

    /// Answers for those of a topic's partitions that this broker serves.
    pub(crate) async fn survey_owned(&self, question: &wire::GetEndsRequest) -> wire::GetEndsResponse {
        let (mut answer, mut behind) = (wire::GetEndsResponse::default(), Vec::new());
        let metadata = self.metadata();
        drop(timeout(timing::ENDS_CHECK_PATIENCE, metadata.sync()).await);

        let (catalog, deadline) = (metadata.catalog(), Instant::now() + timing::ASK_PATIENCE / 2);
        let group = Reader::of_group(&question.group);
        let ids = catalog.topic(TopicId(question.topic_id)).map_or(&[][..], |topic| &topic.partitions);
        for (number, id) in (0..).zip(ids) {
            let Some(record) = catalog.partition(*id).filter(|record| record.owner == Some(self.id())) else {
                continue;
            };
            // A sealed log ends where the catalog says, so its partition may stay asleep.
            let sealed_end = (!catalog.is_open(*id, LogKind::Messages) && catalog.is_stable(record))
                .then(|| catalog.sealed_end(record).0);
            if let Some(end) = sealed_end.filter(|end| question.readers.get(&number).is_none_or(|reader| reader >= end))
            {
                answer.ends.insert(number, end);
            } else if let Some(owned) = self.owned(record)
                && let Ok(Ok(end)) = timeout_at(deadline, owned.stable_end()).await
            {
                answer.ends.insert(number, end.max(record.start).0);
                answer.holdups.extend(owned.holdup().map(|holdup| (number, holdup)));
                answer.open_bytes.insert(number, owned.open_bytes(&catalog));
                answer.rates.insert(number, owned.rate());
                answer.unstable_ends.extend(owned.confirmed_end().filter(|it| *it > end).map(|it| (number, it.0)));
                let reader = question.readers.get(&number).copied().filter(|reader| *reader < end.0);
                behind.extend(
                    reader.map(|reader| async move { (number, owned.backlog_for(Offset(reader), Some(group)).await) }),
                );
            }
        }
        let mut backlogs = stream::iter(behind).buffer_unordered(BACKLOGS_AT_ONCE);
        while let Ok(Some((number, backlog))) = timeout_at(deadline, backlogs.next()).await {
            if let Ok(Some((since, later_bytes))) = backlog {
                answer.backlogs.insert(number, wire::Backlog { since: since.0, later_bytes });
            }
        }
        answer
    }

    async fn survey_at(&self, address: &str, question: wire::GetEndsRequest) -> Option<wire::GetEndsResponse> {
        let mut owner = self.0.channels.client(address).ok()?;
        Some(timeout(timing::ASK_PATIENCE, owner.get_ends(question)).await.ok()?.ok()?.into_inner())
    }
}
