//! What operators do to subscriptions.

use anyhow::Result;
use tidelog_proto::subscription::{Condition, Filter, Mode, OnExhausted, Overflow};
use tidelog_proto::wire::v1;

use super::topics;
use crate::model::spec::{Act, Queue};
use crate::model::{Model, Sequence};

pub(super) const NAMES: [&str; 2] = ["x", "y"];

/// Each is looked at after every step.
pub(super) const MOST: usize = 4;

impl Sequence {
    /// The names of a subscription that is as `wanted`. Rarely of any other, or of one that does not exist.
    pub(super) fn any_queue(&self, wanted: impl Fn(&Queue) -> bool) -> Option<(String, String)> {
        if self.dice.one_in(25) {
            return Some((self.any_topic(), self.dice.pick(&NAMES).to_owned()));
        }
        let fitting = self.model.queues().filter(|(.., queue)| wanted(queue));
        let (topic, name) = self.maybe(1, &Vec::from_iter(fitting.map(|(topic, name, _)| (topic, name))))?;
        self.subject.set(Some(topic.clone()));
        Some((topic.clone(), name.clone()))
    }

    /// Each setting that can be changed is there once in `odds` times, and each other one once in `fixed_odds`.
    pub(super) fn subscription_settings(&self, topic: &str, odds: u64, fixed_odds: u64) -> v1::SubscriptionSettings {
        let condition = |equals: &[&str], prefixes: &[&str]| Condition {
            equals: equals.iter().map(|text| (*text).to_owned()).collect(),
            prefixes: prefixes.iter().map(|text| (*text).to_owned()).collect(),
            negate: self.dice.one_in(3),
        };
        let by_type = |condition| Filter { key: None, headers: [("type".to_owned(), condition)].into() };
        let filters = [
            Filter { key: Some(condition(&["us-1"], &["eu-"])), ..Filter::default() },
            by_type(condition(&["paid"], &[])),
            by_type(condition(&[], &[])),
            Filter::default(),
        ];
        let targets = Vec::from_iter(topics::NAMES.into_iter().filter(|name| *name != topic).map(str::to_owned));
        let modes = [Mode::Shared, Mode::Shared, Mode::Fifo, Mode::Fifo, Mode::Fifo, Mode::KeyShared, Mode::Exclusive];
        let fates = [OnExhausted::DeadLetter, OnExhausted::DeadLetter, OnExhausted::BlockKey, OnExhausted::Drop];
        v1::SubscriptionSettings {
            mode: self.maybe(fixed_odds.div_ceil(4), &modes).map(Into::into),
            from: self.maybe(fixed_odds, &[self.any_position(topic).into()]),
            visibility_timeout: self.maybe_seconds(odds, &[1, 3, 600]),
            max_attempts: self.maybe(odds.div_ceil(2), &[0, 1, 1, 2, 3]),
            backoff: self.maybe_seconds(odds, &[0, 1, 2]),
            on_exhausted: self.maybe(odds, &fates).map(Into::into),
            dead_letter_topic: self.maybe(odds, &targets),
            filter: self.maybe(fixed_odds.min(odds), &filters),
            ttl: self.maybe_seconds(odds, &[0, 0, 2, 5]),
            max_length: self.maybe(odds, &[0, 1, 3, 5, 8]),
            overflow: self.maybe(odds, &[Overflow::DropOldest, Overflow::Reject, Overflow::Reject]).map(Into::into),
            dead_letter_expired: self.maybe(odds, &[true, true, false]),
            dead_letter_overflowed: self.maybe(odds, &[true, true, false]),
            at_most_once: self.maybe(2 * fixed_odds, &[true, false]),
            holds_retention: self.maybe(odds, &[true, false]),
            fair: self.maybe(fixed_odds.div_ceil(2), &[true, true, false]),
        }
    }

    pub(super) async fn create_subscription(&mut self) -> Result<()> {
        if self.model.queues().count() < MOST {
            let topic = self.any_topic();
            let (name, settings) = (self.dice.pick(&NAMES).to_owned(), Some(self.subscription_settings(&topic, 3, 4)));
            self.make_way_for(&settings).await?;
            let request = v1::CreateSubscriptionRequest { topic, name, settings };
            drop(self.call("Subscriptions/CreateSubscription", request, Model::create_subscription).await);
        }
        Ok(())
    }

    pub(super) async fn update_subscription(&mut self) -> Result<()> {
        let Some((topic, name)) = self.any_queue(|_| true) else { return Ok(()) };
        let settings = Some(self.subscription_settings(&topic, 5, self.dice.pick(&[3, 100, 100, 100])));
        if settings.as_ref().is_some_and(|it| it.dead_letter_topic.is_some()) {
            self.make_way_for(&settings).await?;
        }
        let request = v1::UpdateSubscriptionRequest { topic, name, settings };
        drop(self.call("Subscriptions/UpdateSubscription", request, Model::update_subscription).await);
        Ok(())
    }

