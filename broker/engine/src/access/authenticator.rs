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
use crate::config::{Access, BrokerConfig};
use crate::metrics::Metrics;
use crate::signing::{self, SigningKey};

/// What logs call the token of `--admin-token-file`. No token of the cluster can have this name.
const FILE_TOKEN: &str = "(file)";

/// How long a call waits to learn whether a token that this broker does not know has just been made.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

/// A token may spend this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);

/// Shared by all calls with one token.
pub(super) struct Pass {
    pub(super) token: Arc<Token>,
    pub(super) digest: Digest,
    pub(super) revoked: CancellationToken,
    pub(super) requests: Option<RateLimit>,
    pub(super) bytes: Option<RateLimit>,
}

/// Somebody who has named an access key, and has yet to prove that they have its secret.
pub struct Signer {
    caller: Caller,
    secret: String,
}

impl Signer {
    /// The caller, if their request `is_signed_by` the secret.
    pub fn verify(self, is_signed_by: impl FnOnce(&str) -> bool) -> Option<Caller> {
        let is_signed = is_signed_by(&self.secret);
        if !is_signed {
            self.caller.authenticator.count_refusal("unauthenticated");
        }
        is_signed.then_some(self.caller)
    }
}

/// Makes [`Caller`]s. Cheap to clone.
#[derive(Clone)]
pub struct Authenticator(Arc<Inner>);

struct Inner {
    access: Access,
    signing_key: Option<SigningKey>,
    metrics: Metrics,
    /// Until it is set, only the admin token of the file is known.
    metadata: OnceLock<MetadataClient>,
    passes: Mutex<BTreeMap<Digest, Arc<Pass>>>,
}

impl Authenticator {
    pub(crate) fn new(config: &BrokerConfig, metrics: Metrics) -> Self {
        let (access, signing_key) = (config.access.clone(), config.signing_key.clone());
        Self(Arc::new(Inner { access, signing_key, metrics, metadata: OnceLock::new(), passes: Mutex::default() }))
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
        let secret = secret.map_err(|error| self.stranger(error.message))?;
        self.with_digest(remote, secret.digest(), secret.looks_issued()).await
    }

    /// The one at `remote` who says that they have this access key.
    pub async fn with_access_key(&self, remote: Remote, key_id: &str) -> Result<Signer> {
        let key = self.signing_key().map_err(|error| self.stranger(error.message))?;
        let digest = signing::token_of(key_id);
        let digest =
            digest.ok_or_else(|| self.stranger("this is no access key; `tidelog token access-key` prints one"))?;
        Ok(Signer { caller: self.with_digest(remote, digest, true).await?, secret: key.secret_of(digest) })
    }

    pub(super) fn signing_key(&self) -> Result<&SigningKey> {
        let why = "this broker has no access keys; start it with --signing-key-file";
        self.0.signing_key.as_ref().ok_or_else(|| Error::new(ErrorCode::Conflict, why))
    }

    /// Counts a call that was refused for who made it.
    pub fn count_refusal(&self, reason: &'static str) {
        self.0.metrics.count_refusal(reason);
    }

    pub(super) fn metadata(&self) -> Result<&MetadataClient> {
        self.0.metadata.get().ok_or_else(catalogs::not_connected)
    }

    async fn with_digest(&self, remote: Remote, digest: Digest, may_be_new: bool) -> Result<Caller> {
        let mut found = self.known(digest);
        if found.is_none() && may_be_new {
            let unsure = || Error::unavailable("cannot look the token up: the metadata service does not answer");
            timeout(LOOKUP_PATIENCE, self.metadata()?.sync()).await.map_err(|_| unsure())?.map_err(|_| unsure())?;
            found = self.known(digest);
        }
        let pass = found.ok_or_else(|| self.stranger("the token is unknown, or has been revoked"))?;
        Ok(Caller { pass: Some(pass), from: Some(remote.address), may_be_node: false, ..self.itself() })
    }

    /// Counts the refusal of one who has no good token.
    fn stranger(&self, why: impl Into<String>) -> Error {
        self.count_refusal("unauthenticated");
        Error::new(ErrorCode::Unauthenticated, why)
    }

    fn known(&self, digest: Digest) -> Option<Arc<Pass>> {
        // Looked up under the lock, so that a revocation either shows here or finds the pass.
        let mut passes = self.0.passes.lock();
        let token = self.token(&digest)?;
        let pass = passes.entry(digest).or_insert_with(|| {
            let [requests, bytes] = [token.settings.max_requests, token.settings.max_bytes]
                .map(|rate| (rate > 0).then(|| RateLimit::new(rate, BURST)));
            Arc::new(Pass { token, digest, revoked: CancellationToken::new(), requests, bytes })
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
