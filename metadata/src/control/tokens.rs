//! Adds, rotates and removes tokens. A repeat knows its own success by the digest.

use std::sync::Arc;

use tidelog_proto::access::Digest;
use tidelog_proto::limits;

use super::conflict;
use crate::{Catalog, Change, Counters, Credential, Refusal};

pub(super) fn create(draft: &mut Catalog, credential: Arc<Credential>) -> Result<(), Refusal> {
    let name = &credential.token.name;
    if draft.credential(&credential.digest).is_some() {
        return Ok(());
    }
    if draft.credentials_of(name).next().is_some() {
        return Err(conflict(format!("there is a token called {name:?}; revoke it, or choose another name")));
    }
    if draft.credentials().filter(|it| !it.is_replaced).count() >= limits::TOKENS {
        return Err(conflict(format!("a cluster may have {} tokens; revoke one first", limits::TOKENS)));
    }
    if credential.token.settings.is_for_logins() {
        tell_brokers(draft);
    }
    draft.apply(Change::Token(credential));
    Ok(())
}

pub(super) fn rotate(draft: &mut Catalog, former: Arc<Credential>, next: Arc<Credential>) -> Result<(), Refusal> {
    if draft.credential(&next.digest).is_some() {
        return Ok(());
    }
    if draft.credential(&former.digest).is_none_or(|present| present.is_replaced) {
        return Err(conflict(format!("token {:?} has been rotated or revoked meanwhile", former.token.name)));
    }
    revoke(draft, former.digest);
    [former, next].into_iter().for_each(|credential| draft.apply(Change::Token(credential)));
    Ok(())
}

/// Removes both secrets of the token that has this one.
pub(super) fn revoke(draft: &mut Catalog, digest: Digest) {
    let Some(found) = draft.credential(&digest) else { return };
    for digest in Vec::from_iter(draft.credentials_of(&found.token.name).map(|it| it.digest)) {
        draft.apply(Change::TokenRemoved(digest));
    }
    tell_brokers(draft);
}

/// Has them look again at who may do what.
fn tell_brokers(draft: &mut Catalog) {
    let counters = draft.counters();
    draft.apply(Change::Counters(Counters { token_changes: counters.token_changes + 1, ..counters }));
}
