//! The one check of rights, and the pace that a token's limits allow.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{Stream, StreamExt};
use tidelog_metadata::{Catalog, Topic};
use tidelog_node::rate::RateLimit;
use tidelog_node::server::AnswerMemory;
use tidelog_proto::access::{Pattern, Right, Token, TokenSettings};
use tidelog_proto::transaction::UNNAMED;
use tidelog_proto::units::quoted;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Result};

use super::authenticator::Authenticator;
use super::passes::{Holder, Pass, REVOKED};
use super::{AUDIT_LOG, Need, Use};
use crate::group_topics::topics_read;
use crate::{catalogs, signing};

/// How long a call is held back for its token's rate before it is refused. A stream is held back without end.
const RATE_PATIENCE: Duration = Duration::from_secs(1);

/// Whoever makes a call. Cheap to clone.
#[derive(Clone)]
pub struct Caller {
    pub(super) authenticator: Authenticator,
    /// `None` for a node, and for anyone at an open broker.
    pub(super) pass: Option<Arc<Pass>>,
    pub(super) from: Option<IpAddr>,
    pub(super) may_be_node: bool,
    /// For its answers. A door that has pools of its own leaves it without a bound.
    pub memory: AnswerMemory,
}

impl Caller {
    /// `None` for a node, and for anyone at an open broker.
    pub fn token(&self) -> Option<&Token> {
        Some(&self.pass.as_ref()?.token)
    }

    /// What its token signs requests with.
    pub fn access_key(&self) -> Result<v1::GetAccessKeyResponse> {
        let open = || Error::new(ErrorCode::Conflict, "this broker checks no tokens, and takes any credentials");
        let Holder::Secret(digest) = self.pass.as_ref().ok_or_else(open)?.holder else {
            return Err(Error::new(
                ErrorCode::Conflict,
                "an access key would outlast this login; use a token with a secret",
            ));
        };
        let secret_access_key = self.authenticator.signing_key()?.secret_of(digest);
        Ok(v1::GetAccessKeyResponse { access_key_id: signing::key_id_of(digest), secret_access_key })
    }

    /// Fails unless the caller has what a call needs, logs the call if it administers, and paces it if it reads.
    pub(crate) async fn admit(&self, need: Need<'_>) -> Result<()> {
        // A group that has just begun to read a topic must not pass for one that reads none.
        if self.pass.is_some() && matches!(need, Need::Group(Use::Change(_), _)) {
            catalogs::latest(self.authenticator.metadata()?).await;
        }
        let verdict = self.require(need);
        if let Some(Use::Change(action)) = need.purpose() {
            self.log(action, need, verdict.is_ok());
            // One Kafka request can hold thousands of these.
            tokio::task::coop::consume_budget().await;
        }
        verdict?;
        if need.purpose() == Some(Use::Read) { self.pace_bytes(0, false).await } else { Ok(()) }
    }

    /// Refuses ahead of a service what that would refuse. Only a refusal is logged.
    pub fn precheck(&self, need: Need<'_>) -> Result<()> {
        match need.purpose() {
            Some(Use::Change(action)) => self.require_for(action, need),
            _ => self.require(need),
        }
    }

    /// Checks a further need of a change that has been logged as allowed, which a refusal takes back.
    pub(crate) fn require_for(&self, action: &'static str, need: Need<'_>) -> Result<()> {
        self.require(need).inspect_err(|_| self.log(action, need, false))
    }

    fn log(&self, action: &str, need: Need<'_>, allowed: bool) {
        let (token, from) = (self.token().map(|token| token.name.as_str()), self.from.map(tracing::field::display));
        let login = match self.pass.as_ref().map(|pass| &pass.holder) {
            Some(Holder::Login { subject, .. }) => Some(subject.as_str()),
            _ => None,
        };
        tracing::info!(target: AUDIT_LOG, action, on = need.target(), token, login, from, allowed);
    }

    /// Fails unless the caller has what a call needs, and logs nothing.
    pub fn require(&self, need: Need<'_>) -> Result<()> {
        let Some(lack) = self.lack(need) else { return self.check_unrevoked() };
        self.authenticator.count_refusal("permission_denied");
        let who = self.token().map_or_else(|| "a client".to_owned(), |token| format!("token {:?}", token.name));
        Err(Error::new(ErrorCode::PermissionDenied, format!("{who} {lack}")))
    }

    /// Whether a listing shows this.
    pub fn may(&self, need: Need<'_>) -> bool {
        self.lack(need).is_none()
    }

    /// How the transactional ids begin that are made up for it.
    pub(crate) fn unnamed_prefix(&self) -> String {
        format!("{UNNAMED}{}{UNNAMED}", self.pass.as_ref().map_or("", |pass| pass.owner()))
    }

