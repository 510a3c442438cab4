//! A workload for Tidelog, and the checker that holds the cluster to its promises.
//!
//! The seeded simulation, the chaos run of real processes and `tidelog demo` all use this one checker. It sees only
//! what clients see, and requires that:
//!
//! - every confirmed message is read, at its confirmed offset, and in the order in which its writer sent it;
//! - no message is stored twice, none appears that nobody sent, and none whose error said that it was not stored;
//! - offsets have no gaps, and nothing that was ever read changes or disappears.
//!
//! A [`TransactionHistory`] does the same for transactions, whose workload is the simulation's.

mod history;
mod tag;
mod transactions;
mod workload;
mod writers;

pub use crate::history::{Cursor, History, Place, Tally, Violation};
pub use crate::tag::Tag;
pub use crate::transactions::{Anomaly, FinalLog, Input, Log, Outcomes, TransactionHistory};
pub use crate::workload::{AuditError, Load, Workload, WriterKind};
