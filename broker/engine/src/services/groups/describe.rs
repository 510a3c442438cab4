//! Describes groups: members from the catalog, and lag from the partitions' owners.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::{StreamExt, stream};
use tidelog_metadata::{Catalog, Group, GroupMember, Partition, Topic};
use tidelog_proto::wire::batch::v1::{Backlog, GetEndsResponse};
use tidelog_proto::wire::v1;
use tidelog_proto::{
    Error, ErrorCode, MemberId, Offset, PartitionId, Result, Timestamp, TopicSettings, duration_to_wire,
};

use super::Groups;
use crate::access::{Caller, rules};
use crate::group_topics::{sources, topics_read};
use crate::partition::Reader;
use crate::routing::Router;

const TOPICS_AT_ONCE: usize = 16;

impl Groups {
    /// Up to `most` groups whose names come after `after`, without members and partitions, and whether there are more.
    pub async fn list(&self, caller: &Caller, after: String, most: usize) -> (Vec<v1::Group>, bool) {
        let (catalog, caller) = (self.router.latest_catalog().await, caller.clone());
        let listing = move || {
            let rest = catalog.groups().skip_while(|group| group.name <= after);
            let mut rest = rest.filter(|group| caller.may(rules::SEE_GROUP.on(&group.name)));
            (rest.by_ref().take(most).map(|group| outline(&catalog, group)).collect(), rest.next().is_some())
        };
        self.router.env().compute(listing).await
    }

    /// A group, with its partitions in `only_topic`, or in all topics if that is empty.
    pub async fn describe(&self, caller: &Caller, name: &str, only_topic: &str) -> Result<v1::Group> {
        caller.admit(rules::SEE_GROUP.on(name)).await?;
        let (group, catalog) = self.named(name).await?;
        // This broker may only now have learnt which topics the group reads.
        caller.require(rules::SEE_GROUP.on(name))?;
        Ok(self.describe_in(&catalog, &group, only_topic).await)
    }

    /// Where a group is in one partition in which it has committed.
    pub async fn offset(
        &self,
        caller: &Caller,
        group: &str,
        topic: &str,
        partition: u32,
    ) -> Result<v1::GroupPartition> {
        caller.require(rules::SEE_TOPIC.on(topic))?;
        caller.require(rules::SEE_GROUP.on(group))?;
        self.router.topic_with(topic, [partition]).await?;
        let mut described = self.describe(caller, group, topic).await?.partitions.into_iter();
        let none = || format!("group {group:?} has no offset in partition {partition} of {topic:?}");
        described
            .find(|it| it.partition == partition && !it.uncommitted)
            .ok_or_else(|| Error::new(ErrorCode::NotFound, none()))
    }

    /// A group as `catalog` has it.
    pub(crate) async fn describe_in(&self, catalog: &Catalog, group: &Group, only_topic: &str) -> v1::Group {
        let mut described = outline(catalog, group);
        described.members = catalog.members_of(group.id).map(|member| describe_member(catalog, member)).collect();
        let holders =
            catalog.members_of(group.id).flat_map(|member| member.held().map(|id| (id, member.key.1))).collect();
        let progress = Progress { catalog, group, holders };

        let read = if only_topic.is_empty() { described.topics.clone() } else { vec![only_topic.to_owned()] };
        let topics = read.iter().filter_map(|name| catalog.topic_named(name));
        let topics = topics.map(|topic| progress.in_topic(&self.router, topic, described.topics.contains(&topic.name)));
        described.partitions = stream::iter(topics.collect::<Vec<_>>()).buffered(TOPICS_AT_ONCE).concat().await;

        for (_, dead) in sources(catalog, group) {
            let ends = self.router.ends(&dead).await;
            let waiting = ends.iter().filter_map(|(number, end)| {
                let partition = catalog.partition(*dead.partitions.get(*number as usize)?)?;
                Some((
                    *number,
                    catalog.committed(group.id, partition.id).unwrap_or_default().max(partition.start)..*end,
                ))
            });
            let waiting: Vec<_> = waiting.collect();
            let counts = self.router.count_messages(&dead, Reader::ANYONE, &waiting).await;
            described.dead_letters_unknown |= counts.iter().flatten().count() < dead.partitions.len();
            for ((partition, offsets), count) in
                waiting.into_iter().zip(counts).filter_map(|(at, count)| Some((at, count?)))
            {
                described.dead_letters += count;
                described.dead_letter_ends.push(v1::PartitionOffset {
                    topic: dead.name.clone(),
                    partition,
                    offset: offsets.end.0,
                });
            }
        }
        described
    }
}

fn outline(catalog: &Catalog, group: &Group) -> v1::Group {
    v1::Group {
        name: group.name.clone(),
        topics: topics_read(catalog, group).into_iter().map(str::to_owned).collect(),
        member_count: catalog.members_of(group.id).count() as u32,
        rebalancing: catalog.members_of(group.id).any(|member| !member.revoked.is_empty())
            || catalog.roster(group.id).is_some_and(|roster| roster.is_rebalancing),
        ..v1::Group::default()
    }
}

