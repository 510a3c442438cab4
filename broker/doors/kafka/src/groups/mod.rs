//! Consumer groups by Kafka's classic protocol.
//!
//! One broker coordinates each group ([`coordinator`]). It runs the rounds of joining and syncing in memory
//! ([`classic`]), and records each result in the catalog, as a roster, before any member hears of it. So its successor
//! carries on without a rebalance, and a commit needs no coordinator at all: the metadata leader checks it against the
//! roster ([`offsets`]).

pub(super) mod admin;
mod classic;
pub(super) mod consumer;
pub(super) mod coordinator;
pub(super) mod membership;
pub(super) mod offsets;

use std::time::Duration;

use kafka_protocol::ResponseError;
use tidelog_broker_engine::access::rules::Rule;
use tidelog_broker_engine::access::{Need, Use};
use tidelog_proto::{Error, ErrorCode, MemberId, check_name};

use super::Door;
use super::refusal::{Refusal, Refused};

/// Long enough for an election.
const METADATA_PATIENCE: Duration = Duration::from_secs(2);

/// Kafka takes any text for a group's name. Here it is also part of URLs and of topics' names.
pub(super) fn check_group(name: &str) -> Refused<()> {
    check_name("group", name).map_err(|error| Refusal::new(ResponseError::InvalidGroupId, error))
}

/// Fails unless the caller may use a group so.
pub(super) fn require(door: &Door, purpose: Use, group: &str) -> Refused<()> {
    door.caller.require(Need::Group(purpose, group)).map_err(forbidden)
}

/// The same for a change, whose refusal is logged.
fn precheck(door: &Door, rule: Rule, group: &str) -> Refused<()> {
    door.caller.precheck(rule.on(group)).map_err(forbidden)
}

fn forbidden(error: Error) -> Refusal {
    Refusal::new(ResponseError::GroupAuthorizationFailed, error)
}

/// Clients are given ids as they are shown everywhere else. Any other text becomes one that no member has.
fn member_id(text: &str) -> MemberId {
    MemberId(u64::from_str_radix(text, 16).unwrap_or(0))
}

/// A call to metadata, given up before the heartbeats that wait behind it on its connection are missed.
async fn promptly<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    let late = |_| Error::outcome_unknown("the metadata service does not answer; try again");
    tokio::time::timeout(METADATA_PATIENCE, call).await.map_err(late)?
}

/// When metadata has not answered, a client is to try again, and to stay with its coordinator meanwhile.
fn unless_final(error: Error) -> Refusal {
    match error {
        error if error.code.is_transient() => Refusal::new(ResponseError::CoordinatorLoadInProgress, error),
        error => Refusal::naming(ErrorCode::MemberLost, ResponseError::UnknownMemberId)(error),
    }
}
