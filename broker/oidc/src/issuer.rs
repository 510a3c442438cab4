//! An issuer's address, and the two documents that lead to its keys.

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use jsonwebtoken::jwk::Jwk;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use url::{Host, Url};

const DOCUMENT_BYTES: usize = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(3);

/// The URL that a provider's tokens have as their `iss`, to the letter.
#[derive(Clone, Debug, derive_more::Display)]
pub struct Issuer(String);

impl FromStr for Issuer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let is_issuer = Url::parse(text).is_ok_and(|url| is_guarded(&url) && url.query().is_none());
        is_issuer.then(|| Self(text.to_owned())).ok_or("expected a URL with https://, or one with http:// on loopback")
    }
}

/// Whoever can change the keys on their way can be anybody.
fn is_guarded(url: &Url) -> bool {
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        name => name == Some(Host::Domain("localhost")),
    };
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback)
}

#[derive(Deserialize)]
struct Discovery {
    issuer: String,
    jwks_uri: String,
}

#[derive(Deserialize)]
struct KeySet {
    keys: Vec<Value>,
}

/// Asks an issuer.
pub(crate) struct Client {
    pub(crate) issuer: Issuer,
    http: reqwest::Client,
}

impl Client {
    pub(crate) fn new(issuer: Issuer) -> Result<Self, String> {
        // It fails only if the process has a provider already.
        drop(Arc::unwrap_or_clone(tidelog_env::tls::provider()).install_default());
        let http = reqwest::Client::builder().timeout(PATIENCE).https_only(issuer.0.starts_with("https:")).build();
        Ok(Self { issuer, http: http.map_err(|error| explained(&error))? })
    }

    /// Those of its keys that are of a known kind.
    pub(crate) async fn keys(&self) -> Result<Vec<Jwk>, String> {
        let own = &self.issuer.0;
        let Discovery { issuer, jwks_uri } =
            self.get(&format!("{}/.well-known/openid-configuration", own.trim_end_matches('/'))).await?;
        if issuer != *own {
            return Err(format!("it calls itself {issuer:?}; give --oidc-issuer exactly that"));
        }
        let KeySet { keys } = self.get(&jwks_uri).await?;
        Ok(keys.into_iter().filter_map(|key| serde_json::from_value(key).ok()).collect())
    }

    async fn get<T: DeserializeOwned>(&self, url: &str) -> Result<T, String> {
        let url = Url::parse(url).ok().filter(is_guarded).ok_or_else(|| format!("{url:?} is no URL with https://"))?;
        let answer = self.http.get(url.clone()).send().await.and_then(reqwest::Response::error_for_status);
        let (mut answer, mut body) = (answer.map_err(|error| explained(&error))?, Vec::new());
        while let Some(piece) = answer.chunk().await.map_err(|error| explained(&error))? {
            body.extend(piece);
            if body.len() > DOCUMENT_BYTES {
                return Err(format!("{url} has over {DOCUMENT_BYTES} bytes"));
            }
        }
        serde_json::from_slice(&body).map_err(|error| format!("{url} is not what OIDC prescribes: {error}"))
    }
}

fn explained(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    Vec::from_iter(causes.map(ToString::to_string)).join(": ")
}
