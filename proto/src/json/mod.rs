//! The JSON of the REST API, which the command line prints too.
//!
//! Reading is strict: an unknown or repeated field is an error that names it, so a typo is never ignored. Limits are
//! enforced on the way, so the memory that a document costs stays in proportion to its size.

mod cluster;
mod export;
mod groups;
mod publish;
mod read;
pub mod schemas;
mod subscriptions;
#[cfg(test)]
mod tests;
mod tokens;
mod topics;
mod values;
mod write;

pub use self::cluster::{cluster, parse_replacement, reopening, traffic};
pub use self::export::{EXPORTED_BYTES, exported, parse_exported};
pub use self::groups::{
    group, group_partition, groups, lag_time, moves, parse_commit, parse_group_redrive, parse_group_seek,
};
pub use self::publish::{PublishBody, parse_publish};
pub use self::read::unknown_name;
pub use self::subscriptions::{
    cleared, delivery, explanation, parse_cancel, parse_filter, parse_purge, parse_receive, parse_settlement,
    parse_subscription, parse_subscription_redrive, parse_subscription_seek, peeked, seek_preview, subscription,
    subscriptions,
};
pub use self::tokens::{caller, new_token, parse_token, tokens};
pub use self::topics::{message_count, parse_settings, skew, topic};
pub use self::values::parse_nothing;
pub use self::write::{error, message};
