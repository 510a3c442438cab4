//! How a metadata node is started, and why it may stop.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::sync::Arc;

use futures::future::BoxFuture;
use tidelog_env::Env;
use tidelog_node::bucket::Bucket;

use crate::Catalog;

use tidelog_env::rpc::{BadAddress, check_address};
use tidelog_node::bucket::{BucketConfig, BucketError};
use tidelog_node::data_dir::DataDirError;
use tidelog_proto::Release;

use crate::store::{HOW_TO_REPLACE, StoreError};

/// The settings of a metadata node.
#[derive(Clone, Debug)]
pub struct MetadataConfig {
    /// This node's id among `peers`.
    pub id: u64,
    /// The address of each member by id, this node included: 1, 3 or 5 of them.
    pub peers: BTreeMap<u64, String>,
    /// Where the log and the snapshot are kept.
    pub data_dir: PathBuf,
    /// With an empty directory, wait to replace a member of a running group, and never found one.
    pub join: bool,
    /// The object store, which gets snapshots of the catalog.
    pub store: BucketConfig,
    /// Makes the cluster read-only, on a store that is another's. A cluster starts from what this finds there.
    pub read_only: Option<Examine>,
    /// What it runs.
    pub release: Release,
}

/// Reads what a recovery would bring back from a store, and changes nothing.
pub type Examine = fn(Env, Arc<dyn Bucket>) -> BoxFuture<'static, Result<Catalog, BucketError>>;

/// Why a metadata node stopped, or did not start.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RunError {
    #[error("--peers does not fit: {0}")]
    BadPeers(String),
    #[error(transparent)]
    BadAddress(#[from] BadAddress),
    #[error(transparent)]
    DataDir(#[from] DataDirError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Bucket(#[from] BucketError),
    #[error("the data directory belongs to metadata node {found}, not to node {wanted}; check --id and --data-dir")]
    OtherMember { found: u64, wanted: u64 },
    #[error(
        "the metadata group has formed already, without this data directory, so node {id} may not vote; if its old \
         directory is lost, {HOW_TO_REPLACE}"
    )]
    NotAMember { id: u64 },
    #[error(transparent)]
    Outdated(tidelog_proto::Error),
    #[error("the data directory is that of a cluster which is not read-only; --read-only needs an empty one")]
    NotReadOnly,
    #[error("Raft has stopped: {0}")]
    Raft(String),
}

impl RunError {
    pub(super) fn raft(cause: impl Display) -> Self {
        Self::Raft(cause.to_string())
    }
}

impl MetadataConfig {
    pub(super) fn check(&self) -> Result<(), RunError> {
        self.peers.values().try_for_each(|address| check_address(address))?;
        let is_shared = |address: &&String| self.peers.values().filter(|other| other == address).count() > 1;
        Err(RunError::BadPeers(if ![1, 3, 5].contains(&self.peers.len()) {
            format!("a metadata group has 1, 3 or 5 nodes, not {}", self.peers.len())
        } else if !self.peers.contains_key(&self.id) {
            format!("it must list this node, {}, and lists {:?}", self.id, self.peers.keys())
        } else if let Some(address) = self.peers.values().find(is_shared) {
            format!("it lists {address} twice")
        } else {
            return Ok(());
        }))
    }
}
