//! Redrives, purges and seeks. Each has a dry run, whose answer can hold the real one to what it has shown.

use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use prost::Message;
use tidelog_metadata::{Subscription, SubscriptionCommand};
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::queue::v1::{self as wire, Clearing};
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Offset, Position, Release, Result};

use super::Lookup::Latest;
use super::Subscriptions;
use super::letters::Reaches;
use crate::access::{Caller, rules};
use crate::partition::Reader;
use crate::queue::past_eras;

impl Subscriptions {
    /// Returns dead letters to the subscription, and unblocks its keys.
    pub async fn redrive(
        &self,
        caller: &Caller,
        request: v1::RedriveSubscriptionRequest,
    ) -> Result<v1::RedriveSubscriptionResponse> {
        let v1::RedriveSubscriptionRequest { topic, subscription, dry_run, bound, choice } = &request;
        let redrive = async |it: Arc<_>| {
            let (mut reaches, mut rest) = (self.reaches(&it, Clearing::Redrive, bound)?, None);
            if let Some(choice) = choice.as_ref().filter(|it| **it != v1::RedriveChoice::default()) {
                let [taken, left] = self.choose(&it, reaches, choice).await?;
                (reaches, rest) = (taken, dry_run.then(|| write_bound(left, &it, Clearing::Redrive)));
            }
            let (redriven, bound) = self.clear_within(&it, Clearing::Redrive, *dry_run, reaches).await?;
            Ok(v1::RedriveSubscriptionResponse { redriven, bound, rest: rest.unwrap_or_default() })
        };
        self.on((caller, rules::REDRIVE_SUBSCRIPTION), (topic, subscription), Latest, redrive).await
    }

    /// Drops the backlog, or the dead letters.
    pub async fn purge(
        &self,
        caller: &Caller,
        request: v1::PurgeSubscriptionRequest,
    ) -> Result<v1::PurgeSubscriptionResponse> {
        let v1::PurgeSubscriptionRequest { topic, subscription, dead_letters, dry_run, bound } = &request;
        let what = if *dead_letters { Clearing::PurgeDeadLetters } else { Clearing::PurgeBacklog };
        let purge = async |it: Arc<_>| self.clear(&it, what, *dry_run, bound).await;
        let (purged, bound) =
            self.on((caller, rules::PURGE_SUBSCRIPTION), (topic, subscription), Latest, purge).await?;
        Ok(v1::PurgeSubscriptionResponse { purged, bound })
    }

    /// Starts the subscription anew at a position, or at offsets.
    pub async fn seek(
        &self,
        caller: &Caller,
        request: v1::SeekSubscriptionRequest,
    ) -> Result<v1::SeekSubscriptionResponse> {
        let names = (&*request.topic, &*request.subscription);
        self.on((caller, rules::SEEK_SUBSCRIPTION), names, Latest, |it| self.seek_found(it, &request)).await
    }

    pub(super) async fn seek_found(
        &self,
        subscription: Arc<Subscription>,
        request: &v1::SeekSubscriptionRequest,
    ) -> Result<v1::SeekSubscriptionResponse> {
        let topic = self.router.topic_with(&request.topic, request.offsets.keys().copied()).await?;
        // The messages that have been set aside for it lie before the start.
        let before_start = |number: u32| {
            let (catalog, id) = (self.router.catalog(), topic.partitions[number as usize]);
            catalog.partition(id).map(|it| it.start_for(subscription.key.1)..it.start).unwrap_or_default()
        };
        let starts: Vec<_> = match request.to {
            Some(to) if request.offsets.is_empty() => {
                let reader = Reader::of_subscription(subscription.key.1);
                let to = to.try_into()?;
                let starts = self.router.resolve(&topic, (0..topic.settings.partitions).collect(), to, reader).await?;
                let goes_back = |number: u32| match to {
                    Position::Time(time) => {
                        let stored_by = self.router.catalog().deferred_by(topic.partitions[number as usize]);
                        time <= stored_by.unwrap_or(self.router.now())
                    }
                    other => other == Position::Earliest,
                };
                let reach_back = |(number, offset)| match before_start(number) {
                    kept if offset <= kept.end && goes_back(number) => (number, kept.start),
                    _ => (number, offset),
                };
                starts.into_iter().map(reach_back).collect()
            }
            None if !request.offsets.is_empty() => {
                let bounds = self.router.bounds(&topic).await;
                let check = |(&number, &offset)| match bounds.check(number, Offset(offset)) {
                    Ok(offset) => Ok((number, offset)),
                    Err(_) if before_start(number).contains(&Offset(offset)) => Ok((number, Offset(offset))),
                    Err(error) => Err(error.within(format_args!("partition {number}"))),
                };
                request.offsets.iter().map(check).collect::<Result<_>>()?
            }
            _ => return Err(Error::invalid("say where to go on: either at a position, or at offsets by partition")),
        };
        let offsets = starts.iter().map(|(number, offset)| (*number, offset.0)).collect();
        self.trimmed(&subscription).await;
        if request.dry_run {
            self.check_format()?;
            let questions: Vec<_> = starts.iter().map(|(number, at)| (*number, Question::PreviewSeek(at.0))).collect();
            let answers = self.queues.ask(&subscription, questions).await?;
            let skipped = answers.values().map(|it| it.affected).sum();
            return Ok(v1::SeekSubscriptionResponse {
                offsets,
                skipped,
                repeated: answers.values().map(|it| it.repeated).sum(),
            });
        }
        let starts = starts.into_iter().map(|(number, offset)| (topic.partitions[number as usize], offset)).collect();
        let command =
            SubscriptionCommand::Seek { key: subscription.key, token: self.router.env().random.next_u64(), starts };
        self.router.metadata().propose(command.into()).await?;
        // Once every owner has answered, none delivers by the old state. One that does not learns of the seek before it serves.
        drop(self.queues.ask_all(&subscription, Question::Count(wire::Nothing {})).await);
        Ok(v1::SeekSubscriptionResponse { offsets, ..Default::default() })
    }

