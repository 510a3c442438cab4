//! An issuer's keys. Those that are known stay good while it is down, and a new one is fetched when a token names it.

use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::jwk::{Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Header};
use parking_lot::Mutex;
use tidelog_proto::{Error, Result};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::issuer::{Client, Issuer};

/// A key that the issuer has withdrawn is refused after this long.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// However many tokens name unknown keys, the issuer is asked no more often.
const GAP: Duration = Duration::from_secs(1);

pub(crate) struct Keys {
    client: Client,
    known: Mutex<Vec<Key>>,
    /// Locked during a fetch.
    last_fetch: tokio::sync::Mutex<Option<Fetch>>,
}

struct Key {
    public: Jwk,
    withdrawn: CancellationToken,
}

struct Fetch {
    began_at: Instant,
    outcome: Result<(), String>,
}

impl Keys {
    pub(crate) fn new(issuer: Issuer) -> Result<Self, String> {
        Ok(Self { client: Client::new(issuer)?, known: Mutex::default(), last_fetch: Default::default() })
    }

    pub(crate) fn issuer(&self) -> &Issuer {
        &self.client.issuer
    }

    /// The known keys that may have signed a token with this header, each with the signal of its withdrawal.
    pub(crate) fn fitting(&self, header: &Header) -> Vec<(DecodingKey, CancellationToken)> {
        let fits = |Jwk { common, .. }: &Jwk| {
            (header.kid.is_none() || common.key_id == header.kid)
                && common.public_key_use.as_ref().is_none_or(|purpose| *purpose == PublicKeyUse::Signature)
                && common.key_algorithm.is_none_or(|only| only.to_string().parse().ok() == Some(header.alg))
        };
        let usable = |key: &Key| Some((DecodingKey::from_jwk(&key.public).ok()?, key.withdrawn.clone()));
        self.known.lock().iter().filter(|key| fits(&key.public)).filter_map(usable).collect()
    }

    /// Asks the issuer for its keys unless the header names a known one, and tells whether it has asked.
    pub(crate) async fn look_for(&self, header: &Header) -> Result<bool> {
        if header.kid.is_some() && self.known.lock().iter().any(|key| key.public.common.key_id == header.kid) {
            return Ok(false);
        }
        // Whoever asks has not logged in, so the cause is only logged.
        let unknown = |_| Error::unavailable("cannot get the OIDC issuer's keys; the broker's log says why");
        self.refresh().await.map(|()| true).map_err(unknown)
    }

    fn replace(&self, mut current: Vec<Jwk>) {
        let mut known = self.known.lock();
        known.extract_if(.., |key| !current.contains(&key.public)).for_each(|key| key.withdrawn.cancel());
        current.retain(|public| known.iter().all(|key| key.public != *public));
        known.extend(current.into_iter().map(|public| Key { public, withdrawn: CancellationToken::new() }));
    }

    pub(crate) async fn keep_fresh(self: Arc<Self>) {
        loop {
            sleep(if self.refresh().await.is_ok() { REFRESH_INTERVAL } else { RETRY_INTERVAL }).await;
        }
    }

    /// Calls that wait together share one fetch.
    async fn refresh(&self) -> Result<(), String> {
        let (asked_at, mut last) = (Instant::now(), self.last_fetch.lock().await);
        match &*last {
            Some(fetch) if fetch.began_at >= asked_at => return fetch.outcome.clone(),
            Some(fetch) => sleep_until(fetch.began_at + GAP).await,
            None => {}
        }
        let (began_at, outcome) = (Instant::now(), self.client.keys().await.map(|keys| self.replace(keys)));
        let (issuer, was_failing) = (self.issuer(), last.as_ref().is_some_and(|fetch| fetch.outcome.is_err()));
        match &outcome {
            Err(cause) if !was_failing => {
                tracing::warn!(%issuer, cause, "cannot get the OIDC issuer's keys; those that are known stay good")
            }
            Ok(()) if was_failing => tracing::info!(%issuer, "the OIDC issuer answers again"),
            _ => {}
        }
        last.insert(Fetch { began_at, outcome }).outcome.clone()
    }
}
