//! Tokens: their secrets, and what they allow.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use sha2::{Digest as _, Sha256};

use crate::units::{duration_within, quoted};
use crate::wire::v1;
pub use crate::wire::v1::Right;
use crate::{Error, Result, Timestamp, check_group_name, check_name, duration_from_wire, duration_to_wire, limits};

/// How the secrets that brokers make begin, so that a scanner for leaks can know them.
const SECRET_PREFIX: &str = "tidelog_";

/// The claims and certificates of one token.
const LOGINS_BYTES: usize = 4 << 10;

/// What a caller shows. It does not print.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(String);

impl Secret {
    /// An OIDC token with many groups is long.
    const LENGTHS: std::ops::RangeInclusive<usize> = 24..=12 << 10;

    /// One made of these bytes, which must be unguessable.
    pub fn of_random(bytes: [u8; 32]) -> Self {
        Self(format!("{SECRET_PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes)))
    }

    /// Whether a broker may have made it.
    pub fn looks_issued(&self) -> bool {
        self.0.starts_with(SECRET_PREFIX)
    }

    /// Whether it has the form of a JSON web token: three parts, of which the first is an object in Base64.
    pub fn looks_like_jwt(&self) -> bool {
        self.0.starts_with("ey") && self.0.split('.').count() == 3
    }

    /// The text itself.
    pub fn reveal(&self) -> &str {
        &self.0
    }

    /// What is kept of it. A secret is too long to be guessed, so a fast hash will do.
    pub fn digest(&self) -> Digest {
        Digest(Sha256::digest(&self.0).into())
    }
}

impl FromStr for Secret {
    type Err = Error;

    /// Space around it, such as a file's last newline, is no part of it.
    fn from_str(text: &str) -> Result<Self> {
        let (text, (least, most)) = (text.trim_start_matches('\u{feff}').trim(), Self::LENGTHS.into_inner());
        if !Self::LENGTHS.contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::invalid(format!(
                "a token is {least} to {most} printable ASCII characters, with no space"
            )));
        }
        Ok(Self(text.to_owned()))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// The SHA-256 of a secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Digest(pub [u8; 32]);

impl Right {
    const NAMES: [(Self, &str); 4] =
        [(Self::Produce, "produce"), (Self::Consume, "consume"), (Self::Admin, "admin"), (Self::Monitor, "monitor")];

    /// As REST and the command line have it.
    pub fn name(self) -> &'static str {
        Self::NAMES.iter().find(|(right, _)| *right == self).map_or("unknown", |(_, name)| name)
    }

    fn includes(self, other: Self) -> bool {
        self == other || self == Self::Admin || other == Self::Monitor
    }
}

impl FromStr for Right {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::NAMES.iter().find(|(_, name)| *name == text).map(|(right, _)| *right);
        found.ok_or_else(|| crate::json::unknown_name("right", text, &Self::NAMES.map(|(_, name)| name)))
    }
}

/// A name, a prefix followed by `*`, or `*` alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern(String);

impl Pattern {
    /// Only `*` matches this, since no name is empty.
    pub const EVERYTHING: &str = "";

    /// One for groups, subscriptions or transactional ids, whose names may have characters that a topic's may not.
    pub fn of_consumers(text: &str) -> Result<Self> {
        let prefix = text.strip_suffix('*').unwrap_or(text);
        text.parse().or_else(|error| match check_group_name(prefix) {
            Ok(()) if !prefix.contains('*') => Ok(Self(text.to_owned())),
            _ => Err(error),
        })
    }