    /// Tells how many messages and letters that was, and after a dry run its bound.
    pub(crate) async fn clear(
        &self,
        subscription: &Subscription,
        what: Clearing,
        dry_run: bool,
        bound: &str,
    ) -> Result<(u64, String)> {
        self.clear_within(subscription, what, dry_run, self.reaches(subscription, what, bound)?).await
    }

    /// What a bound stands for, or everything if it is empty.
    fn reaches(&self, subscription: &Subscription, what: Clearing, bound: &str) -> Result<Reaches> {
        self.check_format()?;
        let whole = self.whole_reaches(subscription);
        if bound.is_empty() {
            return Ok(whole);
        }
        let reaches = parse_bound(bound, subscription, what)?.reaches.into_iter();
        Ok(reaches
            .filter(|(number, _)| whole.contains_key(number))
            .map(|(number, reach)| (number, Some(reach)))
            .collect())
    }

    pub(super) fn whole_reaches(&self, subscription: &Subscription) -> Reaches {
        let partitions = self.router.catalog().topic(subscription.key.0).map_or(0, |topic| topic.settings.partitions);
        (0..partitions).map(|number| (number, None)).collect()
    }

    async fn clear_within(
        &self,
        subscription: &Subscription,
        what: Clearing,
        dry_run: bool,
        reaches: Reaches,
    ) -> Result<(u64, String)> {
        let question = |(number, reach)| (number, Question::Clear(wire::Clear { what: what.into(), dry_run, reach }));
        let questions = Vec::from_iter(reaches.into_iter().map(question));
        self.trimmed(subscription).await;
        if what == Clearing::Redrive && !dry_run && !past_eras(&self.router.catalog(), subscription).is_empty() {
            let announcements: Vec<_> =
                questions.iter().map(|(at, _)| (*at, Question::AnnounceRedrive(wire::Nothing {}))).collect();
            self.queues.ask(subscription, announcements).await?;
        }
        let answers = self.queues.ask(subscription, questions).await?;
        let count = answers.values().map(|answer| answer.affected).sum();
        if !dry_run {
            // The letters are done with either way, and the next redrive or purge tries again.
            drop(self.queues.tidy(subscription).await);
            return Ok((count, String::new()));
        }
        let reaches = answers.into_iter().map(|(number, answer)| (number, answer.reach)).collect();
        Ok((count, write_bound(reaches, subscription, what)))
    }

    /// A broker of the first release would leave these questions unanswered.
    pub(super) fn check_format(&self) -> Result<()> {
        let upgrading =
            || Error::unavailable("some nodes still run the release before; try again when all are upgraded");
        (self.router.catalog().format() >= Release::FORMAT_2).then_some(()).ok_or_else(upgrading)
    }
}

/// It leaves out the queues without a reach.
fn write_bound(reaches: Reaches, subscription: &Subscription, what: Clearing) -> String {
    let reaches = reaches.into_iter().filter_map(|(number, reach)| Some((number, reach?))).collect();
    URL_SAFE_NO_PAD
        .encode(wire::Bound { subscription: subscription.key.1.0, what: what.into(), reaches }.encode_to_vec())
}

fn parse_bound(text: &str, subscription: &Subscription, what: Clearing) -> Result<wire::Bound> {
    let bound = URL_SAFE_NO_PAD.decode(text).ok().and_then(|bytes| wire::Bound::decode(&*bytes).ok());
    let bound = bound.ok_or_else(|| Error::invalid("`bound` is not one that a dry run has answered with"))?;
    if (bound.subscription, bound.what()) != (subscription.key.1.0, what) {
        let why = "`bound` is from the dry run of another action, or of another subscription; make a new one";
        return Err(Error::new(ErrorCode::Conflict, why));
    }
    Ok(bound)
}
