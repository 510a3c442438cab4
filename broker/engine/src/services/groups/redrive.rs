//! Returns a group's dead letters to their topic, in private entries that only this group reads.
//!
//! The group's own offset in the dead-letter topic says how far that has come. Each copy is stored under an id made from
//! its letter's place, so a redrive that is cut off and repeated within the window for ids returns nothing twice.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::{Catalog, Group, Topic};
use tidelog_proto::batch::{BatchBuilder, Compression};
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::v1;
use tidelog_proto::{
    Error, ErrorCode, FetchLimits, GroupId, Offset, Position, Release, Result, StoredBatch, StoredMessage, TopicId,
    dead_letter,
};
use tokio::time::Instant;

use super::Groups;
use crate::access::{Caller, Need, Use, rules};
use crate::group_topics::sources;
use crate::returned;

/// One call stops after this long, well before its caller gives up.
const WORK_TIME: Duration = Duration::from_secs(3);

const READ: FetchLimits = FetchLimits { max_messages: 1_000, max_bytes: 1 << 20, wait: Duration::ZERO };

impl Groups {
    /// Works on a redrive for a few seconds. The answer tells what is left, for the next call.
    pub async fn redrive(&self, caller: &Caller, request: v1::RedriveGroupRequest) -> Result<v1::RedriveGroupResponse> {
        caller.admit(rules::REDRIVE_GROUP.on(&request.group)).await?;
        self.redrive_step(caller, request).await
    }

    /// Redrives all letters, or all before the ends `until`, however long that takes. Returns how many that was.
    pub async fn redrive_all(
        &self,
        caller: &Caller,
        group: &str,
        until: Option<Vec<v1::PartitionOffset>>,
    ) -> Result<u64> {
        caller.admit(rules::REDRIVE_GROUP.on(group)).await?;
        let (mut redriven, mut left) = (0, until);
        while left.as_ref().is_none_or(|ends| !ends.is_empty()) {
            let request = v1::RedriveGroupRequest { group: group.to_owned(), until: left.unwrap_or_default() };
            let step = self.redrive_step(caller, request).await;
            let step = step.map_err(|error| if redriven > 0 { error.after_change() } else { error })?;
            (redriven, left) = (redriven + step.redriven, Some(step.until));
        }
        Ok(redriven)
    }

    async fn redrive_step(
        &self,
        caller: &Caller,
        request: v1::RedriveGroupRequest,
    ) -> Result<v1::RedriveGroupResponse> {
        let mut answer = v1::RedriveGroupResponse::default();
        match self.redrive_some(caller, request, &mut answer).await {
            Ok(()) => Ok(answer),
            Err(error) if answer.redriven > 0 => Err(error.after_change()),
            Err(error) => Err(error),
        }
    }

    async fn redrive_some(
        &self,
        caller: &Caller,
        request: v1::RedriveGroupRequest,
        answer: &mut v1::RedriveGroupResponse,
    ) -> Result<()> {
        let (group, catalog) = self.named(&request.group).await?;
        let given: BTreeMap<_, _> =
            request.until.iter().map(|at| ((at.topic.as_str(), at.partition), at.offset)).collect();
        let stop_at = Instant::now() + WORK_TIME;
        let sources = sources(&catalog, &group);
        // Only its name makes a topic the group's, and anyone can choose the name of a group.
        sources
            .iter()
            .try_for_each(|(_, dead)| caller.require_for("redrive group", Need::Topic(Use::Read, &dead.name)))?;
        check_returnable(&catalog, &group)?;
        check_ends(&group, &sources, &request.until)?;
        for (topic, dead) in sources {
            for (number, id) in (0..).zip(&dead.partitions) {
                let route = self.router.route_to(&dead, number).await?;
                let until = match given.get(&(dead.name.as_str(), number)) {
                    Some(until) => Offset(*until),
                    None if given.is_empty() => self.router.locate(&route, Position::Latest).await?,
                    None => continue,
                };
                let start = catalog.partition(*id).map(|partition| partition.start).unwrap_or_default();
                let mut next = catalog.committed(group.id, *id).unwrap_or_default().max(start);
                while next < until && Instant::now() < stop_at {
                    let fetched = self.router.fetch(&route, Position::Offset(next), READ).await?;
                    if fetched.next_offset() == next {
                        next = until;
                        break;
                    }
                    for batch in &fetched.batches {
                        answer.redriven +=
                            self.return_batch(group.id, &topic, (&dead, number), batch, next..until).await?;
                    }
                    next = fetched.next_offset().min(until);
                    self.set(&group.name, [(*id, next)].into()).await?;
                }
                if next < until {
                    answer.until.push(v1::PartitionOffset {
                        topic: dead.name.clone(),
                        partition: number,
                        offset: until.0,
                    });
                }
            }
        }
        Ok(())
    }

