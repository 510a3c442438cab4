//! Tidelog's broker: partitions, groups, subscriptions and the front doors.
//!
//! A broker keeps nothing on disk. The front doors translate requests for the core, which finds each partition's
//! owner. If that is this broker, the partition's task writes to its bookies; otherwise the core forwards.

mod access;
mod admin;
mod config;
mod core;
mod doors;
#[doc(hidden)]
pub mod fuzzing;
mod groups;
mod ledger;
mod metrics;
mod offset_set;
mod partition;
mod positions;
mod queue;
mod returned;
mod run;
mod subscriptions;
mod traces;

pub use crate::access::AUDIT_LOG;
pub use crate::config::{Access, BrokerConfig, DEFAULT_REMEMBERED_IDS, DEFAULT_TAIL_CACHE_BYTES};
pub use crate::doors::kafka::KafkaPort;
pub use crate::doors::rest::openapi::description as openapi_description;
pub use crate::run::{BrokerError, run};
