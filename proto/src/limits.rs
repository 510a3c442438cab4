//! The limits that every front door enforces.

use std::ops::RangeInclusive;
use std::time::Duration;

/// A message's key, body and headers together.
pub const MESSAGE_BYTES: usize = 8 << 20;

/// A request, and a batch after decompression.
pub const REQUEST_BYTES: usize = 32 << 20;

/// A gRPC message that carries a whole request's worth of stored batches, with room for the framing around them.
pub const FRAME_BYTES: usize = REQUEST_BYTES + (8 << 20);

/// Messages in one request, batch or answer. Tiny messages cost far more memory than their size on the wire.
pub const REQUEST_MESSAGES: usize = 100_000;

/// Headers of one message.
pub const MESSAGE_HEADERS: usize = 1_000;

/// Headers of all messages in one request or batch.
pub const REQUEST_HEADERS: usize = 1_000_000;

/// A message's id.
pub const ID_BYTES: usize = 256;

/// For how long a message whose id has been stored is not stored again.
pub const ID_WINDOW: Duration = Duration::from_secs(300);

/// The highest priority.
pub const PRIORITY: u8 = 9;

/// How long a message may be delayed.
pub const DELAY: Duration = Duration::from_secs(366 * 24 * 3600);

/// The name of a topic, a group, a subscription or a token.
pub const NAME_BYTES: usize = 249;

/// Partitions of one topic.
pub const PARTITIONS: u32 = 10_000;

/// Batches that an idempotent producer may have unanswered for one partition, since that many are remembered.
pub const BATCHES_IN_FLIGHT: usize = 5;

/// The default size of an answer, which is what gRPC stubs accept by default.
pub const DEFAULT_ANSWER_BYTES: usize = 4 << 20;

/// A broker answers any call within this, errors included, apart from the wait that the call asks for.
pub const ANSWER_TIME: Duration = Duration::from_secs(20);

/// How long a fetch may wait for a message.
pub const WAIT: Duration = Duration::from_secs(300);

/// How deeply a body that is given as JSON, and not as a string, may be nested.
pub const JSON_DEPTH: usize = 128;

/// Topics that one member of a group reads.
pub const MEMBER_TOPICS: usize = 1_000;

/// Offsets in one commit, and so partitions of the topics that one member reads.
pub const COMMIT_OFFSETS: usize = 100_000;

/// A member's label.
pub const LABEL_BYTES: usize = 256;

/// How long a member may be silent.
pub const SESSION_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(3600);

/// The default of that.
pub const DEFAULT_SESSION_TIMEOUT: Duration = Duration::from_secs(10);

/// How long a member may take over its messages.
pub const PROCESSING_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(500)..=Duration::from_secs(24 * 3600);

/// The default of that.
pub const DEFAULT_PROCESSING_TIMEOUT: Duration = Duration::from_secs(300);

/// Subscriptions of one topic.
pub const SUBSCRIPTIONS: usize = 500;
/// The offsets that a mirror's batch may leave out before it. A longer gap is recorded in the catalog.
pub const GAP_OFFSETS: u64 = 1 << 20;
/// The deleted topics and subscriptions that one answer lists.
pub const LISTED_DELETIONS: usize = 5_000;

/// Messages in one answer of a subscription, and receipts in one settlement.
pub const DELIVERIES: usize = 10_000;

/// How much of the reason for a nack or a reject is kept.
pub const REASON_BYTES: usize = 256;

/// Messages that one worker's stream may hold.
pub const CREDIT_MESSAGES: usize = 100_000;

/// How long a worker may hold a message without asking for more time.
pub const VISIBILITY_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(12 * 3600);

/// The most tokens of a cluster.
pub const TOKENS: usize = 10_000;

/// The most grants of a token, and the most consumers.
pub const GRANTS: usize = 100;

/// A transactional id.
pub const TRANSACTIONAL_ID_BYTES: usize = 512;

/// How long a transaction may stay open.
pub const TRANSACTION_TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_secs(24 * 3600);

/// The default of that.
pub const DEFAULT_TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);

/// The partitions that one transaction publishes to, and those that it acks in, together.
pub const TRANSACTION_PARTITIONS: usize = 10_000;

/// Transactions that are open in one partition.
pub const OPEN_TRANSACTIONS: usize = 10_000;

/// The publications, acknowledgements and commits of one step of a transaction, together.
pub const STEP_ACTIONS: usize = 1_000;
