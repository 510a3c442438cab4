//! The times of bookies and their clients that depend on each other. The compiler checks their relations.
//!
//! A time that nothing else depends on stands where it is used.

use std::time::Duration;

use tidelog_env::rpc::{PING_INTERVAL, PING_TIMEOUT};
use tidelog_metadata::timing::READER_GRACE;

/// After this long without an answer the next member is asked too, so a frozen bookie costs a reader this much.
pub(crate) const HEDGE_AFTER: Duration = Duration::from_millis(200);

/// How long one bookie may take over a read.
pub(crate) const READ_TIMEOUT: Duration = Duration::from_secs(4);

/// How long a read waits for the object store. The download goes on, so the next try may find it done.
pub(crate) const OBJECT_PATIENCE: Duration = Duration::from_secs(8);

/// How long a bookie keeps a copy that the catalog has taken from it.
pub(crate) const RELEASE_AFTER: Duration = Duration::from_secs(20);

const _: () = {
    assert!(
        HEDGE_AFTER.as_millis() < READ_TIMEOUT.as_millis(),
        "a frozen bookie must not cost a reader the whole timeout"
    );
    assert!(
        OBJECT_PATIENCE.as_millis() < READER_GRACE.as_millis(),
        "an object must outlive the reads that found it in the catalog"
    );
    assert!(RELEASE_AFTER.as_millis() > READ_TIMEOUT.as_millis(), "so must a copy on a bookie");
    assert!(
        RELEASE_AFTER.as_millis() > PING_INTERVAL.as_millis() + PING_TIMEOUT.as_millis(),
        "proposals of the process before must have died with its connections"
    );
};

/// A bookie that owes answers and gives none for this long is treated as gone.
pub const BOOKIE_STALL: Duration = Duration::from_secs(3);

/// How long a segment that has an ailing member may take to drain once a better one is registered. Its majority may now
/// rest on a bookie that is frozen or far behind, and resending is quicker than waiting for that one.
pub(crate) const DRAIN_PATIENCE: Duration = Duration::from_millis(50);

/// The longest pause before a repair is tried again.
pub(crate) const LONGEST_RETRY: Duration = Duration::from_secs(8);

/// For each rank, how long the first choices may finish nothing before this bookie steps in.
pub(crate) const STEP_IN_AFTER: Duration = Duration::from_secs(30);

const _: () = {
    assert!(
        DRAIN_PATIENCE.as_millis() < BOOKIE_STALL.as_millis(),
        "a roll must not wait until an ailing member is taken for gone"
    );
    assert!(STEP_IN_AFTER.as_millis() > 2 * LONGEST_RETRY.as_millis(), "a bookie that only retries must keep its job");
};
