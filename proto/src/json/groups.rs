//! Writes groups.

use std::time::Duration;

use serde::Serialize;
use utoipa::ToSchema;

use super::write::unless_empty;
use crate::duration_from_wire;
use crate::units::format_duration;
use crate::wire::v1;

/// Groups without their members and partitions.
pub fn groups(groups: &[v1::Group]) -> impl Serialize + '_ {
    std::collections::BTreeMap::from([("groups", groups.iter().map(outline).collect::<Vec<_>>())])
}

/// A group with its members and partitions.
pub fn group(group: &v1::Group) -> impl Serialize + '_ {
    GroupJson {
        outline: outline(group),
        lag: group.partitions.iter().map(|partition| partition.lag).sum(),
        missed: group.partitions.iter().map(|partition| partition.missed).sum(),
        lag_seconds: lag_time(&group.partitions).map(|time| time.as_secs_f64()),
        dead_letters: (!group.dead_letters_unknown).then_some(group.dead_letters),
        dead_letter_ends: &group.dead_letter_ends,
        members: &group.members,
        partitions: group.partitions.iter().map(group_partition).collect(),
    }
}

/// How long ago the oldest message was stored that a group has not read in `partitions`, if that is known of them all.
pub fn lag_time(partitions: &[v1::GroupPartition]) -> Option<Duration> {
    let mut times = partitions.iter().map(|partition| duration_from_wire("", partition.lag_time?).ok());
    times.try_fold(Duration::ZERO, |longest, time| Some(longest.max(time?)))
}

/// How far a group has come in one partition.
pub fn group_partition(partition: &v1::GroupPartition) -> PartitionJson<'_> {
    let duration = |wire: Option<_>| duration_from_wire("", wire?).ok();
    PartitionJson {
        topic: &partition.topic,
        partition: partition.partition,
        committed: (!partition.uncommitted).then_some(partition.committed),
        end: partition.end,
        lag: partition.lag,
        lag_seconds: duration(partition.lag_time).map(|time| time.as_secs_f64()),
        time_left: duration(partition.time_left).map(format_duration),
        missed: partition.missed,
        member: unless_empty(&partition.member),
        waits_for_growth: partition.waits_for_growth,
    }
}

/// What a seek has changed, or would.
pub fn moves(moves: &[v1::Move]) -> impl Serialize + '_ {
    std::collections::BTreeMap::from([("moves", moves)])
}

fn outline(group: &v1::Group) -> OutlineJson<'_> {
    OutlineJson {
        name: &group.name,
        topics: &group.topics,
        member_count: group.member_count,
        rebalancing: group.rebalancing,
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = GroupOutline)]
pub(super) struct OutlineJson<'a> {
    name: &'a str,
    topics: &'a [String],
    member_count: u32,
    rebalancing: bool,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Group)]
pub(super) struct GroupJson<'a> {
    #[serde(flatten)]
    outline: OutlineJson<'a>,
    lag: Option<u64>,
    lag_seconds: Option<f64>,
    missed: u64,
    dead_letters: Option<u64>,
    /// As a redrive's `until`, it redrives the letters that were counted and no later ones.
    dead_letter_ends: &'a [v1::PartitionOffset],
    members: &'a [v1::GroupMember],
    partitions: Vec<PartitionJson<'a>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = GroupPartition)]
pub struct PartitionJson<'a> {
    topic: &'a str,
    partition: u32,
    committed: Option<u64>,
    end: Option<u64>,
    lag: Option<u64>,
    lag_seconds: Option<f64>,
    time_left: Option<String>,
    missed: u64,
    member: Option<&'a str>,
    waits_for_growth: bool,
}
