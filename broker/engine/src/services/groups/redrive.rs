//! Returns a group's dead letters to their topic, in private entries that only this group reads.
//!
//! The group's own offset in the dead-letter topic says how far that has come. Each copy is stored under an id made from
//! its letter's place, so a redrive that is cut off and repeated within the window for ids returns nothing twice.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tidelog_metadata::{Catalog, Group, Topic};
use tidelog_proto::batch::{BatchBuilder, Compression};
use tidelog_proto::dead_letter::{is_of_subscription, origin_offset, origin_partition};
use tidelog_proto::routing::partition_for;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Message, Offset, Position, Release, Result, StoredMessage, TopicId};
use tokio::time::Instant;

use super::Groups;
use crate::access::{Caller, Need, Use, rules};
use crate::group_topics::sources;
use crate::returned::{Addressee, partition_now};

/// One call stops after this long, well before its caller gives up.
const WORK_TIME: Duration = Duration::from_secs(3);

impl Groups {
    /// Works on a redrive for a few seconds. The answer tells what is left, for the next call.
    pub async fn redrive(&self, caller: &Caller, request: v1::RedriveGroupRequest) -> Result<v1::RedriveGroupResponse> {
        caller.admit(rules::REDRIVE_GROUP.on(&request.group)).await?;
        let mut answer = v1::RedriveGroupResponse::default();
        self.redrive_some(caller, request, &mut answer).await.map_err(|error| failure(error, &answer))?;
        Ok(answer)
    }

    /// Redrives all letters, or all before the ends `until`, however long that takes. Returns how many that was.
    pub async fn redrive_all(
        &self,
        caller: &Caller,
        group: &str,
        until: Option<Vec<v1::PartitionOffset>>,
    ) -> Result<u64> {
        caller.admit(rules::REDRIVE_GROUP.on(group)).await?;
        let (mut answer, mut left) = (v1::RedriveGroupResponse::default(), until);
        while left.as_ref().is_none_or(|ends| !ends.is_empty()) {
            let request = v1::RedriveGroupRequest { group: group.to_owned(), until: left.unwrap_or_default() };
            self.redrive_some(caller, request, &mut answer).await.map_err(|error| failure(error, &answer))?;
            left = Some(std::mem::take(&mut answer.until));
        }
        Ok(answer.redriven)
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
                    // A subscription may have been given the same dead-letter topic.
                    let is_due = |_: &_, it: &StoredMessage| it.offset < until && !is_of_subscription(&it.message);
                    let (letters, reached) =
                        self.router.read_letters((&dead, number), (next, route.isolation), is_due).await?;
                    if reached == next {
                        next = until;
                        break;
                    }
                    self.return_letters(Addressee::Group(group.id), &topic, dead.id, &letters).await?;
                    (answer.redriven, next) = (answer.redriven + letters.len() as u64, reached.min(until));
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

    async fn return_letters(
        &self,
        group: Addressee,
        topic: &Arc<Topic>,
        dead: TopicId,
        letters: &[StoredMessage],
    ) -> Result<()> {
        let mut topic = topic.clone();
        loop {
            let (count, now, mut builders) =
                (topic.settings.partitions, self.router.now(), BTreeMap::<_, BatchBuilder>::new());
            let catalog = self.router.catalog();
            for letter in letters {
                let partition = partition_in(&catalog, &topic, &letter.message);
                builders.entry(partition).or_default().push(&group.wrap(dead, letter), now);
            }
            drop(catalog);
            let publishes = builders.into_iter().map(|(partition, builder)| {
                self.router.return_letters((&topic, partition), count, group, builder.finish(Compression::None, None))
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
                return Err(crate::routing::deleted(&topic.name));
            }
        }
    }
}

/// Where a letter returns to. Once retention has passed its first place, nothing tells any more whether its publisher
/// chose that, and its key decides.
fn partition_in(catalog: &Catalog, topic: &Topic, letter: &Message) -> u32 {
    let is_known = |number: &u32| {
        let partition = topic.partitions.get(*number as usize).and_then(|id| catalog.partition(*id));
        partition.is_some_and(|it| letter.key.is_none() || origin_offset(letter) >= Some(it.start))
    };
    let home = origin_partition(letter).filter(is_known).map(|home| partition_now(topic, letter, home));
    home.or_else(|| partition_for(letter, topic.settings.partitions)).unwrap_or_default()
}

fn failure(error: Error, so_far: &v1::RedriveGroupResponse) -> Error {
    if so_far.redriven > 0 { error.after_change() } else { error }
}

/// Fails if the group would read past what is returned to it.
fn check_returnable(catalog: &Catalog, group: &Group) -> Result<()> {
    let why = if catalog.has_kafka_members(group.id) {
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
