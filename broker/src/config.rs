//! How a broker is set up.

use std::sync::Arc;

use tidelog_env::bucket::{BucketConfig, Cache};

/// The default of [`BrokerConfig::tail_cache_bytes`].
pub const DEFAULT_TAIL_CACHE_BYTES: usize = 64 << 20;

/// The settings of one broker.
#[derive(Clone, Debug)]
pub struct BrokerConfig {
    /// The addresses of metadata nodes.
    pub metadata: Vec<String>,
    /// Where other nodes reach this broker.
    pub advertise: String,
    /// Where clients reach it.
    pub advertise_client: String,
    /// Its failure domain; empty where there are none.
    pub zone: String,
    /// The replicas of a topic that is created without naming a number.
    pub default_replicas: u32,
    /// Whether publishing to a missing topic creates it.
    pub create_topics: bool,
    /// The memory for the newest messages of all its partitions, which consumers then read without a bookie.
    pub tail_cache_bytes: usize,
    /// The object store, which tiered messages are read from.
    pub store: BucketConfig,
    /// Keeps what has been read from there.
    pub cache: Arc<dyn Cache>,
}
