//! Writes what has been deleted.

use serde::Serialize;
use utoipa::ToSchema;

use crate::Timestamp;
use crate::wire::v1;

/// Topics and subscriptions that are deleted, or have just been erased.
pub fn deleted(all: &[v1::Deleted], has_more: bool) -> impl Serialize + '_ {
    Deletions { deleted: all.iter().map(deletion).collect(), has_more }
}

fn deletion(it: &v1::Deleted) -> Deleted<'_> {
    let [deleted_at, kept_until] =
        [it.deleted_at, it.kept_until].map(|time| Timestamp::from(time.unwrap_or_default()).to_string());
    let subscription = Some(it.subscription.as_str()).filter(|name| !name.is_empty());
    let size_bytes = subscription.is_none().then_some(it.size_bytes);
    Deleted { topic: &it.topic, subscription, id: it.id, deleted_at, kept_until, size_bytes }
}

#[derive(Serialize, ToSchema)]
pub(super) struct Deletions<'a> {
    deleted: Vec<Deleted<'a>>,
    /// Whether earlier ones are left out.
    has_more: bool,
}

#[derive(Serialize, ToSchema)]
struct Deleted<'a> {
    topic: &'a str,
    /// Null for a topic.
    subscription: Option<&'a str>,
    id: u64,
    deleted_at: String,
    kept_until: String,
    /// Null for a subscription.
    size_bytes: Option<u64>,
}
