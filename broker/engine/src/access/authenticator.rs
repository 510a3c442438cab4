//! Finds out who calls. It keeps, for each token in use, what that has spent and the signal that ends its streams.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::Task;
use tidelog_env::network::Peer;
use tidelog_metadata::MetadataClient;
use tidelog_node::rate::RateLimit;
use tidelog_node::server::Remote;
use tidelog_proto::access::{Digest, Secret, Token, TokenSettings};
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::Caller;
use crate::catalogs;
use crate::config::Access;
use crate::metrics::Metrics;

/// What logs call the token of `--admin-token-file`. No token of the cluster can have this name.
const FILE_TOKEN: &str = "(file)";

/// How long a call waits to learn whether a token that this broker does not know has just been made.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

/// A token may spend this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);

/// Shared by all calls with one token.
pub(super) struct Pass {
    pub(super) token: Arc<Token>,
    pub(super) revoked: CancellationToken,
    pub(super) requests: Option<RateLimit>,
    pub(super) bytes: Option<RateLimit>,
}

/// Makes [`Caller`]s. Cheap to clone.
#[derive(Clone)]
pub struct Authenticator(Arc<Inner>);

struct Inner {
    access: Access,
    metrics: Metrics,
    /// Until it is set, only the admin token of the file is known.
    metadata: OnceLock<MetadataClient>,
    passes: Mutex<BTreeMap<Digest, Arc<Pass>>>,
}

impl Authenticator {
    pub(crate) fn new(access: Access, metrics: Metrics) -> Self {
        Self(Arc::new(Inner { access, metrics, metadata: OnceLock::new(), passes: Mutex::default() }))
    }

    /// The broker itself.
    pub fn itself(&self) -> Caller {
        Caller { authenticator: self.clone(), pass: None, from: None, may_be_node: true, memory: Default::default() }
    }

    /// The one at `remote`, if this broker asks no token of it.
    pub fn without_token(&self, remote: Remote) -> Option<Caller> {
        let needs_token = matches!(self.0.access, Access::Tokens(_)) && remote.peer != Peer::Node;
        let (from, may_be_node) = (Some(remote.address), remote.peer != Peer::Client);
        (!needs_token).then(|| Caller { from, may_be_node, ..self.itself() })
    }

    /// The one at `remote` who shows `secret`.
    pub async fn with_token(&self, remote: Remote, secret: Result<Secret>) -> Result<Caller> {
        let secret = secret.map_err(|error| Error::new(ErrorCode::Unauthenticated, error.message));
        let pass = async { self.find(&secret?).await }.await.inspect_err(|error| {
            if error.code == ErrorCode::Unauthenticated {
                self.count_refusal("unauthenticated");
            }
        })?;
        Ok(Caller { pass: Some(pass), from: Some(remote.address), may_be_node: false, ..self.itself() })
    }

    /// Counts a call that was refused for who made it.
    pub fn count_refusal(&self, reason: &'static str) {
        self.0.metrics.count_refusal(reason);
    }

    pub(super) fn metadata(&self) -> Result<&MetadataClient> {
        self.0.metadata.get().ok_or_else(catalogs::not_connected)
    }

    async fn find(&self, secret: &Secret) -> Result<Arc<Pass>> {
        let digest = secret.digest();
        let mut found = self.known(digest);
        if found.is_none() && secret.looks_issued() {
            let unsure = || Error::unavailable("cannot look the token up: the metadata service does not answer");
            timeout(LOOKUP_PATIENCE, self.metadata()?.sync()).await.map_err(|_| unsure())?.map_err(|_| unsure())?;
            found = self.known(digest);
        }
        found.ok_or_else(|| Error::new(ErrorCode::Unauthenticated, "the token is unknown, or has been revoked"))
    }

    fn known(&self, digest: Digest) -> Option<Arc<Pass>> {
        // Looked up under the lock, so that a revocation either shows here or finds the pass.
        let mut passes = self.0.passes.lock();
        let token = self.token(&digest)?;
        let pass = passes.entry(digest).or_insert_with(|| {
            let [requests, bytes] = [token.settings.max_requests, token.settings.max_bytes]
                .map(|rate| (rate > 0).then(|| RateLimit::new(rate, BURST)));
            Arc::new(Pass { token, revoked: CancellationToken::new(), requests, bytes })
        });
        Some(pass.clone())
    }

    fn token(&self, digest: &Digest) -> Option<Arc<Token>> {
        match &self.0.access {
            Access::Tokens(from_file) if from_file.borrow().as_ref() == Some(digest) => {
                Some(Arc::new(Token { name: FILE_TOKEN.to_owned(), settings: TokenSettings::all(), created_at: None }))
            }
            _ => self.0.metadata.get()?.catalog().token(digest).cloned(),
        }
    }

    /// Accepts the cluster's tokens from now on. The task ends the passes of those that go.
    pub(crate) fn connect(&self, metadata: &MetadataClient) -> Task {
        let (this, mut catalogs) = (self.clone(), self.0.metadata.get_or_init(|| metadata.clone()).watch());
        tidelog_env::spawn(async move {
            let Access::Tokens(mut from_file) = this.0.access.clone() else { return };
            loop {
                let seen = catalogs.borrow_and_update().counters().revoked_tokens;
                for (_, pass) in this.0.passes.lock().extract_if(.., |digest, _| this.token(digest).is_none()) {
                    pass.revoked.cancel();
                }
                tokio::select! {
                    Ok(()) = from_file.changed() => {}
                    () = async { drop(catalogs.wait_for(|now| now.counters().revoked_tokens != seen).await) } => {}
                }
            }
        })
    }
}
