//! What a broker keeps for each secret and each login in use: its rights, what it has spent, and the signal that ends
//! its streams.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ring::digest::{SHA256, digest};
use tidelog_env::network::Certificate;
use tidelog_node::rate::RateLimit;
use tidelog_proto::Timestamp;
use tidelog_proto::access::{Digest, Token};
use tokio_util::sync::CancellationToken;

use crate::identity::Identity;

/// A token may spend this much of its rate at once.
const BURST: Duration = Duration::from_secs(1);

/// Beyond so many logins, those that no call has at the moment are forgotten, and are checked again when they return.
const LOGINS: usize = 10_000;

pub(super) const REVOKED: &str = "the token has been revoked";
pub(super) const EXPIRED: &str = "the token has expired";
pub(super) const LOGIN_EXPIRED: &str = "the login has expired";

/// Shared by all calls with one secret, or with one login.
pub(super) struct Pass {
    /// A login has the name and the rates of the first of its roles, and its own end.
    pub(super) token: Arc<Token>,
    pub(super) holder: Holder,
    pub(super) budgets: Arc<Budgets>,
    pub(super) ended: CancellationToken,
    pub(super) why_ended: Arc<OnceLock<&'static str>>,
}

pub(super) enum Holder {
    Secret(Digest),
    /// With the passes of the tokens that are for it.
    Login {
        subject: String,
        owner: String,
        roles: Vec<Arc<Pass>>,
    },
}

pub(super) struct Budgets {
    pub(super) requests: Option<RateLimit>,
    pub(super) bytes: Option<RateLimit>,
}

impl Pass {
    fn new(token: Arc<Token>, holder: Holder, budgets: Arc<Budgets>, ended: CancellationToken) -> Arc<Self> {
        Arc::new(Self { token, holder, budgets, ended, why_ended: Arc::default() })
    }

    /// Whose its unnamed transactions are. Logins that share a token need not share their other rights.
    pub(super) fn owner(&self) -> &str {
        if let Holder::Login { owner, .. } = &self.holder { owner } else { &self.token.name }
    }

    /// A call is allowed if one of these allows all of it.
    pub(super) fn tokens(&self) -> impl Iterator<Item = &Token> {
        std::iter::once(&*self.token).chain(self.roles().iter().skip(1).map(|role| &*role.token))
    }

    fn roles(&self) -> &[Arc<Self>] {
        if let Holder::Login { roles, .. } = &self.holder { roles } else { &[] }
    }

    /// Tells whether it goes on, which it does unless there is a reason `why` not.
    fn end_for(&self, why: Option<&'static str>) -> bool {
        why.inspect(|why| {
            self.why_ended.get_or_init(|| why);
            self.ended.cancel();
        })
        .is_none()
    }
}

/// What a login has shown.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Shown {
    Oidc(Digest),
    Certificate(Arc<Certificate>),
}

impl Shown {
    /// The same for each login of one subject, whatever its rights. No token can have such a name.
    fn owner(&self, who: &Identity) -> String {
        let (kind, names) = match self {
            Self::Oidc(_) if !who.subject.is_empty() => ("sub", vec![&who.subject]),
            Self::Oidc(_) => ("claims", who.names.iter().collect()),
            Self::Certificate(_) => ("certificate", who.names.iter().collect()),
        };
        let text = names.iter().fold(kind.to_owned(), |text, name| format!("{text} {} {name}", name.len()));
        format!("({})", hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..16]))
    }
}

#[derive(Default)]
pub(super) struct Passes {
    secrets: BTreeMap<Digest, Arc<Pass>>,
    /// Also by the count of changes to tokens. So a new call gets rights that were added, and an open stream goes on.
    logins: BTreeMap<(Shown, u64), Arc<Pass>>,
}

impl Passes {
    pub(super) fn of_secret(&mut self, digest: Digest, token: Arc<Token>) -> Arc<Pass> {
        let rates = [token.settings.max_requests, token.settings.max_bytes];
        let new = || {
            let [requests, bytes] = rates.map(|rate| (rate > 0).then(|| RateLimit::new(rate, BURST)));
            Pass::new(token.clone(), Holder::Secret(digest), Arc::new(Budgets { requests, bytes }), Default::default())
        };
        let pass = self.secrets.entry(digest).or_insert_with(new);
        // A rotation has given it another end. Its open streams end together with the new calls.
        if pass.token.expires_at != token.expires_at {
            let (budgets, ended, why_ended) = (pass.budgets.clone(), pass.ended.clone(), pass.why_ended.clone());
            *pass = Arc::new(Pass { token, holder: Holder::Secret(digest), budgets, ended, why_ended });
        }
        pass.clone()
    }

