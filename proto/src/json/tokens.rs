//! Writes tokens.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::units::format_duration;
use crate::wire::v1;
use crate::{Timestamp, duration_from_wire};

/// A token that has just been made or rotated, with its secret.
pub fn new_token<'a>(made: Option<&'a v1::Token>, secret: &'a str) -> impl Serialize + 'a {
    NewToken { secret, token: made.map(token) }
}

/// Tokens without their secrets.
pub fn tokens(tokens: &[v1::Token]) -> impl Serialize + '_ {
    Tokens { tokens: tokens.iter().map(token).collect() }
}

/// Who a caller is.
pub fn caller(own: Option<&v1::Token>) -> impl Serialize + '_ {
    let (token, grants) = own.map(token).map(|own| (own.name, own.grants)).unzip();
    let expires_at = own.and_then(|own| own.expires_at).map(|time| Timestamp::from(time).to_string());
    Caller { secured: own.is_some(), token, grants: grants.unwrap_or_default(), expires_at }
}

/// What a caller signs its requests to the SQS API with.
pub fn access_key(key: &v1::GetAccessKeyResponse) -> impl Serialize + '_ {
    AccessKey { access_key_id: &key.access_key_id, secret_access_key: &key.secret_access_key }
}

fn token(v1::Token { name, settings, created_at, expires_at }: &v1::Token) -> Token<'_> {
    let [created_at, expires_at] = [created_at, expires_at].map(|time| time.map(|it| Timestamp::from(it).to_string()));
    let settings = settings.as_ref();
    let lifetime = settings.and_then(|settings| duration_from_wire("lifetime", settings.lifetime?).ok());
    let grants = settings.into_iter().flat_map(|settings| &settings.grants);
    Token {
        name,
        grants: grants
            .map(|grant| Grant { right: grant.right().name().to_owned(), topics: grant.topics.clone() })
            .collect(),
        consumers: settings.map_or(&[], |settings| &settings.consumers),
        transactional_ids: settings.map_or(&[], |settings| &settings.transactional_ids),
        max_requests: settings.map_or(0, |settings| settings.max_requests),
        max_bytes: settings.map_or(0, |settings| settings.max_bytes),
        lifetime: lifetime.map(format_duration),
        claims: settings.map_or(&[], |settings| &settings.claims),
        certificates: settings.map_or(&[], |settings| &settings.certificates),
        created_at,
        expires_at,
    }
}

#[derive(Serialize, ToSchema)]
struct Token<'a> {
    name: &'a str,
    grants: Vec<Grant>,
    consumers: &'a [String],
    transactional_ids: &'a [String],
    max_requests: u64,
    max_bytes: u64,
    lifetime: Option<String>,
    claims: &'a [String],
    certificates: &'a [String],
    created_at: Option<String>,
    expires_at: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct Grant {
    #[schema(pattern = "^(produce|consume|admin|monitor)$")]
    pub(super) right: String,
    /// A name, a prefix followed by `*`, or `*` alone.
    #[schema(example = "orders.*")]
    pub(super) topics: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct NewToken<'a> {
    /// It is shown this once. It is empty for a token with claims or certificates.
    secret: &'a str,
    #[serde(flatten)]
    #[schema(value_type = Token)]
    token: Option<Token<'a>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Tokens<'a> {
    tokens: Vec<Token<'a>>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Caller<'a> {
    /// Whether the broker checks tokens.
    secured: bool,
    /// The token's name.
    token: Option<&'a str>,
    grants: Vec<Grant>,
    /// When its secret or its login ends.
    expires_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct AccessKey<'a> {
    access_key_id: &'a str,
    secret_access_key: &'a str,
}
