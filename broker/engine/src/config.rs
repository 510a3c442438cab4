//! How a broker is set up.

use std::sync::Arc;
use std::time::Duration;

use tidelog_node::bucket::{BucketConfig, Cache};
use tidelog_node::server::Limits;
use tidelog_proto::access::Digest;
use tokio::sync::watch;

use crate::identity::IdentityProvider;
use crate::signing::SigningKey;

/// The default of [`BrokerConfig::tail_cache_bytes`].
pub const DEFAULT_TAIL_CACHE_BYTES: usize = 64 << 20;

/// The default of [`BrokerConfig::remembered_ids`]: about 300 MB, and enough for 23,000 ids a second.
pub const DEFAULT_REMEMBERED_IDS: usize = 7_000_000;

/// The default of [`BrokerConfig::keep_deleted`].
pub const DEFAULT_KEEP_DELETED: Duration = Duration::from_secs(24 * 3600);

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
    /// Its partitions.
    pub default_partitions: u32,
    /// Whether publishing to a missing topic creates it.
    pub create_topics: bool,
    /// How long a topic or a subscription can be restored that has been deleted through it.
    pub keep_deleted: Duration,
    /// The memory for the newest messages of all its partitions, which consumers then read without a bookie.
    pub tail_cache_bytes: usize,
    /// How many message ids all its partitions remember. While there are so many, publishes with new ids have to wait.
    pub remembered_ids: usize,
    /// The object store, which tiered messages are read from.
    pub store: BucketConfig,
    /// Keeps what has been read from there.
    pub cache: Arc<dyn Cache>,
    /// Whom it serves.
    pub access: Access,
    /// Without one, no token can sign a request.
    pub signing_key: Option<SigningKey>,
    /// Without one, no OIDC token is taken.
    pub identity_provider: Option<Arc<dyn IdentityProvider>>,
    /// What they may hold of it.
    pub limits: Limits,
}

/// Whom a broker serves.
#[derive(Clone, Debug)]
pub enum Access {
    /// Whoever reaches it, except web pages of other origins.
    Open,
    /// The same, if they call it by a loopback or an advertised host. So no web page can pass for its own by DNS.
    Loopback,
    /// Those with a token of the cluster, or with this admin token, which may change.
    Tokens(watch::Receiver<Option<Digest>>),
}
