//! The JSON of the REST API, which the command line prints too.
//!
//! Reading is strict: an unknown or repeated field is an error that names it, so a typo is never ignored. Limits are
//! enforced on the way, so the memory that a document costs stays in proportion to its size.

mod groups;
mod publish;
mod read;
mod replacement;
mod settings;
mod subscriptions;
#[cfg(test)]
mod tests;
mod write;

pub use self::groups::{group, group_partition, groups, moves, parse_commit, parse_group_seek, parse_nothing};
pub use self::publish::{PublishBody, parse_publish};
pub use self::read::unknown_name;
pub use self::replacement::parse_replacement;
pub use self::settings::parse_settings;
pub use self::subscriptions::{
    delivery, explanation, parse_cancel, parse_filter, parse_purge, parse_receive, parse_settlement,
    parse_subscription, parse_subscription_seek, peeked, subscription, subscriptions,
};
pub use self::write::{cluster, error, message, reopening, skew, topic};