fn describe_member(catalog: &Catalog, member: &GroupMember) -> v1::GroupMember {
    let broker = member.attachment.and_then(|attachment| catalog.node(attachment.broker)).filter(|broker| broker.up);
    v1::GroupMember {
        id: member.key.1.to_string(),
        instance: member.terms.instance.clone(),
        label: member.terms.label.clone(),
        coordinator: broker.map(|broker| broker.client_address.clone()).unwrap_or_default(),
        partitions: member.held().count() as u32,
    }
}

struct Progress<'a> {
    catalog: &'a Catalog,
    group: &'a Group,
    holders: BTreeMap<PartitionId, MemberId>,
}

impl Progress<'_> {
    /// If the group `reads` the topic, it has all before it in a partition in which it has no offset.
    async fn in_topic(&self, router: &Router, topic: &Topic, reads: bool) -> Vec<v1::GroupPartition> {
        let with_offset = |id: &PartitionId| {
            let partition = self.catalog.partition(*id)?;
            Some((partition, self.catalog.committed(self.group.id, *id).or(reads.then_some(partition.start))?))
        };
        let partitions: Vec<_> = topic.partitions.iter().filter_map(with_offset).collect();
        let readers =
            partitions.iter().map(|(partition, committed)| (partition.number, partition.start.max(*committed).0));
        let (survey, now) = (router.survey(topic, &self.group.name, readers.collect()).await, router.now());
        let spans = partitions.iter().flat_map(|&(&Partition { number, start, .. }, committed)| {
            let end = survey.ends.get(&number).copied();
            // An owner that has not told its end is not waited for a second time.
            let [start, end] = end.map_or([committed; 2], |end| [start, Offset(end)]);
            [(number, committed..start), (number, committed.max(start)..end)]
        });
        let counts = router.count_messages(topic, Reader::of_group(&self.group.name), &spans.collect::<Vec<_>>()).await;
        let counted = partitions.into_iter().zip(counts.as_chunks().0);
        counted.map(|(reached, counts)| self.in_partition(topic, reached, *counts, &survey, now)).collect()
    }

    fn in_partition(
        &self,
        topic: &Topic,
        (partition, committed): (&Partition, Offset),
        counts: [Option<u64>; 2],
        survey: &GetEndsResponse,
        now: Timestamp,
    ) -> v1::GroupPartition {
        let Partition { id, number, start, .. } = *partition;
        let end = survey.ends.get(&number).copied();
        let [missed, lag] = counts.map(|count| end.and(count));
        let backlog = survey.backlogs.get(&number).filter(|_| lag != Some(0));
        let lag_time = backlog.map(|backlog| now.since(Timestamp(backlog.since)));
        let limit = || self.catalog.growth_limit(Some(self.group.id), topic, number, committed + 1);
        v1::GroupPartition {
            topic: topic.name.clone(),
            partition: number,
            committed: committed.0,
            end,
            lag,
            lag_time: lag_time.or((lag == Some(0)).then_some(Duration::ZERO)).map(duration_to_wire),
            time_left: backlog.and_then(|backlog| time_left(&topic.settings, backlog, now)).map(duration_to_wire),
            missed: missed.unwrap_or_else(|| partition.count_messages(committed..start)),
            member: self.holders.get(&id).map(ToString::to_string).unwrap_or_default(),
            waits_for_growth: lag > Some(0) && !self.catalog.has_kafka_members(self.group.id) && limit().is_some(),
            uncommitted: self.catalog.committed(self.group.id, id).is_none(),
        }
    }
}

/// A segment goes by size once those after it are as large as the limit. They are taken to grow as they have so far.
fn time_left(settings: &TopicSettings, backlog: &Backlog, now: Timestamp) -> Option<Duration> {
    let age = now.since(Timestamp(backlog.since));
    let by_age = settings.age_limit().map(|limit| limit.saturating_sub(age));
    let by_size = settings.size_limit().and_then(|limit| {
        let share_left = limit.saturating_sub(backlog.later_bytes) as f64 / backlog.later_bytes as f64;
        Duration::try_from_secs_f64(age.as_secs_f64() * share_left).ok()
    });
    [by_age, by_size].into_iter().flatten().min().map(|left| Duration::from_secs(left.as_secs()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_is_the_sooner_of_what_age_and_size_allow() {
        let left = |retention, retention_bytes, later_bytes| {
            let settings =
                TopicSettings { retention: Duration::from_secs(retention), retention_bytes, ..Default::default() };
            time_left(&settings, &Backlog { since: 0, later_bytes }, Timestamp(10_000)).map(|left| left.as_secs())
        };
        assert_eq!([left(60, 0, 250), left(60, 1000, 250), left(5, 0, 0)], [Some(50), Some(30), Some(0)]);
        assert_eq!([left(0, 0, 250), left(0, 1000, 0), left(0, 1000, 2000)], [None, None, Some(0)]);
    }
}
