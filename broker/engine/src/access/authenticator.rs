//! Finds out who calls: by a token's secret, an access key, SCRAM, an OIDC token or a client certificate.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_env::network::Peer;
use tidelog_env::{Env, Task};
use tidelog_metadata::{Credential, MetadataClient};
use tidelog_node::server::Remote;
use tidelog_proto::access::{Digest, Secret, Token, TokenSettings};
use tidelog_proto::units::quoted;
use tidelog_proto::{Error, ErrorCode, Result, Timestamp};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::Caller;
use super::passes::{EXPIRED, LOGIN_EXPIRED, Pass, Passes, Shown, has_expired};
use super::scram::{Challenge, ScramHash};
use crate::catalogs;
use crate::config::{Access, BrokerConfig};
use crate::identity::{Identity, IdentityProvider};
use crate::metrics::Metrics;
use crate::signing::{self, SigningKey};

/// What logs call the token of `--admin-token-file`. No token of the cluster can have this name.
const FILE_TOKEN: &str = "(file)";

/// How long a call waits to learn whether a token that this broker does not know has just been made.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

/// A call is refused from the moment of its token's end, and an open stream ends this much later at most.
const REVIEW_INTERVAL: Duration = Duration::from_millis(500);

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
    env: Env,
    access: Access,
    signing_key: Option<SigningKey>,
    provider: Option<Arc<dyn IdentityProvider>>,
    metrics: Metrics,
    /// Until it is set, only the admin token of the file is known.
    metadata: OnceLock<MetadataClient>,
    /// Tokens are looked up under this lock, so that a revocation either shows then or finds the pass.
    passes: Mutex<Passes>,
    /// Says that a pass with an end is in use.
    has_ends: Notify,
}

impl Authenticator {
    pub(crate) fn new(env: &Env, config: &BrokerConfig, metrics: Metrics) -> Self {
        let BrokerConfig { access, signing_key, identity_provider: provider, .. } = config.clone();
        let (metadata, passes, has_ends) = Default::default();
        Self(Arc::new(Inner { env: env.clone(), access, signing_key, provider, metrics, metadata, passes, has_ends }))
    }

    /// The broker itself.
    pub fn itself(&self) -> Caller {
        Caller { authenticator: self.clone(), pass: None, from: None, may_be_node: true, memory: Default::default() }
    }

    /// The one at `remote`, if this broker asks no token of it.
    pub fn without_token(&self, remote: &Remote) -> Option<Caller> {
        let needs_token = matches!(self.0.access, Access::Tokens(_)) && remote.peer != Peer::Node;
        let (from, may_be_node) = (Some(remote.address), remote.peer != Peer::Client);
        (!needs_token).then(|| Caller { from, may_be_node, ..self.itself() })
    }

    /// The one at `remote` who shows `secret`, which may be an OIDC token.
    pub async fn with_token(&self, remote: &Remote, secret: Result<Secret>) -> Result<Caller> {
        let secret = secret.map_err(|error| self.stranger(error.message))?;
        let digest = secret.digest();
        if !secret.looks_like_jwt() || self.token(&digest).is_some() {
            return self.with_digest(remote, digest, secret.looks_issued()).await;
        }
        let verify = async {
            let none = || self.stranger("this broker takes no OIDC tokens; start it with --oidc-issuer");
            let verified = self.0.provider.as_ref().ok_or_else(none)?.verify(&secret).await;
            verified.map_err(|it| if it.code == ErrorCode::Unauthenticated { self.stranger(it.message) } else { it })
        };
        Box::pin(self.with_login(remote, Shown::Oidc(digest), verify)).await
    }

    /// The one at `remote`, if they have shown a certificate.
    pub async fn with_certificate(&self, remote: &Remote) -> Option<Result<Caller>> {
        let certificate = remote.certificate.as_ref()?;
        let describe = async {
            let (names, subject) = (certificate.names.iter().cloned().collect(), certificate.names.first().cloned());
            let expires_at = Timestamp(certificate.expires_at.saturating_mul(1000));
            Ok(Identity { subject: subject.unwrap_or_default(), names, expires_at, withdrawn: Default::default() })
        };
        Some(Box::pin(self.with_login(remote, Shown::Certificate(certificate.clone()), describe)).await)
    }

    /// The one at `remote` who says that they have this access key.
    pub async fn with_access_key(&self, remote: &Remote, key_id: &str) -> Result<Signer> {
        let key = self.signing_key().map_err(|error| self.stranger(error.message))?;
        let digest = signing::token_of(key_id);
        let digest =
            digest.ok_or_else(|| self.stranger("this is no access key; `tidelog token access-key` prints one"))?;
        Ok(Signer { caller: self.with_digest(remote, digest, true).await?, secret: key.secret_of(digest) })
    }

    /// The answer to a client's first message of SCRAM. It is the same whether or not the token exists.
    pub fn challenge(&self, hash: ScramHash, first: &[u8]) -> Result<Challenge> {
        let nonce = [(); 3].map(|()| self.0.env.random.next_u64());
        Challenge::new(hash, first, nonce).ok_or_else(|| self.stranger("this is no first message of SCRAM"))
    }