    pub(super) fn of_login(&self, key: &(Shown, u64), now: Timestamp) -> Option<Arc<Pass>> {
        self.logins.get(key).filter(|pass| !has_expired(&pass.token, now) && !pass.ended.is_cancelled()).cloned()
    }

    /// `None` if there are no `roles`.
    pub(super) fn add_login(
        &mut self,
        key: (Shown, u64),
        who: &Identity,
        mut roles: Vec<Arc<Pass>>,
    ) -> Option<Arc<Pass>> {
        // A further role must not lift a limit.
        let is_unlimited = |role: &Pass| role.budgets.requests.is_none() && role.budgets.bytes.is_none();
        roles.sort_by_cached_key(|role| (is_unlimited(role), role.token.name.clone()));
        let expires_at = roles.iter().filter_map(|role| role.token.expires_at).chain([who.expires_at]).min();
        let first = roles.first()?;
        let (token, budgets) = (Arc::new(Token { expires_at, ..Token::clone(&first.token) }), first.budgets.clone());
        let holder = Holder::Login { subject: who.subject.clone(), owner: key.0.owner(who), roles };
        let pass = Pass::new(token, holder, budgets, who.withdrawn.child_token());
        let known = self.logins.entry(key).or_insert_with(|| pass.clone());
        if known.token.expires_at != expires_at || known.ended.is_cancelled() {
            std::mem::replace(known, pass).end_for(Some(EXPIRED));
        }
        Some(known.clone())
    }

    /// Ends those whose tokens have gone or expired, and tells whether any of the others has an end.
    pub(super) fn review(
        &mut self,
        token_of: impl Fn(&Digest) -> Option<Arc<Token>>,
        changes: u64,
        now: Timestamp,
    ) -> bool {
        let mut has_ends = false;
        self.secrets.retain(|digest, pass| {
            let why = token_of(digest).map_or(Some(REVOKED), |token| {
                has_ends |= token.expires_at.is_some();
                has_expired(&token, now).then_some(EXPIRED)
            });
            pass.end_for(why)
        });
        let is_crowded = self.logins.len() > LOGINS;
        self.logins.retain(|(_, made_at), pass| {
            let of_role = pass.roles().iter().find_map(|role| role.why_ended.get().copied());
            let is_needed = Arc::strong_count(pass) > 1 || (*made_at == changes && !is_crowded);
            pass.end_for(of_role.or(has_expired(&pass.token, now).then_some(LOGIN_EXPIRED))) && is_needed
        });
        has_ends || !self.logins.is_empty()
    }
}

pub(super) fn has_expired(token: &Token, now: Timestamp) -> bool {
    token.expires_at.is_some_and(|at| at <= now)
}

#[cfg(test)]
mod tests {
    use tidelog_proto::access::{Secret, TokenSettings};

    use super::*;

    #[test]
    fn unnamed_transactions_belong_to_the_subject_and_not_to_its_tokens() {
        let owner = |subject: &str, role: &str| {
            let digest = format!("the-secret-of-{subject}-as-{role}-in-this-test").parse::<Secret>().unwrap().digest();
            let token = Token { name: role.into(), settings: TokenSettings::all(), created_at: None, expires_at: None };
            let (subject, names) = (subject.to_owned(), [format!("groups={role}")].into());
            let who = Identity { subject, names, expires_at: Timestamp(1), withdrawn: Default::default() };
            let mut passes = Passes::default();
            let roles = vec![passes.of_secret(digest, Arc::new(token))];
            passes.add_login((Shown::Oidc(digest), 0), &who, roles).unwrap().owner().to_owned()
        };
        assert_ne!(owner("invoicer", "all"), owner("monitor", "all"));
        assert_eq!(owner("invoicer", "all"), owner("invoicer", "pay"));
    }
}
