//! Reads requests about groups, and writes groups.

use serde::Serialize;
use utoipa::ToSchema;

use super::read::Json;
use super::values::position;
use super::write::unless_empty;
use crate::units::format_duration;
use crate::wire::v1;
use crate::{Error, Result, duration_from_wire};

/// The offset in `{"committed": 6}`.
pub fn parse_commit(body: &[u8]) -> Result<u64> {
    let missing = || Error::invalid(r#"name the next offset to read, as in {"committed": 6}"#);
    let [committed] = Json::document(body)?.ok_or_else(missing)?.fields(["committed"])?;
    committed.read(Json::count)?.ok_or_else(missing)
}

/// Where `group` is to go on.
pub fn parse_group_seek(group: String, body: &[u8]) -> Result<v1::SeekGroupRequest> {
    let missing = || Error::invalid(r#"say where the group is to go on, as in {"to": "earliest"}"#);
    let [to, topic, partitions, dry_run] =
        Json::document(body)?.ok_or_else(missing)?.fields(["to", "topic", "partitions", "dry_run"])?;
    let mut numbers = Vec::new();
    partitions.read(|list| list.one_or_many(|number| number.count().map(|number| numbers.push(number))))?;
    Ok(v1::SeekGroupRequest {
        group,
        to: Some(to.read(position)?.ok_or_else(missing)?.into()),
        topic: topic.read(Json::text)?.unwrap_or_default().into_owned(),
        partitions: numbers,
        dry_run: dry_run.read(Json::flag)?.unwrap_or_default(),
    })
}

/// Groups without their members and partitions.
pub fn groups(groups: &[v1::Group]) -> impl Serialize + '_ {
    std::collections::BTreeMap::from([("groups", groups.iter().map(outline).collect::<Vec<_>>())])
}

/// A group with its members and partitions.
pub fn group(group: &v1::Group) -> impl Serialize + '_ {
    let members = group.members.iter().map(|member| MemberJson {
        id: &member.id,
        instance: unless_empty(&member.instance),
        label: unless_empty(&member.label),
        coordinator: unless_empty(&member.coordinator),
        partitions: member.partitions,
    });
    GroupJson {
        outline: outline(group),
        lag: group.partitions.iter().map(|partition| partition.lag).sum(),
        missed: group.partitions.iter().map(|partition| partition.missed).sum(),
        dead_letters: group.dead_letters,
        members: members.collect(),
        partitions: group.partitions.iter().map(progress).collect(),
    }
}

/// How far a group has come in one partition.
pub fn group_partition(partition: &v1::GroupPartition) -> impl Serialize + '_ {
    progress(partition)
}

fn progress(partition: &v1::GroupPartition) -> PartitionJson<'_> {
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
    let moves = moves.iter().map(|v1::Move { topic, partition, from, to }| MoveJson {
        topic,
        partition: *partition,
        from: *from,
        to: *to,
    });
    std::collections::BTreeMap::from([("moves", moves.collect::<Vec<_>>())])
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
    missed: u64,
    dead_letters: u64,
    members: Vec<MemberJson<'a>>,
    partitions: Vec<PartitionJson<'a>>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Member)]
pub(super) struct MemberJson<'a> {
    id: &'a str,
    instance: Option<&'a str>,
    label: Option<&'a str>,
    coordinator: Option<&'a str>,
    partitions: u32,
}

#[derive(Serialize, ToSchema)]
#[schema(as = GroupPartition)]
pub(super) struct PartitionJson<'a> {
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

#[derive(Serialize, ToSchema)]
#[schema(as = Move)]
pub(super) struct MoveJson<'a> {
    topic: &'a str,
    partition: u32,
    from: Option<u64>,
    to: u64,
}
