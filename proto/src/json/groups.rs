//! Reads requests about groups, and writes groups.

use std::time::Duration;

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
    let [to, topic, partitions, dry_run, moves] =
        Json::document(body)?.ok_or_else(missing)?.fields(["to", "topic", "partitions", "dry_run", "moves"])?;
    let request = v1::SeekGroupRequest {
        group,
        to: to.read(position)?.map(Into::into),
        topic: topic.read(Json::text)?.unwrap_or_default().into_owned(),
        partitions: partitions.read(|list| each(list, Json::count))?.unwrap_or_default(),
        dry_run: dry_run.read(Json::flag)?.unwrap_or_default(),
        moves: moves.read(|list| each(list, read_move))?.unwrap_or_default(),
    };
    if request.to.is_none() && request.moves.is_empty() { Err(missing()) } else { Ok(request) }
}

/// One of the moves that a dry run has answered with.
fn read_move(shown: Json<'_>) -> Result<v1::Move> {
    let [topic, partition, from, to, ..] = shown.fields(["topic", "partition", "from", "to", "skipped", "repeated"])?;
    let missing = || Error::invalid("a move has a `topic`, a `partition` and a `to`");
    Ok(v1::Move {
        topic: topic.read(Json::text)?.ok_or_else(missing)?.into_owned(),
        partition: partition.read(Json::count)?.ok_or_else(missing)?,
        from: from.read(Json::count)?,
        to: to.read(Json::count)?.ok_or_else(missing)?,
        ..v1::Move::default()
    })
}

/// Up to where a group's dead letters are to be redriven. `None` stands for all of them.
pub fn parse_group_redrive(body: &[u8]) -> Result<Option<Vec<v1::PartitionOffset>>> {
    let Some(document) = Json::document(body)? else { return Ok(None) };
    let [until] = document.fields(["until"])?;
    let read_end = |end: Json<'_>| {
        let [topic, partition, offset] = end.fields(["topic", "partition", "offset"])?;
        let missing = || Error::invalid("an end has a `topic`, a `partition` and an `offset`");
        Ok(v1::PartitionOffset {
            topic: topic.read(Json::text)?.ok_or_else(missing)?.into_owned(),
            partition: partition.read(Json::count)?.ok_or_else(missing)?,
            offset: offset.read(Json::count)?.ok_or_else(missing)?,
        })
    };
    until.read(|list| each(list, read_end))
}

fn each<'a, T>(list: Json<'a>, read: impl Fn(Json<'a>) -> Result<T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    list.one_or_many(|element| read(element).map(|element| all.push(element)))?;
    Ok(all)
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
    let ends = group.dead_letter_ends.iter().map(|end| EndJson {
        topic: &end.topic,
        partition: end.partition,
        offset: end.offset,
    });
    GroupJson {
        outline: outline(group),
        lag: group.partitions.iter().map(|partition| partition.lag).sum(),
        missed: group.partitions.iter().map(|partition| partition.missed).sum(),
        lag_seconds: lag_time(&group.partitions).map(|time| time.as_secs_f64()),
        dead_letters: (!group.dead_letters_unknown).then_some(group.dead_letters),
        dead_letter_ends: ends.collect(),
        members: members.collect(),
        partitions: group.partitions.iter().map(progress).collect(),
    }
}

/// How long ago the oldest message was stored that a group has not read in `partitions`, if that is known of them all.
pub fn lag_time(partitions: &[v1::GroupPartition]) -> Option<Duration> {
    let mut times = partitions.iter().map(|partition| duration_from_wire("", partition.lag_time?).ok());
    times.try_fold(Duration::ZERO, |longest, time| Some(longest.max(time?)))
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
    let moves = moves.iter().map(|v1::Move { topic, partition, from, to, skipped, repeated }| MoveJson {
        topic,
        partition: *partition,
        from: *from,
        to: *to,
        skipped: *skipped,
        repeated: *repeated,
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
    lag_seconds: Option<f64>,
    missed: u64,
    dead_letters: Option<u64>,
    /// As a redrive's `until`, it redrives the letters that were counted and no later ones.
    dead_letter_ends: Vec<EndJson<'a>>,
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
    skipped: Option<u64>,
    repeated: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = PartitionOffset)]
pub(super) struct EndJson<'a> {
    topic: &'a str,
    partition: u32,
    offset: u64,
}
