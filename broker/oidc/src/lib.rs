//! Checks a company's OIDC tokens, by the public keys of their issuer. `docs/logins.md` says what is required of one.

mod issuer;
mod keys;

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::BoxFuture;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Header, Validation};
use serde_json::{Map, Value};
use tidelog_broker_engine::{Identity, IdentityProvider};
use tidelog_env::Task;
use tidelog_proto::access::Secret;
use tidelog_proto::{Error, ErrorCode, Result, Timestamp};

pub use self::issuer::Issuer;
use self::keys::Keys;

/// How far the issuer's clock may be ahead. A token's end has no such allowance, since the engine checks it again.
const SKEW_SECONDS: u64 = 60;

/// A provider, whose keys are kept fresh for as long as this lives.
#[derive(derive_more::Debug)]
#[debug("Oidc({})", keys.issuer())]
pub struct Oidc {
    keys: Arc<Keys>,
    audiences: Vec<String>,
    _refreshing: Task,
}

impl Oidc {
    /// It takes the tokens of `issuer` that are meant for one of `audiences`, and does not wait for the issuer.
    pub fn new(issuer: Issuer, audiences: Vec<String>) -> Result<Self, String> {
        let keys = Arc::new(Keys::new(issuer)?);
        Ok(Self { _refreshing: tidelog_env::spawn(keys.clone().keep_fresh()), keys, audiences })
    }

    async fn identify(&self, token: &str) -> Result<Identity> {
        let header = jsonwebtoken::decode_header(token).map_err(|_| refusal("is malformed, or is not signed"))?;
        // Whoever has the public key could make such a signature with it.
        if matches!(header.alg, Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512) {
            return Err(refusal("must be signed with a private key, and not with a shared secret"));
        }
        let verdict = match self.check(token, &header) {
            None if self.keys.look_for(&header).await? => self.check(token, &header),
            verdict => verdict,
        };
        verdict
            .ok_or_else(|| refusal("is not signed by any key of the issuer, with the algorithm that the key is for"))?
    }

    /// `None` if no known key has signed it.
    fn check(&self, token: &str, header: &Header) -> Option<Result<Identity>> {
        let mut rules = Validation::new(header.alg);
        (rules.leeway, rules.validate_nbf) = (SKEW_SECONDS, true);
        rules.set_issuer(&[self.keys.issuer()]);
        rules.set_audience(&self.audiences);
        rules.set_required_spec_claims(&["iss", "aud", "exp"]);
        self.keys.fitting(header).into_iter().find_map(|(key, withdrawn)| {
            let why = match jsonwebtoken::decode(token, &key, &rules).map_err(jsonwebtoken::errors::Error::into_kind) {
                Ok(decoded) => return Some(identity_in(&decoded.claims).map(|who| Identity { withdrawn, ..who })),
                Err(ErrorKind::ExpiredSignature) => "has expired".to_owned(),
                Err(ErrorKind::ImmatureSignature) => "is not valid yet".to_owned(),
                Err(ErrorKind::InvalidIssuer) => "is of another issuer".to_owned(),
                Err(ErrorKind::InvalidAudience) => "is for another audience".to_owned(),
                Err(ErrorKind::MissingRequiredClaim(claim)) => format!("has no valid `{claim}`"),
                Err(_) => return None,
            };
            Some(Err(refusal(&why)))
        })
    }
}

impl IdentityProvider for Oidc {
    fn verify<'a>(&'a self, token: &'a Secret) -> BoxFuture<'a, Result<Identity>> {
        Box::pin(self.identify(token.reveal()))
    }
}

fn identity_in(claims: &Map<String, Value>) -> Result<Identity> {
    // The library passes over a start that it cannot read.
    if claims.get("nbf").is_some_and(|start| !start.as_f64().is_some_and(|at| (0.0..1e15).contains(&at))) {
        return Err(refusal("has no valid `nbf`"));
    }
    let end = claims.get("exp").and_then(Value::as_f64).ok_or_else(|| refusal("has no valid `exp`"))?;
    let (subject, mut names) = (claims.get("sub").and_then(Value::as_str).unwrap_or_default(), BTreeSet::new());
    add_members(&mut names, "", claims);
    Ok(Identity {
        subject: subject.to_owned(),
        names,
        expires_at: Timestamp((end * 1000.0) as i64),
        withdrawn: Default::default(),
    })
}

/// A name with `=` in it could pass for another claim with another value.
fn add_members(names: &mut BTreeSet<String>, prefix: &str, members: &Map<String, Value>) {
    for (name, value) in members.iter().filter(|(name, _)| !name.contains('=')) {
        add(names, &format!("{prefix}{name}"), value);
    }
}

/// Adds `NAME=VALUE` for each element of a list and each word of a scope, and `NAME.INNER=VALUE` for an object.
fn add(names: &mut BTreeSet<String>, name: &str, value: &Value) {
    match value {
        Value::Null => {}
        Value::String(words) if ["scope", "scp"].contains(&name) => {
            names.extend(words.split(' ').map(|it| format!("{name}={it}")))
        }
        Value::String(text) => _ = names.insert(format!("{name}={text}")),
        Value::Bool(_) | Value::Number(_) => _ = names.insert(format!("{name}={value}")),
        Value::Array(values) => values.iter().for_each(|value| add(names, name, value)),
        Value::Object(members) => add_members(names, &format!("{name}."), members),
    }
}

fn refusal(why: &str) -> Error {
    Error::new(ErrorCode::Unauthenticated, format!("the OIDC token {why}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_scopes_and_nested_claims_each_give_names() {
        let claims = json!({
            "exp": 9, "sub": "a b", "scope": "read write", "groups": ["x"], "realm": {"roles": ["y"]}, "sub=a": "forged",
        });
        let identity = identity_in(claims.as_object().unwrap()).unwrap();
        let names = ["exp=9", "groups=x", "realm.roles=y", "scope=read", "scope=write", "sub=a b"];
        assert_eq!((identity.names, identity.expires_at), (names.map(str::to_owned).into(), Timestamp(9_000)));
    }
}
