//! All of a broker below its doors. It keeps nothing on disk.
//!
//! From the bottom up: a `partition` at its owner, with its `log_state` and `journal`; `routing` to any partition from
//! any broker; subscriptions' `queue`s; the `coordinator`s of transactions; [`access`]; and the [`services`]. A module imports only from those below it, and
//! the test in `layers.rs` holds it to that. Doors are crates of their own, and see only what is public here.

pub mod access;
mod catalogs;
mod config;
mod coordinator;
mod engine;
#[doc(hidden)]
pub mod fuzzing;
mod group_topics;
mod identity;
mod journal;
#[cfg(test)]
mod layers;
mod log_state;
mod metrics;
mod offset_set;
mod partition;
mod queue;
mod returned;
mod routing;
pub mod services;
mod signing;
mod timing;
mod traces;

pub use crate::catalogs::Catalogs;
pub use crate::config::{Access, BrokerConfig, DEFAULT_KEEP_DELETED, DEFAULT_REMEMBERED_IDS, DEFAULT_TAIL_CACHE_BYTES};
pub use crate::engine::Engine;
pub use crate::identity::{Identity, IdentityProvider};
pub use crate::partition::{Reservation, Turns};
pub use crate::signing::SigningKey;
