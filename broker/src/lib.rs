//! Tidelog's broker: partitions, groups, subscriptions and the front doors.
//!
//! A broker keeps nothing on disk. The front doors translate requests for the core, which finds each partition's
//! owner. If that is this broker, the partition's task writes to its bookies; otherwise the core forwards.

mod admin;
mod config;
mod core;
mod doors;
mod groups;
mod ledger;
mod metrics;
mod offset_set;
mod partition;
mod positions;
mod queue;
mod run;
mod subscriptions;

pub use crate::config::{BrokerConfig, DEFAULT_TAIL_CACHE_BYTES};
pub use crate::doors::kafka::KafkaPort;
pub use crate::run::{BrokerError, run};
