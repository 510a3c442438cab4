//! Tidelog's broker: an engine behind four doors.
//!
//! The engine, in `engine`, does the work. Each door, in `doors`, translates one protocol for its services. This crate
//! puts them on their ports, and runs them as one node of a cluster.

mod console;
mod gate;
mod port;
mod run;
#[cfg(test)]
mod tests;

pub use tidelog_broker_engine::access::AUDIT_LOG;
pub use tidelog_broker_engine::{
    Access, BrokerConfig, DEFAULT_KEEP_DELETED, DEFAULT_REMEMBERED_IDS, DEFAULT_TAIL_CACHE_BYTES, IdentityProvider,
    SigningKey,
};
pub use tidelog_broker_kafka::KafkaPort;
pub use tidelog_broker_rest::description as openapi_description;

pub use tidelog_broker_sqs::ACTIONS as SQS_ACTIONS;

pub use crate::run::{BrokerError, run};
