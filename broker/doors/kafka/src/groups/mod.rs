//! Consumer groups, by both of Kafka's protocols. One broker coordinates each group.
//!
//! Under the classic protocol its [`coordinator`] runs the rounds of joining and syncing in memory ([`classic`]), and records
//! each result in the catalog, as a roster, before any member hears of it. Under the consumer protocol the members are
//! [`assigned`] their partitions by the metadata leader, as native ones are. Either way the coordinator's successor carries on
//! without a rebalance, and [`commits`] need no coordinator at all: the metadata leader checks them.
//!
//! A [`share`] group has a coordinator too, and little else in common with those.

pub(super) mod admin;
pub(super) mod assigned;
mod classic;
pub(super) mod commits;
pub(super) mod consumer;
pub(super) mod coordinator;
pub(super) mod membership;
pub(super) mod offsets;
pub(super) mod share;

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError;
use kafka_protocol::protocol::StrBytes;
use tidelog_broker_engine::access::rules::Rule;
use tidelog_broker_engine::access::{Need, Use};
use tidelog_metadata::Catalog;
use tidelog_proto::{Error, ErrorCode, GroupId, MemberId, Release, check_group_name, limits};
use twox_hash::XxHash3_128;

use super::refusal::{Refusal, Refused};
use super::{Door, text};

/// Long enough for an election.
const METADATA_PATIENCE: Duration = Duration::from_secs(2);

fn check_group(name: &str) -> Refused<()> {
    check_group_name(name).map_err(|error| Refusal::new(ResponseError::InvalidGroupId, error))
}

/// Fails unless the caller may use a group so.
pub(super) fn require(door: &Door, purpose: Use, group: &str) -> Refused<()> {
    door.caller.require(Need::Group(purpose, group)).map_err(forbidden)
}

/// The same for a change, whose refusal is logged.
pub(super) fn precheck(door: &Door, rule: Rule, group: &str) -> Refused<()> {
    door.caller.precheck(rule.on(group)).map_err(forbidden)
}

fn forbidden(error: Error) -> Refusal {
    Refusal::new(ResponseError::GroupAuthorizationFailed, error)
}

/// A classic member's id ends in the one that is shown everywhere else. Under the consumer protocol it picks any text.
fn member_id(text: &str) -> MemberId {
    let given = text.rsplit('-').next().filter(|end| end.len() == 16).and_then(|end| u64::from_str_radix(end, 16).ok());
    MemberId(
        given
            .unwrap_or_else(|| if text.is_empty() { 0 } else { (XxHash3_128::oneshot(text.as_bytes()) as u64).max(1) }),
    )
}

/// A classic member's id. Assignors sort members by it, and applications order theirs by their client ids.
fn classic_id(catalog: &Catalog, client: &str, id: MemberId) -> StrBytes {
    // A broker of the first release knows only the bare form.
    if catalog.format() < Release::FORMAT_2 { text(id) } else { text(format_args!("{client}-{id}")) }
}

/// Kafka's tools tell groups apart by name alone, so a consumer group is not begun under that of a share group.
fn is_only_shared(catalog: &Catalog, name: &str) -> bool {
    catalog.has_share_group(name) && catalog.group_named(name).is_none()
}

/// Such a group takes no Kafka member, by either protocol.
fn has_native_members(catalog: &Catalog, group: GroupId) -> bool {
    !catalog.has_kafka_members(group) && catalog.members_of(group).next().is_some()
}

/// How long a member may take to give partitions up.
fn rebalance_timeout(asked: Duration) -> Duration {
    asked.clamp(*limits::PROCESSING_TIMEOUT.start(), *limits::PROCESSING_TIMEOUT.end())
}

/// Whether a text from a member may be kept, and shown to people.
fn is_label(text: &str) -> bool {
    text.len() <= limits::LABEL_BYTES && !text.contains(char::is_control)
}

/// A call to metadata, given up before the heartbeats that wait behind it on its connection are missed.
async fn promptly<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::outcome_unknown("the metadata service does not answer; try again");
    tokio::time::timeout(METADATA_PATIENCE, call).await.map_err(late)?
}

/// A coordinator's client knows no error for a partition that metadata cannot tell about now.
pub(super) fn unless_undecided(refusal: Refusal) -> Refusal {
    match refusal.error {
        ResponseError::LeaderNotAvailable => Refusal { error: ResponseError::CoordinatorLoadInProgress, ..refusal },
        _ => refusal,
    }
}

/// The last catalog seen, if by that this broker is to serve the group, and the cluster has the second format.
fn coordinated_once_upgraded(door: &Door, group: &str, why_not_yet: &'static str) -> Refused<Arc<Catalog>> {
    let catalog = door.services.catalogs.current();
    if !door.coordinates(&catalog, group) {
        return Err(Refusal::new(ResponseError::NotCoordinator, "another broker coordinates the group"));
    }
    if catalog.format() < Release::FORMAT_2 {
        return Err(Refusal::new(ResponseError::CoordinatorLoadInProgress, why_not_yet));
    }
    Ok(catalog)
}

/// When metadata has not answered, a client is to try again, and to stay with its coordinator meanwhile.
fn unless_final(error: Error) -> Refusal {
    match error {
        error if error.code.is_transient() => Refusal::new(ResponseError::CoordinatorLoadInProgress, error),
        error => Refusal::naming(ErrorCode::MemberLost, ResponseError::UnknownMemberId)(error),
    }
}
