//! A company's provider of identities, as far as a broker knows it.

use std::collections::BTreeSet;
use std::fmt::Debug;

use futures::future::BoxFuture;
use tidelog_proto::access::Secret;
use tidelog_proto::{Result, Timestamp};
use tokio_util::sync::CancellationToken;

/// Checks OIDC tokens. It is a trait since the real one fetches its keys outside the simulated world.
pub trait IdentityProvider: Debug + Send + Sync {
    /// Fails with `unauthenticated` for a bad token, and with `unavailable` if that cannot be told.
    fn verify<'a>(&'a self, token: &'a Secret) -> BoxFuture<'a, Result<Identity>>;
}

/// Whom a provider or a certificate vouches for.
#[derive(Clone, Debug)]
pub struct Identity {
    /// What logs call them.
    pub subject: String,
    /// What tokens may be for: each claim as `NAME=VALUE`, or each name of the certificate.
    pub names: BTreeSet<String>,
    /// The end of the login.
    pub expires_at: Timestamp,
    /// Cancelled if the provider withdraws the key that vouches for them.
    pub withdrawn: CancellationToken,
}