    /// Returns how many of the group's letters in the batch lie within `offsets`.
    async fn return_batch(
        &self,
        group: GroupId,
        topic: &Arc<Topic>,
        (dead, partition): (&Topic, u32),
        batch: &StoredBatch,
        offsets: Range<Offset>,
    ) -> Result<u64> {
        let (mut count, mut letters, mut size_bytes) = (0, Vec::new(), 0);
        for letter in batch.messages(partition, offsets.start)? {
            let letter = letter?;
            if letter.offset >= offsets.end {
                break;
            }
            // A subscription may have been given the same dead-letter topic.
            if dead_letter::is_of_subscription(&letter.message) {
                continue;
            }
            (count, size_bytes) = (count + 1, size_bytes + letter.message.size_bytes());
            letters.push(letter);
            if size_bytes >= READ.max_bytes || letters.len() >= READ.max_messages {
                self.return_letters(group, topic, dead.id, &letters).await?;
                (letters, size_bytes) = (Vec::new(), 0);
            }
        }
        self.return_letters(group, topic, dead.id, &letters).await.map(|()| count)
    }

    async fn return_letters(
        &self,
        group: GroupId,
        topic: &Arc<Topic>,
        dead: TopicId,
        letters: &[StoredMessage],
    ) -> Result<()> {
        let mut topic = topic.clone();
        loop {
            let (count, now, mut builders) =
                (topic.settings.partitions, self.router.now(), BTreeMap::<_, BatchBuilder>::new());
            for letter in letters {
                let message = returned::wrap(group, dead, letter);
                // A key finds its present partition. Without one, the message goes back to where it was.
                let origin =
                    dead_letter::origin_partition(&letter.message).filter(|at| *at < count && message.key.is_none());
                let partition = origin.or_else(|| partition_for(&message, count)).unwrap_or_default();
                builders.entry(partition).or_default().push(&message, now);
            }
            let routed = &topic;
            let publishes = builders.into_iter().map(|(partition, builder)| async move {
                let (mut route, batch) =
                    (self.router.route_to(routed, partition).await?, builder.finish(Compression::None, None));
                route.routed_by = count;
                self.router.publish_letters(&route.returning(), batch, None).await
            });
            let (stored, failed): (Vec<_>, Vec<_>) =
                join_all(publishes.collect::<Vec<_>>()).await.into_iter().partition(Result::is_ok);
            match failed.into_iter().filter_map(Result::err).min_by_key(|error| error.code == ErrorCode::TopicGrew) {
                None => return Ok(()),
                Some(error) if error.code == ErrorCode::TopicGrew => {}
                Some(error) => return Err(if stored.is_empty() { error } else { error.after_change() }),
            }
            let id = topic.id;
            topic = self.router.topic_that(&topic.name, |now| now.settings.partitions > count).await?;
            if topic.id != id {
                return Err(Error::new(ErrorCode::TopicNotFound, format!("topic {:?} has been deleted", topic.name)));
            }
        }
    }
}

/// Fails if the group would read past what is returned to it.
fn check_returnable(catalog: &Catalog, group: &Group) -> Result<()> {
    let why = if catalog.roster(group.id).is_some() {
        "the group has Kafka members, whose fetches name no group, so nothing can be returned to them alone; \
         read its dead-letter topic, or publish those messages again for all readers"
    } else if catalog.format() < Release::FORMAT_2 {
        "a redrive has to wait until every node of the cluster has been upgraded"
    } else {
        return Ok(());
    };
    Err(Error::new(ErrorCode::Conflict, why))
}

fn check_ends(group: &Group, sources: &[(Arc<Topic>, Arc<Topic>)], ends: &[v1::PartitionOffset]) -> Result<()> {
    let is_known = |end: &&v1::PartitionOffset| {
        sources.iter().any(|(_, dead)| dead.name == end.topic && end.partition < dead.settings.partitions)
    };
    ends.iter().find(|end| !is_known(end)).map_or(Ok(()), |v1::PartitionOffset { topic, partition, .. }| {
        let (topic, group) = (tidelog_proto::units::quoted(topic), &group.name);
        Err(Error::invalid(format!("`until`: partition {partition} of {topic} has no dead letters of group {group:?}")))
    })
}
