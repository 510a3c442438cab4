//! Share groups (KIP-932), as a translation onto subscriptions.
//!
//! The queues decide who gets which message, so every member is assigned every partition, and there is never a rebalance.
//! The coordinator only keeps a list of [`members`]. A member has a [`session`] at each leader, in which it sends a [`fetch`]
//! for messages and its [`acks`].

mod acks;
pub(crate) mod admin;
mod encoding;
mod fetch;
mod heartbeat;
mod members;
pub(crate) mod offsets;
mod session;

use std::sync::Arc;

use kafka_protocol::ResponseError;
use tidelog_broker_engine::access::Use;
use tidelog_metadata::Catalog;
use tidelog_proto::{Error, ErrorCode};
use uuid::Uuid;

pub(crate) use self::acks::acknowledge;
pub(crate) use self::fetch::fetch;
pub(crate) use self::heartbeat::heartbeat;
pub(crate) use self::members::Members;
pub(crate) use self::session::{Opener, Sessions};
use super::{forbidden, unless_final};
use crate::Door;
use crate::refusal::{Refusal, Refused};

/// A partition as requests name it.
type Place = (Uuid, i32);

/// Fails unless the caller may use a group so, and every topic that it reads.
pub(crate) fn require(door: &Door, purpose: Use, group: &str) -> Refused<()> {
    door.services.share_groups.require(&door.caller, purpose, group).map_err(forbidden)
}

fn coordinated(door: &Door, group: &str) -> Refused<Arc<Catalog>> {
    super::coordinated_once_upgraded(
        door,
        group,
        "share groups have to wait until every node of the cluster has been upgraded",
    )
}

/// Fails if the name is that of a consumer group.
fn check_kind(catalog: &Catalog, group: &str) -> Refused<()> {
    if catalog.group_named(group).is_some() && !catalog.has_share_group(group) {
        return Err(Refusal::new(ResponseError::GroupIdNotFound, "that is a consumer group; name another"));
    }
    Ok(())
}

/// What has been deleted under a request is not looked for by the next one.
fn unless_overtaken(error: Error) -> Refusal {
    match error.code {
        ErrorCode::TopicNotFound | ErrorCode::SubscriptionNotFound => {
            Refusal::new(ResponseError::CoordinatorLoadInProgress, error)
        }
        _ => unless_final(error),
    }
}

/// The entries of each topic, from those of partitions that are in order.
fn by_topic<T>(partitions: impl IntoIterator<Item = (Uuid, T)>) -> Vec<(Uuid, Vec<T>)> {
    let mut topics = Vec::<(Uuid, Vec<T>)>::new();
    for (id, partition) in partitions {
        match topics.last_mut().filter(|(last, _)| *last == id) {
            Some((_, partitions)) => partitions.push(partition),
            None => topics.push((id, vec![partition])),
        }
    }
    topics
}