    pub(super) async fn seek_subscription(&mut self) -> Result<()> {
        let Some((topic, subscription)) = self.any_queue(|_| true) else { return Ok(()) };
        let to = self.maybe(2, &[self.any_position(&topic).into()]);
        let offsets = to.is_none().then(|| self.any_place(&topic)).into_iter().collect();
        let request = v1::SeekSubscriptionRequest { topic, subscription, to, offsets, dry_run: self.dice.one_in(3) };
        drop(self.call("Subscriptions/SeekSubscription", request, Model::seek_subscription).await);
        Ok(())
    }

    pub(super) async fn purge(&mut self) -> Result<()> {
        let Some(names) = self.any_queue(|_| true) else { return Ok(()) };
        self.act(names, self.dice.pick(&[Act::PurgeBacklog, Act::PurgeLetters]), self.dice.one_in(2), String::new())
            .await
    }

    pub(super) async fn redrive(&mut self) -> Result<()> {
        let has_some = |queue: &Queue| {
            let counts = queue.counts(self.model.now);
            counts.dead_lettered + counts.blocked > 0
        };
        let Some(names) = self.any_queue(has_some) else { return Ok(()) };
        self.act(names, Act::Redrive, self.dice.one_in(3), String::new()).await
    }

    /// Does what a dry run has shown, however long ago and however often it has been done.
    pub(super) async fn confirm_preview(&mut self) -> Result<()> {
        let previews = self
            .model
            .queues()
            .filter_map(|(topic, name, queue)| Some(((topic.clone(), name.clone()), queue.preview.clone()?)));
        let Some((names, preview)) = self.maybe(1, &Vec::from_iter(previews)) else { return Ok(()) };
        self.act(names, preview.act, false, preview.bound).await
    }

    async fn act(
        &mut self,
        (topic, subscription): (String, String),
        act: Act,
        dry_run: bool,
        bound: String,
    ) -> Result<()> {
        if act == Act::Redrive {
            // Nothing shows a letter that returns behind an open transaction.
            self.end_transactions(|_, open| !dry_run && open.topics().any(|it| *it == topic)).await?;
            let choice = self.dice.one_in(2).then(|| self.redrive_choice(&topic, &subscription));
            let request = v1::RedriveSubscriptionRequest { topic, subscription, dry_run, bound, choice };
            drop(self.call("Subscriptions/RedriveSubscription", request, Model::redrive).await);
        } else {
            let dead_letters = act == Act::PurgeLetters;
            let request = v1::PurgeSubscriptionRequest { topic, subscription, dead_letters, dry_run, bound };
            drop(self.call("Subscriptions/PurgeSubscription", request, Model::purge).await);
        }
        Ok(())
    }

    /// Conditions that one of its letters meets, or only just misses.
    fn redrive_choice(&self, topic: &str, name: &str) -> v1::RedriveChoice {
        let queue = self.model.queues().find(|it| (it.0.as_str(), it.1.as_str()) == (topic, name));
        let letters = queue.map(|(.., queue)| self.model.letters_of(queue)).unwrap_or_default();
        let time = self.maybe(1, &letters).and_then(|at| self.model.letter(&at).timestamp).map(Into::into);
        let place = |(topic, (partition, offset))| v1::PartitionOffset { topic, partition, offset };
        v1::RedriveChoice {
            reason: self.maybe(4, &["rejected", "max_attempts", "ed"]).unwrap_or_default().to_owned(),
            key: self.maybe(4, &["us-1", "eu-1"]).map(Into::into),
            since: time.filter(|_| self.dice.one_in(3)),
            until: time.filter(|_| self.dice.one_in(4)),
            count: self.maybe(2, &[1, 2]).unwrap_or(0),
            letters: letters.into_iter().filter(|_| self.dice.one_in(3)).map(place).collect(),
        }
    }

    pub(super) async fn cancel(&mut self) -> Result<()> {
        let Some((topic, subscription)) = self.any_queue(|queue| !queue.jobs.is_empty()) else { return Ok(()) };
        let (partition, offset) = self.any_place(&topic);
        let offsets = self.some_of(offset.saturating_sub(3)..offset).into_iter().chain([offset]).collect();
        let request = v1::CancelRequest { topic, subscription, partition, offsets };
        drop(self.call("Subscriptions/Cancel", request, Model::cancel).await);
        Ok(())
    }

    pub(super) async fn explain(&mut self) -> Result<()> {
        let Some((topic, subscription)) = self.any_queue(|_| true) else { return Ok(()) };
        let (partition, offset) = self.any_place(&topic);
        let offset = offset + self.maybe(4, &[1, 2, 3]).unwrap_or(0);
        let request = v1::ExplainRequest { topic, subscription, partition, offset };
        drop(self.call("Subscriptions/Explain", request, Model::explain).await);
        Ok(())
    }

    pub(super) async fn peek(&mut self) -> Result<()> {
        let Some((topic, subscription)) = self.any_queue(|_| true) else { return Ok(()) };
        let (max_messages, blocked) = (self.dice.pick(&[1, 2, 5]), self.dice.one_in(3));
        let dead_letters = !blocked && self.dice.one_in(2);
        let request =
            v1::PeekRequest { topic, subscription, max_messages, blocked, dead_letters, page_token: String::new() };
        drop(self.call("Subscriptions/Peek", request, Model::peek).await);
        Ok(())
    }
}