    /// Whether it is this name, or a prefix of it.
    pub fn matches(&self, name: &str) -> bool {
        self.0.strip_suffix('*').map_or(self.0 == name, |prefix| name.starts_with(prefix))
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let example = text.strip_suffix('*').map_or_else(|| text.to_owned(), |prefix| format!("{prefix}x"));
        let wrong = |_| Error::invalid(format!("{} is neither a name nor a prefix such as \"orders.*\"", quoted(text)));
        check_name("topic", &example).map(|()| Self(text.to_owned())).map_err(wrong)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// What a token allows. The fields are described in `tokens.proto`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[expect(missing_docs, reason = "described once, in the API reference")]
pub struct TokenSettings {
    pub grants: Vec<(Right, Pattern)>,
    pub consumers: Vec<Pattern>,
    pub transactional_ids: Vec<Pattern>,
    pub max_requests: u64,
    pub max_bytes: u64,
    pub lifetime: Option<Duration>,
    pub claims: Vec<String>,
    pub certificates: Vec<String>,
}

impl TokenSettings {
    /// The longest lifetime, and the longest overlap of a rotation.
    pub const LONGEST_TIME: Duration = Duration::from_secs(3650 * 24 * 3600);

    /// Whether it stands for those who log in with claims or certificates, and so has no secret.
    pub fn is_for_logins(&self) -> bool {
        !(self.claims.is_empty() && self.certificates.is_empty())
    }

    /// Everything, without limits.
    pub fn all() -> Self {
        Self { grants: vec![(Right::Admin, Pattern("*".to_owned()))], ..Self::default() }
    }

    /// Whether it has `right` on a topic, or on [`Pattern::EVERYTHING`].
    pub fn allows(&self, right: Right, topic: &str) -> bool {
        self.grants.iter().any(|(granted, topics)| granted.includes(right) && topics.matches(topic))
    }

    /// Whether it has `right` on any topic at all.
    pub fn allows_somewhere(&self, right: Right) -> bool {
        self.grants.iter().any(|(granted, _)| granted.includes(right))
    }

    /// Whether it may use a group or a subscription of this name.
    pub fn allows_consumer(&self, name: &str) -> bool {
        self.consumers.is_empty() || self.consumers.iter().any(|pattern| pattern.matches(name))
    }

    /// Whether it may use this transactional id, and so fence whoever else does.
    pub fn allows_transactional_id(&self, name: &str) -> bool {
        self.allows(Right::Admin, Pattern::EVERYTHING)
            || self.transactional_ids.iter().any(|pattern| pattern.matches(name))
    }
}

impl TryFrom<v1::TokenSettings> for TokenSettings {
    type Error = Error;

    fn try_from(wire: v1::TokenSettings) -> Result<Self> {
        let v1::TokenSettings {
            grants,
            consumers,
            transactional_ids,
            max_requests,
            max_bytes,
            lifetime,
            claims,
            certificates,
        } = wire;
        check_logins(&claims, &certificates)?;
        let lifetimes = Duration::from_secs(1)..=Self::LONGEST_TIME;
        let lifetime = lifetime
            .map(|it| duration_within("lifetime", duration_from_wire("lifetime", it)?, lifetimes))
            .transpose()?;
        if grants.is_empty() || grants.len().max(consumers.len()).max(transactional_ids.len()) > limits::GRANTS {
            return Err(Error::invalid(format!(
                "a token has 1 to {0} grants, and at most {0} consumers and {0} transactional ids",
                limits::GRANTS
            )));
        }
        let grants = grants.iter().map(|grant| match grant.right() {
            Right::Unspecified => Err(Error::invalid("a grant's `right` is missing, or unknown to this release")),
            right => Ok((right, grant.topics.parse()?)),
        });
        let patterns = |texts: Vec<String>| texts.iter().map(|text| Pattern::of_consumers(text)).collect::<Result<_>>();
        let (consumers, transactional_ids) = (patterns(consumers)?, patterns(transactional_ids)?);
        let grants = grants.collect::<Result<_>>()?;
        Ok(Self { grants, consumers, transactional_ids, max_requests, max_bytes, lifetime, claims, certificates })
    }
}

fn check_logins(claims: &[String], certificates: &[String]) -> Result<()> {
    let all = || claims.iter().chain(certificates);
    if all().count() > limits::GRANTS || all().map(String::len).sum::<usize>() > LOGINS_BYTES {
        let most = limits::GRANTS;
        return Err(Error::invalid(format!(
            "a token has at most {most} claims and certificates, of {LOGINS_BYTES} bytes in all"
        )));
    }
    let is_claim = |text: &str| text.split_once('=').is_some_and(|(name, value)| !name.is_empty() && !value.is_empty());
    if let Some(wrong) = claims.iter().find(|claim| !is_claim(claim)) {
        return Err(Error::invalid(format!("{} is no claim such as \"groups=billing\"", quoted(wrong))));
    }
    let wrong = all().find(|text| text.is_empty() || text.contains(char::is_control));
    wrong.map_or(Ok(()), |wrong| Err(Error::invalid(format!("{} is empty, or has a control character", quoted(wrong)))))
}

impl From<TokenSettings> for v1::TokenSettings {
    fn from(settings: TokenSettings) -> Self {
        let TokenSettings {
            grants,
            consumers,
            transactional_ids,
            max_requests,
            max_bytes,
            lifetime,
            claims,
            certificates,
        } = settings;
        let grants = grants.into_iter().map(|(right, topics)| v1::Grant { right: right.into(), topics: topics.0 });
        let [consumers, transactional_ids] =
            [consumers, transactional_ids].map(|all| all.into_iter().map(|pattern| pattern.0).collect());
        let (grants, lifetime) = (grants.collect(), lifetime.map(duration_to_wire));
        Self { grants, consumers, transactional_ids, max_requests, max_bytes, lifetime, claims, certificates }
    }
}

/// A token, without its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    /// What logs call it.
    pub name: String,
    /// What it allows.
    pub settings: TokenSettings,
    /// `None` for one from a file.
    pub created_at: Option<Timestamp>,
    /// From then on it is refused.
    pub expires_at: Option<Timestamp>,
}

impl TryFrom<v1::Token> for Token {
    type Error = Error;

