//! Tidelog's storage: the bookie, and the writer, reader and recovery of segments.
//!
//! This is BookKeeper's protocol without striping and without ensemble changes inside a segment. Safety rests on
//! fencing alone, never on clocks.

pub mod bookie;
mod client;
mod placement;
mod recovery;
mod seal;
mod store;
mod writer;

pub use crate::client::{Bookies, ReadError, ReadFrom, ReadLimits};
pub use crate::placement::PlacementError;
pub use crate::recovery::{RecoveryError, recover};
pub use crate::seal::{last_seal, seal_through};
pub use crate::writer::{Event, LogWriter, RollPolicy, Stopped};
