//! Tidelog's storage: the bookie, and the writer, reader, recovery and tiering of segments.
//!
//! This is BookKeeper's protocol without striping and without ensemble changes inside a segment. Safety rests on
//! fencing alone, never on clocks.

pub mod bookie;
mod client;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod placement;
mod recovery;
mod seal;
mod store;
mod tiering;
pub mod timing;
mod writer;

pub use crate::client::{Bookies, ReadError, ReadFrom, ReadLimits, Zone};
pub use crate::placement::PlacementError;
pub use crate::recovery::{RecoveryError, examine, recover};
pub use crate::seal::{last_seal, log_end, seal_through};
pub use crate::tiering::{ObjectReader, Restored, RestoredPartition, rehearse, restore};
pub use crate::writer::{Event, LogWriter, RollPolicy, Stopped};
