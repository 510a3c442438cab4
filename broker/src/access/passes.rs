//! The tokens that are in use at this broker: what each has spent, and the signal that ends its streams.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tidelog_proto::access::{Digest, Secret, Token, TokenSettings};
use tidelog_proto::{Error, ErrorCode, Result};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::budget::Budget;
use crate::Access;
use crate::core::Core;

/// What logs call the token of `--admin-token-file`. No token of the cluster can have this name.
const FILE_TOKEN: &str = "(file)";

/// How long a call waits to learn whether a token that this broker does not know has just been made.
const LOOKUP_PATIENCE: Duration = Duration::from_secs(2);

/// Shared by all calls with one token.
pub(super) struct Pass {
    pub(super) token: Arc<Token>,
    pub(super) revoked: CancellationToken,
    pub(super) requests: Option<Budget>,
    pub(super) bytes: Option<Budget>,
}

#[derive(Default)]
pub(crate) struct Passes(Mutex<BTreeMap<Digest, Arc<Pass>>>);

impl Passes {
    pub(super) async fn find(core: &Core, secret: &Secret) -> Result<Arc<Pass>> {
        let digest = secret.digest();
        let mut found = Self::known(core, digest);
        if found.is_none() && secret.looks_issued() {
            let unsure = || Error::unavailable("cannot look the token up: the metadata service does not answer");
            timeout(LOOKUP_PATIENCE, core.metadata()?.sync()).await.map_err(|_| unsure())?.map_err(|_| unsure())?;
            found = Self::known(core, digest);
        }
        found.ok_or_else(|| Error::new(ErrorCode::Unauthenticated, "the token is unknown, or has been revoked"))
    }

    fn known(core: &Core, digest: Digest) -> Option<Arc<Pass>> {
        // Looked up under the lock, so that a revocation either shows here or finds the pass.
        let mut passes = core.passes().0.lock();
        let token = token(core, &digest)?;
        let pass = passes.entry(digest).or_insert_with(|| {
            let [requests, bytes] = [token.settings.max_requests, token.settings.max_bytes].map(Budget::new);
            Arc::new(Pass { token, revoked: CancellationToken::new(), requests, bytes })
        });
        Some(pass.clone())
    }

    /// Ends the passes of tokens that go.
    pub(crate) async fn follow_tokens(core: Core) {
        let (Access::Tokens(mut from_file), Ok(metadata)) = (core.config().access.clone(), core.metadata()) else {
            return;
        };
        let mut catalogs = metadata.watch();
        loop {
            let seen = catalogs.borrow_and_update().counters().revoked_tokens;
            for (_, pass) in core.passes().0.lock().extract_if(.., |digest, _| token(&core, digest).is_none()) {
                pass.revoked.cancel();
            }
            tokio::select! {
                Ok(()) = from_file.changed() => {}
                () = async { drop(catalogs.wait_for(|now| now.counters().revoked_tokens != seen).await) } => {}
            }
        }
    }
}

fn token(core: &Core, digest: &Digest) -> Option<Arc<Token>> {
    match &core.config().access {
        Access::Tokens(from_file) if from_file.borrow().as_ref() == Some(digest) => {
            Some(Arc::new(Token { name: FILE_TOKEN.to_owned(), settings: TokenSettings::all(), created_at: None }))
        }
        _ => core.metadata().ok()?.catalog().token(digest).cloned(),
    }
}
