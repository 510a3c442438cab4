//! What only tools and administrators ask, apart from topics, settings and groups.

pub(super) mod acls;
pub(super) mod cluster;
pub(super) mod partitions;
pub(super) mod quotas;

use std::sync::Arc;

use kafka_protocol::ResponseError;
use tidelog_proto::ErrorCode;
use tidelog_proto::access::Token;

use crate::Door;
use crate::refusal::{Refusal, Refused};

/// The tokens, which stand for Kafka's users.
async fn tokens(door: &Door) -> Refused<Vec<Arc<Token>>> {
    door.services.tokens.list(&door.caller).await.map_err(|error| match error.code {
        ErrorCode::PermissionDenied => Refusal::new(ResponseError::ClusterAuthorizationFailed, error),
        _ => crate::topics::unless_final(error),
    })
}
