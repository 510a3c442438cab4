//! Tokens, under the digests of their secrets.

use std::sync::Arc;

use bytes::Bytes;
use tidelog_proto::access::{Digest, Token};

use super::Catalog;

/// One secret of a token. A token that has been rotated has two.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Credential {
    /// Of the secret. For a token that has none, it is of one that nobody was told.
    pub digest: Digest,
    /// With the end of this secret.
    pub token: Arc<Token>,
    /// Whether the token has a newer one.
    pub is_replaced: bool,
    /// What checks a SCRAM login, and cannot make one. Empty for a secret of the first format.
    pub scram: Bytes,
}

impl Catalog {
    /// The secret with this digest.
    pub fn credential(&self, digest: &Digest) -> Option<&Arc<Credential>> {
        self.tokens.get(digest)
    }

    /// All secrets, in no useful order.
    pub fn credentials(&self) -> impl ExactSizeIterator<Item = &Arc<Credential>> {
        self.tokens.values()
    }

    /// The secrets of one token.
    pub fn credentials_of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Arc<Credential>> {
        self.credentials().filter(move |it| it.token.name == name)
    }
}