    /// The one at `remote` who gives this `answer` to a challenge, and the server's last message for them.
    pub async fn with_scram(&self, remote: &Remote, challenge: &Challenge, answer: &[u8]) -> Result<(Caller, String)> {
        let proof = challenge.proof_in(answer).ok_or_else(|| self.stranger("this is no last message of SCRAM"))?;
        let find = || {
            let catalog = self.0.metadata.get()?.catalog();
            catalog.credentials_of(&challenge.user).find_map(|it| Some((it.digest, proof.check(&it.scram)?)))
        };
        let wrong =
            "the user must be a token's name, and the password its secret; rotate a token that is older than SCRAM";
        let (digest, last) = self.look_up(find).await?.ok_or_else(|| self.stranger(wrong))?;
        Ok((self.with_digest(remote, digest, false).await?, last))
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

    async fn with_digest(&self, remote: &Remote, digest: Digest, may_be_new: bool) -> Result<Caller> {
        let find = || {
            let mut passes = self.0.passes.lock();
            Some(passes.of_secret(digest, self.token(&digest)?))
        };
        let found = if may_be_new { self.look_up(find).await? } else { find() };
        let pass = found.ok_or_else(|| self.stranger("the token is unknown, or has been revoked"))?;
        self.admit(remote, pass, EXPIRED)
    }

    /// `identify` is awaited only if what is `shown` is not known yet.
    async fn with_login(
        &self,
        remote: &Remote,
        shown: Shown,
        identify: impl Future<Output = Result<Identity>>,
    ) -> Result<Caller> {
        let (metadata, is_oidc) = (self.metadata()?, matches!(shown, Shown::Oidc(_)));
        let changes = metadata.catalog().counters().token_changes;
        let known = self.0.passes.lock().of_login(&(shown.clone(), changes), self.now());
        if let Some(pass) = known {
            return self.admit(remote, pass, LOGIN_EXPIRED);
        }
        let who = identify.await?;
        let is_role = |Credential { token, .. }: &Credential| {
            let names = if is_oidc { &token.settings.claims } else { &token.settings.certificates };
            names.iter().any(|name| who.names.contains(name)) && !has_expired(token, self.now())
        };
        let find = || {
            let (mut passes, catalog) = (self.0.passes.lock(), metadata.catalog());
            let roles = catalog.credentials().filter(|it| is_role(it));
            let roles = roles.map(|it| passes.of_secret(it.digest, it.token.clone())).collect();
            passes.add_login((shown.clone(), catalog.counters().token_changes), &who, roles)
        };
        let pass = self.look_up(find).await?.ok_or_else(|| {
            let (subject, flag) = (quoted(&who.subject), if is_oidc { "--claim" } else { "--certificate" });
            self.stranger(format!("no token is for {subject}; make one with `tidelog token create {flag}`"))
        })?;
        self.admit(remote, pass, LOGIN_EXPIRED)
    }

    fn admit(&self, remote: &Remote, pass: Arc<Pass>, if_expired: &str) -> Result<Caller> {
        if pass.token.expires_at.is_some() {
            self.0.has_ends.notify_one();
            if has_expired(&pass.token, self.now()) {
                return Err(self.stranger(if_expired));
            }
        }
        Ok(Caller { pass: Some(pass), from: Some(remote.address), may_be_node: false, ..self.itself() })
    }

    /// What `find` finds, if need be after this broker has caught up with the tokens that have just been made.
    async fn look_up<T>(&self, find: impl Fn() -> Option<T>) -> Result<Option<T>> {
        if let Some(found) = find() {
            return Ok(Some(found));
        }
        let unsure = || Error::unavailable("cannot look the token up: the metadata service does not answer");
        timeout(LOOKUP_PATIENCE, self.metadata()?.sync()).await.map_err(|_| unsure())?.map_err(|_| unsure())?;
        Ok(find())
    }

    /// Counts the refusal of one who has no good token.
    fn stranger(&self, why: impl Into<String>) -> Error {
        self.count_refusal("unauthenticated");
        Error::new(ErrorCode::Unauthenticated, why)
    }

    fn now(&self) -> Timestamp {
        self.0.env.clock.now().into()
    }

    fn token(&self, digest: &Digest) -> Option<Arc<Token>> {
        match &self.0.access {
            Access::Tokens(from_file) if from_file.borrow().as_ref() == Some(digest) => {
                let (name, settings) = (FILE_TOKEN.to_owned(), TokenSettings::all());
                Some(Arc::new(Token { name, settings, created_at: None, expires_at: None }))
            }
            _ => Some(self.0.metadata.get()?.catalog().credential(digest)?.token.clone()),
        }
    }

    /// Accepts the cluster's tokens from now on. The task ends the passes of those that go or expire.
    pub(crate) fn connect(&self, metadata: &MetadataClient) -> Task {
        let (this, mut catalogs) = (self.clone(), self.0.metadata.get_or_init(|| metadata.clone()).watch());
        tidelog_env::spawn(async move {
            let Access::Tokens(mut from_file) = this.0.access.clone() else { return };
            loop {
                let seen = catalogs.borrow_and_update().counters().token_changes;
                let has_ends = this.0.passes.lock().review(|digest| this.token(digest), seen, this.now());
                tokio::select! {
                    Ok(()) = from_file.changed() => {}
                    () = async { drop(catalogs.wait_for(|now| now.counters().token_changes != seen).await) } => {}
                    () = this.0.has_ends.notified(), if !has_ends => {}
                    () = sleep(REVIEW_INTERVAL), if has_ends => {}
                }
            }
        })
    }
}
