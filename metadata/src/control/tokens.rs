//! Adds and removes tokens.

use std::sync::Arc;

use tidelog_proto::access::{Digest, Token};
use tidelog_proto::limits;

use super::conflict;
use crate::{Catalog, Change, Counters, Refusal};

/// A repeat knows its own success by the digest.
pub(super) fn create(draft: &mut Catalog, digest: Digest, token: Arc<Token>) -> Result<(), Refusal> {
    if draft.token(&digest).is_some() {
        return Ok(());
    }
    if draft.tokens().any(|(_, other)| other.name == token.name) {
        return Err(conflict(format!("there is a token called {:?}; revoke it, or choose another name", token.name)));
    }
    if draft.tokens().len() >= limits::TOKENS {
        return Err(conflict(format!("a cluster may have {} tokens; revoke one first", limits::TOKENS)));
    }
    draft.apply(Change::Token(digest, token));
    Ok(())
}

pub(super) fn revoke(draft: &mut Catalog, digest: Digest) {
    if draft.token(&digest).is_some() {
        let counters = draft.counters();
        draft.apply(Change::Counters(Counters { revoked_tokens: counters.revoked_tokens + 1, ..counters }));
        draft.apply(Change::TokenRemoved(digest));
    }
}
