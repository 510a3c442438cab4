//! Reads a request for a token, and writes tokens.

use serde::Serialize;
use utoipa::ToSchema;

use super::read::Json;
use super::values::{choice, fields, list, texts};
use crate::wire::v1;
use crate::{Error, Result, Timestamp};

/// `{"name": "shop", "grants": [{"right": "produce", "topics": "orders"}]}`, with any limits.
pub fn parse_token(body: &[u8]) -> Result<v1::CreateTokenRequest> {
    let [name, grants, consumers, max_requests, max_bytes] =
        fields(body, ["name", "grants", "consumers", "max_requests", "max_bytes"])?;
    let settings = v1::TokenSettings {
        grants: grants.read(|grants| list(grants, grant))?.unwrap_or_default(),
        consumers: consumers.read(texts)?.unwrap_or_default(),
        max_requests: max_requests.read(Json::count)?.unwrap_or_default(),
        max_bytes: max_bytes.read(Json::size)?.unwrap_or_default(),
    };
    Ok(v1::CreateTokenRequest { name: name.read(Json::text)?.unwrap_or_default().into(), settings: Some(settings) })
}

fn grant(value: Json<'_>) -> Result<v1::Grant> {
    let [right, topics] = value.fields(["right", "topics"])?;
    let incomplete = || Error::invalid(r#"a grant has both fields of {"right": "consume", "topics": "orders.*"}"#);
    let (right, topics) = right.read(choice::<v1::Right>)?.zip(topics.read(Json::text)?).ok_or_else(incomplete)?;
    Ok(v1::Grant { right: right.into(), topics: topics.into() })
}

/// A token that has just been made, with its secret.
pub fn new_token(created: &v1::CreateTokenResponse) -> impl Serialize + '_ {
    NewToken { secret: &created.secret, token: created.token.as_ref().map(token) }
}

/// Tokens without their secrets.
pub fn tokens(tokens: &[v1::Token]) -> impl Serialize + '_ {
    Tokens { tokens: tokens.iter().map(token).collect() }
}

/// Who a caller is.
pub fn caller(own: Option<&v1::Token>) -> impl Serialize + '_ {
    let (token, grants) = own.map(token).map(|own| (own.name, own.grants)).unzip();
    Caller { secured: own.is_some(), token, grants: grants.unwrap_or_default() }
}

fn token(v1::Token { name, settings, created_at }: &v1::Token) -> Token<'_> {
    let (settings, created_at) = (settings.as_ref(), created_at.map(|time| Timestamp::from(time).to_string()));
    let grants = settings.into_iter().flat_map(|settings| &settings.grants);
    Token {
        name,
        grants: grants.map(|grant| Grant { right: grant.right().name(), topics: &grant.topics }).collect(),
        consumers: settings.map_or(&[], |settings| &settings.consumers),
        max_requests: settings.map_or(0, |settings| settings.max_requests),
        max_bytes: settings.map_or(0, |settings| settings.max_bytes),
        created_at,
    }
}

#[derive(Serialize, ToSchema)]
struct Token<'a> {
    name: &'a str,
    grants: Vec<Grant<'a>>,
    consumers: &'a [String],
    max_requests: u64,
    max_bytes: u64,
    created_at: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Grant<'a> {
    #[schema(pattern = "^(produce|consume|admin|monitor)$")]
    right: &'a str,
    /// A name, a prefix followed by `*`, or `*` alone.
    #[schema(example = "orders.*")]
    topics: &'a str,
}

#[derive(Serialize, ToSchema)]
pub(super) struct NewToken<'a> {
    /// It is shown this once.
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
    grants: Vec<Grant<'a>>,
}
