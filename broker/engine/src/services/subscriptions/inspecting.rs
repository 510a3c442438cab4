//! Describes subscriptions and their messages. Nothing here changes one.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use tidelog_metadata::Subscription;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::queue::v1::{self as wire, Nothing};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Release, Result, limits};

use super::Lookup::Latest;
use super::{Subscriptions, how_many, outline};
use crate::access::{Caller, rules};
use crate::metrics::total_rate;

const LARGEST_PEEK: usize = 1_000;

const TRIM_PATIENCE: Duration = Duration::from_secs(2);

/// Bounds the memory of a peek.
const PEEKS_AT_ONCE: usize = 16;

impl Subscriptions {
    /// Those of a topic's subscriptions that the caller may see, without counts.
    pub async fn list(&self, caller: &Caller, topic: &str) -> Result<Vec<v1::Subscription>> {
        caller.admit(rules::SEE_TOPIC.on(topic)).await?;
        self.router.latest_catalog().await;
        let (id, catalog) = (self.router.topic(topic).await?.id, self.router.catalog());
        let seen = catalog
            .subscriptions_of(id)
            .filter(|it| caller.may(rules::SEE_SUBSCRIPTION.on_subscription(topic, &it.name)));
        let mut all: Vec<_> = seen.map(|subscription| outline(topic, subscription)).collect();
        all.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(all)
    }

    /// A subscription with its counts.
    pub async fn describe(&self, caller: &Caller, request: v1::GetSubscriptionRequest) -> Result<v1::Subscription> {
        let v1::GetSubscriptionRequest { topic, name, with_workers } = &request;
        let describe = async |it: Arc<_>| {
            let mut described = self.with_counts(topic, &it).await?;
            // A broker of the first release would leave the question unanswered.
            if *with_workers && self.check_format().is_ok() {
                described.workers = self.workers(&it).await?;
            }
            Ok(described)
        };
        self.on((caller, rules::SEE_SUBSCRIPTION), (topic, name), Latest, describe).await
    }

    pub(super) async fn with_counts(&self, topic: &str, subscription: &Subscription) -> Result<v1::Subscription> {
        self.trimmed(subscription).await;
        let is_known = self.router.catalog().format() >= Release::FORMAT_2;
        let question = if is_known { Question::Describe(Nothing {}) } else { Question::Count(Nothing {}) };
        let answers = self.queues.ask_all(subscription, question).await?;
        let stuck_reason =
            answers.iter().map(|it| &it.stuck_reason).find(|it| !it.is_empty()).cloned().unwrap_or_default();
        let (counts, acked_per_second) = (Some(sum(&answers)), ack_rate(&answers));
        Ok(v1::Subscription { counts, stuck_reason, acked_per_second, ..outline(topic, subscription) })
    }

    /// The counts as far as they are known without reading ahead, so `ready` may include what is `behind`.
    pub(crate) async fn counts(&self, subscription: &Subscription) -> Result<v1::Counts> {
        Ok(self.counts_and_rate(subscription).await?.0)
    }

    /// The same, and how many messages are acked a second.
    pub(crate) async fn counts_and_rate(&self, subscription: &Subscription) -> Result<(v1::Counts, f64)> {
        let answers = self.queues.ask_all(subscription, Question::Count(Nothing {})).await?;
        Ok((sum(&answers), ack_rate(&answers)))
    }

    /// Waits until what is over the length limit has been dropped, so that it is not shown.
    pub(super) async fn trimmed(&self, subscription: &Subscription) {
        self.queues.have_trimmed(&self.router.catalog(), subscription, TRIM_PATIENCE).await;
    }