    fn try_from(v1::Token { name, settings, created_at, expires_at }: v1::Token) -> Result<Self> {
        check_name("token", &name)?;
        let [created_at, expires_at] = [created_at, expires_at].map(|time| time.map(Into::into));
        Ok(Self { name, settings: settings.unwrap_or_default().try_into()?, created_at, expires_at })
    }
}

impl From<Token> for v1::Token {
    fn from(Token { name, settings, created_at, expires_at }: Token) -> Self {
        let [created_at, expires_at] = [created_at, expires_at].map(|time| time.map(Into::into));
        Self { name, settings: Some(settings.into()), created_at, expires_at }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn granting(right: Right, topics: &str) -> TokenSettings {
        TokenSettings { grants: vec![(right, topics.parse().unwrap())], ..TokenSettings::default() }
    }

    #[test]
    fn a_name_is_no_prefix_and_no_prefix_is_everything() {
        let allowed = |pattern| {
            let token = granting(Right::Admin, pattern);
            ["orders", "orders.eu", "Orders", Pattern::EVERYTHING].map(|topic| token.allows(Right::Admin, topic))
        };
        assert_eq!(allowed("orders"), [true, false, false, false]);
        assert_eq!(allowed("orders.*"), [false, true, false, false]);
        assert_eq!(allowed("orders*"), [true, true, false, false]);
        assert_eq!(allowed("*"), [true; 4]);
        for bad in ["", "**", "*.eu", "a*b", "a b", ".."] {
            assert!(bad.parse::<Pattern>().is_err(), "{bad}");
        }
    }

    #[test]
    fn every_right_sees_and_only_admin_includes_the_others() {
        let has = |granted| Right::NAMES.map(|(right, _)| granting(granted, "t").allows(right, "t"));
        assert_eq!(has(Right::Produce), [true, false, false, true]);
        assert_eq!(has(Right::Consume), [false, true, false, true]);
        assert_eq!(has(Right::Monitor), [false, false, false, true]);
        assert_eq!(has(Right::Admin), [true; 4]);
    }

    #[test]
    fn a_secret_is_never_printed_not_even_a_bad_one() {
        let secret = Secret::of_random([7; 32]);
        assert_eq!(format!(" {}\r\n", secret.reveal()).parse(), Ok(secret.clone()));
        assert!(!format!("{secret:?}").contains(secret.reveal()));
        assert!(!"hunter2".parse::<Secret>().unwrap_err().message.contains("hunter2"));
    }
}