    /// The topics that it may see, in order of name.
    pub fn topics_in<'a>(&self, catalog: &'a Catalog) -> impl Iterator<Item = &'a Arc<Topic>> {
        catalog.topics().filter(|topic| self.may(Need::Topic(Use::See, &topic.name)))
    }

    fn lack(&self, need: Need<'_>) -> Option<String> {
        if matches!(need, Need::Node) && !self.may_be_node {
            return Some("may not make this call, which is for the cluster's own brokers".to_owned());
        }
        let mut lacks = self.pass.as_ref()?.tokens().map(|token| self.lack_in(&token.settings, need));
        let first = lacks.next()??;
        lacks.all(|lack| lack.is_some()).then_some(first)
    }

    fn lack_in(&self, token: &TokenSettings, need: Need<'_>) -> Option<String> {
        let lacks = |done: Use, topic: &str, what: &dyn Fn() -> String| {
            (!token.allows(done.right(), topic)).then(|| format!("{} {}", lacks_right(done.right()), what()))
        };
        let lacks_topic = |done, topic| lacks(done, topic, &|| format!("on topic {}", quoted(topic)));
        match need {
            Need::Token | Need::Node => None,
            Need::Somewhere(done) => lacks_anywhere(token, done),
            Need::Topic(done, topic) => lacks_topic(done, topic),
            Need::Subscription(done, topic, name) => lacks_topic(done, topic).or_else(|| lacks_consumer(token, name)),
            Need::Group(done, name) => {
                let on_topics = || {
                    let catalog = self.authenticator.metadata().ok()?.catalog();
                    let topics = topics_read(&catalog, catalog.group_named(name)?);
                    // Which topic it is would tell of what the token may not see.
                    let what = || format!("on a topic that group {name:?} reads");
                    topics.into_iter().find_map(|topic| lacks(done, topic, &what))
                };
                let has_all = token.allows(done.right(), Pattern::EVERYTHING);
                lacks_anywhere(token, done)
                    .or_else(|| lacks_consumer(token, name))
                    .or_else(|| (!has_all).then(on_topics)?)
            }
            Need::Transaction(done, name) => {
                let is_own = match name.starts_with(UNNAMED) {
                    true => name.starts_with(&self.unnamed_prefix()) || token.allows(Right::Admin, Pattern::EVERYTHING),
                    false => token.allows_transactional_id(name),
                };
                let is_overseen = done == Use::See && self.may(Need::Cluster(done, ""));
                (!is_own && !is_overseen).then(|| format!("may not use the transactional id {}", quoted(name)))
            }
            Need::Cluster(done, _) if !token.consumers.is_empty() => {
                Some(format!("is limited to some consumers, and so {} on the cluster", lacks_right(done.right())))
            }
            Need::Cluster(done, _) => lacks(done, Pattern::EVERYTHING, &|| "on \"*\"".to_owned()),
        }
    }

    fn check_unrevoked(&self) -> Result<()> {
        self.pass.as_ref().filter(|pass| pass.ended.is_cancelled()).map_or(Ok(()), |pass| Err(ended(pass)))
    }

    /// Runs `work`, which must be safe to cancel, until the token is revoked or expires.
    pub async fn until_revoked<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        match &self.pass {
            Some(pass) => pass.ended.run_until_cancelled(work).await.ok_or_else(|| ended(pass)),
            None => Ok(work.await),
        }
    }

    /// A stream that gives out messages, up to the moment at which the token is revoked.
    pub fn stream_until_revoked<T: Send + 'static, E: From<Error> + Send + 'static>(
        self,
        answers: impl Stream<Item = Result<T, E>> + Send + 'static,
    ) -> BoxStream<'static, Result<T, E>> {
        if self.pass.is_none() {
            return answers.boxed();
        }
        let guarded = futures::stream::try_unfold((self, answers.boxed()), async |(caller, mut answers)| {
            Ok(caller.until_revoked(answers.next()).await?.transpose()?.map(|answer| (answer, (caller, answers))))
        });
        guarded.boxed()
    }

    /// Counts a request, and waits until the token's rate allows it.
    pub async fn pace_request(&self, is_in_stream: bool) -> Result<()> {
        self.pace(self.pass.as_ref().and_then(|pass| pass.budgets.requests.as_ref()), 1, is_in_stream).await
    }

    /// Counts bytes that are about to arrive, and waits until the token's rate allows any more.
    pub async fn pace_bytes(&self, size_bytes: usize, is_in_stream: bool) -> Result<()> {
        self.pace(self.byte_budget(), size_bytes, is_in_stream).await
    }

    /// Counts bytes that have moved, and tells how long it is until more may.
    pub fn count_bytes(&self, size_bytes: usize) -> Duration {
        self.byte_budget().and_then(|budget| budget.spend(size_bytes, Duration::MAX)).unwrap_or_default()
    }

    fn byte_budget(&self) -> Option<&RateLimit> {
        self.pass.as_ref()?.budgets.bytes.as_ref()
    }

    async fn pace(&self, budget: Option<&RateLimit>, amount: usize, is_in_stream: bool) -> Result<()> {
        let patience = if is_in_stream { Duration::MAX } else { RATE_PATIENCE };
        match budget.map(|budget| budget.spend(amount, patience)) {
            None | Some(Some(Duration::ZERO)) => Ok(()),
            Some(Some(wait)) => Box::pin(self.until_revoked(tokio::time::sleep(wait))).await,
            Some(None) => {
                self.authenticator.count_refusal("rate");
                Err(Error::new(ErrorCode::Overloaded, "the token is over its rate; slow down and try again"))
            }
        }
    }
}

fn lacks_right(right: Right) -> String {
    format!("lacks the {} right", right.name())
}

fn lacks_anywhere(token: &TokenSettings, done: Use) -> Option<String> {
    (!token.allows_somewhere(done.right())).then(|| lacks_right(done.right()))
}

fn lacks_consumer(token: &TokenSettings, name: &str) -> Option<String> {
    (!token.allows_consumer(name)).then(|| format!("may not use a group or subscription called {}", quoted(name)))
}

fn ended(pass: &Pass) -> Error {
    Error::new(ErrorCode::Unauthenticated, *pass.why_ended.get().unwrap_or(&REVOKED))
}
