//! The times of a broker that depend on each other. The compiler checks their relations.
//!
//! A time that nothing else depends on stands where it is used.

use std::time::Duration;

use bookkeeper_lite::timing::BOOKIE_STALL;
use tidelog_metadata::timing::RELEASE_TIMEOUT;
use tidelog_proto::limits::ANSWER_TIME;

/// How long publishes wait for a segment before they are told to try again. It covers a metadata election.
pub(crate) const OPEN_PATIENCE: Duration = Duration::from_secs(2);

/// A log's writer gives the partition up if nothing is confirmed for this long.
pub(crate) const WRITER_PATIENCE: Duration = Duration::from_secs(6);

/// How long a publish waits for its confirmation.
pub(crate) const CONFIRM_TIMEOUT: Duration = Duration::from_secs(12);

/// How long a call waits for a take-over to finish before it is told to try again.
pub(crate) const TAKE_OVER_PATIENCE: Duration = Duration::from_secs(2);

/// How long a call keeps looking for an owner that serves it. A take-over needs a fraction of this.
pub(crate) const OWNER_PATIENCE: Duration = Duration::from_secs(5);

const _: () = {
    assert!(
        WRITER_PATIENCE.as_millis() > BOOKIE_STALL.as_millis(),
        "a writer must have time to notice a stalled bookie and move to another"
    );
    assert!(
        WRITER_PATIENCE.as_millis() < RELEASE_TIMEOUT.as_millis(),
        "an owner that hands over must have finished or given up by then"
    );
    assert!(
        CONFIRM_TIMEOUT.as_millis() > OPEN_PATIENCE.as_millis() + WRITER_PATIENCE.as_millis(),
        "it is the writer that knows why a publish has failed"
    );
    assert!(
        OWNER_PATIENCE.as_millis() > 2 * TAKE_OVER_PATIENCE.as_millis(),
        "a slow take-over must leave time to try again"
    );
    assert!(
        ANSWER_TIME.as_millis() > TAKE_OVER_PATIENCE.as_millis() + CONFIRM_TIMEOUT.as_millis(),
        "callers wait no longer"
    );
};

/// How long a call waits for a queue to be restored, or to read what it needs to answer well.
pub(crate) const QUEUE_PATIENCE: Duration = Duration::from_secs(2);

/// How long an exact measure waits for new messages to be read.
pub(crate) const SORT_PATIENCE: Duration = Duration::from_millis(500);

/// How long a publish waits to learn whether it has room under a length limit.
pub(crate) const ADMIT_PATIENCE: Duration = Duration::from_secs(6);

/// How long a queue remembers which messages have ended without an ack.
pub(crate) const ENDINGS_KEPT_FOR: Duration = Duration::from_secs(15);

/// A partition, or its queues, with nothing to do fall asleep once they have not been used for one to two times this long.
pub(crate) const IDLE_BEFORE_SLEEP: Duration = Duration::from_secs(5);

/// An owner ends a wait for offers after this long, so that the caller looks at the catalog again.
pub(crate) const OFFER_WAIT: Duration = Duration::from_secs(5);

/// A wait for offers starts again after this long, in case partitions have moved to a broker that was not asked.
pub(crate) const LOOK_AGAIN: Duration = Duration::from_secs(1);

const _: () = {
    assert!(
        ADMIT_PATIENCE.as_millis() > 2 * (QUEUE_PATIENCE.as_millis() + SORT_PATIENCE.as_millis()),
        "it covers two measures that each wait for an owner in vain"
    );
    assert!(
        ENDINGS_KEPT_FOR.as_millis() > OWNER_PATIENCE.as_millis() + WRITER_PATIENCE.as_millis(),
        "it covers the time in which a broker tries an ack again"
    );
    assert!(LOOK_AGAIN.as_millis() <= OFFER_WAIT.as_millis(), "a wait that is cut short would be taken for a failure");
};

/// How long a coordinator holds an answer back for a decision to be carried out.
pub(crate) const FINISH_PATIENCE: Duration = Duration::from_secs(2);

/// The timeout of a transaction that is one request. Readers wait this long if its broker dies.
pub(crate) const ONE_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const _: () = {
    assert!(OWNER_PATIENCE.as_millis() > 2 * FINISH_PATIENCE.as_millis(), "a slow part must leave time to try again");
    assert!(ONE_REQUEST_TIMEOUT.as_millis() > OWNER_PATIENCE.as_millis(), "it must outlast a take-over");
};

/// How long a question to an owner may take, and for how long partitions that are changing owners are asked again.
pub(crate) const ASK_PATIENCE: Duration = Duration::from_secs(2);

/// The pause between two such rounds.
pub(crate) const ASK_PAUSE: Duration = Duration::from_millis(20);

/// How long an owner works on the questions of one call. What it has fetched by then makes the next call quicker.
pub(crate) const ANSWERING_TIME: Duration = Duration::from_millis(1_500);

/// How long an owner tries to make sure that it still is one. Without metadata it answers with what it knows.
pub(crate) const ENDS_CHECK_PATIENCE: Duration = Duration::from_millis(500);

const _: () = {
    assert!(ANSWERING_TIME.as_millis() < ASK_PATIENCE.as_millis(), "a partial answer must arrive in time");
    assert!(
        ENDS_CHECK_PATIENCE.as_millis() < ASK_PATIENCE.as_millis() / 2,
        "an owner spends the other half on finding its ends"
    );
};
