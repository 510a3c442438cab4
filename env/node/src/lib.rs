//! What every role builds on the seams of `tidelog-env`, and no client needs.

pub mod bucket;
pub mod coalesce;
pub mod data_dir;
pub mod lifecycle;
pub mod rate;
pub mod server;
pub mod tls;