    /// The messages that are next, without delivering them, or the dead letters.
    pub async fn peek(&self, caller: &Caller, request: v1::PeekRequest) -> Result<v1::PeekResponse> {
        let peek = async |it: Arc<_>| {
            let most = how_many("a peek", request.max_messages, LARGEST_PEEK)?;
            self.trimmed(&it).await;
            match (request.dead_letters, request.blocked, request.page_token.as_str()) {
                (true, false, page_token) => self.peek_letters(caller, &it, most, page_token).await,
                (true, true, _) => Err(Error::invalid("ask for `blocked` or for `dead_letters`, not both")),
                (false, _, "") => Ok(v1::PeekResponse {
                    messages: self.peek_unsettled(&it, &request, most).await?,
                    ..Default::default()
                }),
                (false, ..) => Err(Error::invalid("`page_token` goes with `dead_letters`")),
            }
        };
        self.on((caller, rules::RECEIVE), (&request.topic, &request.subscription), Latest, peek).await
    }

    async fn peek_unsettled(
        &self,
        subscription: &Subscription,
        request: &v1::PeekRequest,
        most: usize,
    ) -> Result<Vec<v1::Peeked>> {
        let (partitions, mut peeked) =
            (Vec::from_iter(0..self.router.topic(&request.topic).await?.settings.partitions), Vec::new());
        let question = if request.blocked { Question::PeekBlocked(most as u32) } else { Question::Peek(most as u32) };
        for some in partitions.chunks(PEEKS_AT_ONCE) {
            let questions: Vec<_> = some.iter().map(|partition| (*partition, question.clone())).collect();
            peeked
                .extend(self.queues.ask(subscription, questions).await?.into_values().flat_map(|answer| answer.peeked));
            peeked.sort_by_key(|v1::Peeked { message, explanation, .. }: &v1::Peeked| {
                let is_ready = explanation.as_ref().is_some_and(|explanation| explanation.state == "ready");
                Reverse((is_ready, message.as_ref().filter(|_| is_ready).map_or(0, v1::StoredMessage::priority)))
            });
            let sizes = peeked.iter().scan(0, |sum, it| {
                *sum += prost::encoding::message::encoded_len(1, it);
                Some(*sum)
            });
            let fitting = sizes.take_while(|sum| *sum <= limits::DEFAULT_ANSWER_BYTES).count();
            peeked.truncate(fitting.clamp(1, most));
        }
        Ok(peeked)
    }

    /// Where one message stands, and why.
    pub async fn explain(&self, caller: &Caller, request: v1::ExplainRequest) -> Result<v1::Explanation> {
        let v1::ExplainRequest { topic, subscription, partition, offset } = request;
        let explain = async |it: Arc<_>| {
            self.router.topic_with(&topic, [partition]).await?;
            self.trimmed(&it).await;
            self.queues.ask(&it, [(partition, Question::Explain(offset))]).await
        };
        let answers = self.on((caller, rules::SEE_SUBSCRIPTION), (&topic, &subscription), Latest, explain).await?;
        Ok(answers.into_values().flat_map(|answer| answer.peeked).find_map(|it| it.explanation).unwrap_or_default())
    }
}

fn ack_rate(answers: &[wire::Answer]) -> f64 {
    total_rate(answers.iter().map(|it| it.acked_per_second))
}

fn sum(answers: &[wire::Answer]) -> v1::Counts {
    let all = || answers.iter().filter_map(|answer| answer.counts);
    let sum = |count: fn(v1::Counts) -> u64| all().map(count).sum();
    v1::Counts {
        ready: sum(|it| it.ready),
        in_flight: sum(|it| it.in_flight),
        delayed: sum(|it| it.delayed),
        blocked: sum(|it| it.blocked),
        moving: sum(|it| it.moving),
        backlog: sum(|it| it.backlog),
        dead_lettered: sum(|it| it.dead_lettered),
        oldest_age: all().filter_map(|it| it.oldest_age).max_by_key(|age| (age.seconds, age.nanos)),
        scanning: all().any(|it| it.scanning),
        acked: sum(|it| it.acked),
        expired: sum(|it| it.expired),
        overflowed: sum(|it| it.overflowed),
        dropped: sum(|it| it.dropped),
        removed: sum(|it| it.removed),
        behind: sum(|it| it.behind),
        stuck: sum(|it| it.stuck),
        purged: sum(|it| it.purged),
    }
}
