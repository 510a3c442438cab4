//! The JSON of the REST API, which the command line prints too.
//!
//! Reading is strict: an unknown or repeated field is an error that names it, so a typo is never ignored. Limits are
//! enforced on the way, so the memory that a document costs stays in proportion to its size.

mod cluster;
mod decoded;
mod deletions;
mod deserializer;
mod export;
mod groups;
mod publish;
mod read;
mod requests;
pub mod schemas;
mod subscriptions;
#[cfg(test)]
mod tests;
mod tokens;
mod topics;
mod transactions;
mod values;
mod write;

pub use self::cluster::cluster;
pub use self::decoded::{Decoded, DecodedPart};
pub use self::deletions::deleted;
pub use self::export::{EXPORTED_BYTES, exported, parse_exported};
pub use self::groups::{group, group_partition, groups, lag_time, moves};
pub use self::publish::{PublishBody, parse_publish};
pub use self::read::unknown_name;
pub use self::requests::*;
pub use self::subscriptions::{cleared, delivery, explanation, peeked, seek_preview, subscription, subscriptions};
pub use self::tokens::{access_key, caller, new_token, tokens};
pub use self::topics::{is_surveyed, message_count, skew, topic};
pub use self::transactions::{parse_actions, transactions};
pub use self::write::{error, message};
pub(crate) use self::write::{null_if_empty, seconds};
