//! The access keys with which tokens sign requests, as AWS's SDKs do.
//!
//! Whoever checks a signature needs its secret, and the catalog has only a token's digest. So the secret is an HMAC of
//! that digest, under a key that brokers read from a file and that is stored nowhere else. The key's id is the digest.

use ring::hmac;
use tidelog_proto::access::{Digest, Secret};

/// Gives each token an access key.
#[derive(Clone, Debug)]
pub struct SigningKey(hmac::Key);

impl SigningKey {
    /// All brokers of a cluster need the same `secret`.
    pub fn new(secret: &Secret) -> Self {
        Self(hmac::Key::new(hmac::HMAC_SHA256, secret.reveal().as_bytes()))
    }

    pub(crate) fn secret_of(&self, token: Digest) -> String {
        hex::encode(hmac::sign(&self.0, &token.0))
    }
}

pub(crate) fn key_id_of(token: Digest) -> String {
    hex::encode_upper(token.0)
}

pub(crate) fn token_of(key_id: &str) -> Option<Digest> {
    hex::FromHex::from_hex(key_id).ok().map(Digest)
}
