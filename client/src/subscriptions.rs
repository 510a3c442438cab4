//! Calls about subscriptions. Any broker answers them, and each is tried for up to 15 seconds.

use std::num::NonZeroU32;

use tidelog_proto::wire::v1;
use tidelog_proto::{Error, Offset, Position, Release, Result, SubscriptionChange, check_name};

use crate::call::{call, present};
use crate::{Client, DeadLetters, Explanation, Peeked, RedriveChoice, Subscription, Worker, WorkerOptions};

/// Names one subscription, which need not exist yet.
#[derive(Clone, Debug)]
pub struct Queue {
    pub(crate) client: Client,
    pub(crate) topic: String,
    pub(crate) name: String,
}

/// What [`Queue::preview`] is asked about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Clearing {
    /// As [`Queue::redrive`].
    Redrive,
    /// As [`Queue::purge`].
    PurgeBacklog,
    /// As [`Queue::purge_dead_letters`].
    PurgeDeadLetters,
}

/// What a redrive or a purge would apply to.
#[derive(Clone, Debug)]
pub struct Preview {
    /// How many messages that is.
    pub count: u64,
    what: Clearing,
    bound: String,
}

impl Preview {
    fn of_redrive(answer: v1::RedriveSubscriptionResponse) -> Self {
        Self { count: answer.redriven, what: Clearing::Redrive, bound: answer.bound }
    }
}

/// What a seek would do.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SeekPreview {
    /// Where each partition would go on.
    pub offsets: Vec<(u32, Offset)>,
    /// The unsettled messages that it would pass over.
    pub skipped: u64,
    /// The settled messages that it would deliver again, unless they are too many to count in time.
    pub repeated: Option<u64>,
}

impl Client {
    /// The subscription `name` of `topic`. This only checks the names.
    pub fn queue(&self, topic: &str, name: &str) -> Result<Queue> {
        check_name("topic", topic)?;
        check_name("subscription", name)?;
        Ok(Queue { client: self.clone(), topic: topic.to_owned(), name: name.to_owned() })
    }

    /// A topic's subscriptions in order of name, without their counts.
    pub async fn subscriptions(&self, topic: &str) -> Result<Vec<Subscription>> {
        let request = v1::ListSubscriptionsRequest { topic: topic.to_owned() };
        Ok(call!(self, read, subscriptions.list_subscriptions(request))?.subscriptions)
    }
}

impl Queue {
    /// Creates the subscription, and tells whether it is new. One with other settings is a
    /// [conflict](crate::ErrorCode::Conflict).
    pub async fn create(&self, settings: SubscriptionChange) -> Result<(Subscription, bool)> {
        let (topic, name) = self.names();
        let request = v1::CreateSubscriptionRequest { topic, name, settings: Some(settings.into()) };
        let answer = call!(self.client, repeatable_write, subscriptions.create_subscription(request))?;
        Ok((present(answer.subscription)?, answer.created))
    }

    /// Its settings and counts.
    pub async fn describe(&self) -> Result<Subscription> {
        self.describe_as(false).await
    }

    /// The same with its workers, and what each holds.
    pub async fn describe_with_workers(&self) -> Result<Subscription> {
        self.describe_as(true).await
    }

    async fn describe_as(&self, with_workers: bool) -> Result<Subscription> {
        let (topic, name) = self.names();
        let request = v1::GetSubscriptionRequest { topic, name, with_workers };
        present(call!(self.client, read, subscriptions.get_subscription(request))?.subscription)
    }

    /// Changes the settings that `change` names.
    pub async fn alter(&self, change: SubscriptionChange) -> Result<Subscription> {
        let (topic, name) = self.names();
        let request = v1::UpdateSubscriptionRequest { topic, name, settings: Some(change.into()) };
        present(call!(self.client, repeatable_write, subscriptions.update_subscription(request))?.subscription)
    }

    /// Deletes the subscription. Its dead-letter topic stays, and it can be restored for a time.
    pub async fn delete(&self) -> Result<()> {
        let (topic, name) = self.names();
        self.client.remove_subscription(&topic, &name, false).await.map(drop)
    }

    /// Connects as one of its workers.
    pub async fn worker(&self, options: WorkerOptions) -> Result<Worker> {
        Worker::start(self, options).await
    }

    /// Up to `max_messages` unsettled messages, the ready ones first. Changes nothing.
    pub async fn peek(&self, max_messages: u32) -> Result<Vec<Peeked>> {
        Ok(self.peek_as(v1::PeekRequest { max_messages, ..Default::default() }).await?.messages)
    }

    /// Up to `max_messages` of those that are out of attempts and block their key.
    pub async fn peek_blocked(&self, max_messages: u32) -> Result<Vec<Peeked>> {
        Ok(self.peek_as(v1::PeekRequest { max_messages, blocked: true, ..Default::default() }).await?.messages)
    }

    /// Up to `max_messages` of the dead letters that wait, newest first. `page_token` is empty, or from the page before.
    pub async fn peek_dead_letters(&self, max_messages: u32, page_token: &str) -> Result<DeadLetters> {
        let page_token = page_token.to_owned();
        self.peek_as(v1::PeekRequest { max_messages, dead_letters: true, page_token, ..Default::default() }).await
    }

    async fn peek_as(&self, request: v1::PeekRequest) -> Result<v1::PeekResponse> {
        let (topic, subscription) = self.names();
        let request = v1::PeekRequest { topic, subscription, ..request };
        call!(self.client, read, subscriptions.peek(request))
    }

    /// Tells why a message is not being delivered.
    pub async fn explain(&self, partition: u32, offset: Offset) -> Result<Explanation> {
        let (topic, subscription) = self.names();
        let request = v1::ExplainRequest { topic, subscription, partition, offset: offset.0 };
        present(call!(self.client, read, subscriptions.explain(request))?.explanation)
    }

    /// Settles messages that no worker holds, such as delayed ones, and tells how many those were.
    pub async fn cancel(&self, partition: u32, offsets: impl IntoIterator<Item = Offset>) -> Result<u64> {
        let ((topic, subscription), offsets) = (self.names(), offsets.into_iter().map(|offset| offset.0).collect());
        let request = v1::CancelRequest { topic, subscription, partition, offsets };
        Ok(call!(self.client, repeatable_write, subscriptions.cancel(request))?.cancelled)
    }

    /// In every partition, settles all before `to` and makes all from there on new. Every job in hand becomes stale.
    pub async fn seek(&self, to: Position) -> Result<()> {
        self.seek_as(v1::SeekSubscriptionRequest { to: Some(to.into()), ..Default::default() }).await
    }

    /// Like [`Queue::seek`], to an offset in each of some partitions.
    pub async fn seek_offsets(&self, offsets: impl IntoIterator<Item = (u32, Offset)>) -> Result<()> {
        let offsets = offsets.into_iter().map(|(partition, offset)| (partition, offset.0)).collect();
        self.seek_as(v1::SeekSubscriptionRequest { offsets, ..Default::default() }).await
    }

    /// Tells what a [`Queue::seek`] would do, and changes nothing. [`Queue::seek_offsets`] with the answer's offsets does
    /// just that, whatever is published in between.
    pub async fn preview_seek(&self, to: Position) -> Result<SeekPreview> {
        self.check_dry_runs().await?;
        let (topic, subscription) = self.names();
        let to = Some(to.into());
        let request = v1::SeekSubscriptionRequest { topic, subscription, to, dry_run: true, ..Default::default() };
        let v1::SeekSubscriptionResponse { offsets, skipped, repeated } =
            call!(self.client, read, subscriptions.seek_subscription(request))?;
        Ok(SeekPreview { offsets: offsets.into_iter().map(|(at, to)| (at, Offset(to))).collect(), skipped, repeated })
    }

    /// Gives the dead letters back to this subscription alone, frees blocked keys, and tells how many messages that is.
    pub async fn redrive(&self) -> Result<u64> {
        Ok(self.clear(Clearing::Redrive, false, "").await?.count)
    }

    /// Drops the backlog, and tells how long it was.
    pub async fn purge(&self) -> Result<u64> {
        Ok(self.clear(Clearing::PurgeBacklog, false, "").await?.count)
    }

    /// Drops the dead letters, and tells how many they were.
    pub async fn purge_dead_letters(&self) -> Result<u64> {
        Ok(self.clear(Clearing::PurgeDeadLetters, false, "").await?.count)
    }

    /// Counts what a redrive or a purge would apply to, and changes nothing.
    pub async fn preview(&self, what: Clearing) -> Result<Preview> {
        self.check_dry_runs().await?;
        self.clear(what, true, "").await
    }

    /// Counts the dead letters that `choice` takes, and changes nothing. [`Queue::carry_out`] then redrives those.
    pub async fn preview_redrive(&self, choice: RedriveChoice) -> Result<Preview> {
        self.check_dry_runs().await?;
        self.redrive_as(true, "", Some(choice)).await.map(Preview::of_redrive)
    }

    /// Redrives the oldest `count` of a previewed redrive, takes them out of the preview, and tells how many they were.
    pub async fn redrive_some(&self, preview: &mut Preview, count: NonZeroU32) -> Result<u64> {
        let choice = RedriveChoice { count: count.get(), ..RedriveChoice::default() };
        // With a bound of its own, a call that is repeated takes no further ones.
        let some = self.redrive_as(true, &preview.bound, Some(choice)).await?;
        self.redrive_as(false, &some.bound, None).await?;
        let left = if some.redriven < count.get().into() { 0 } else { preview.count.saturating_sub(some.redriven) };
        (preview.count, preview.bound) = (left, some.rest);
        Ok(some.redriven)
    }

    /// Does what was previewed, to nothing that has come since, and tells how many messages that was.
    pub async fn carry_out(&self, preview: &Preview) -> Result<u64> {
        Ok(self.clear(preview.what, false, &preview.bound).await?.count)
    }

    /// A broker of 0.1.0 knows no `dry_run`, and would do the real thing.
    async fn check_dry_runs(&self) -> Result<()> {
        if self.client.cluster().await?.format < Release::FORMAT_2 {
            return Err(Error::unavailable(
                "this cannot be previewed while some node runs 0.1.0; try again when all are upgraded",
            ));
        }
        Ok(())
    }

    async fn seek_as(&self, request: v1::SeekSubscriptionRequest) -> Result<()> {
        let (topic, subscription) = self.names();
        let request = v1::SeekSubscriptionRequest { topic, subscription, ..request };
        call!(self.client, write, subscriptions.seek_subscription(request)).map(drop)
    }

    async fn clear(&self, what: Clearing, dry_run: bool, bound: &str) -> Result<Preview> {
        if what == Clearing::Redrive {
            return self.redrive_as(dry_run, bound, None).await.map(Preview::of_redrive);
        }
        let ((topic, subscription), dead_letters) = (self.names(), what == Clearing::PurgeDeadLetters);
        let request =
            v1::PurgeSubscriptionRequest { topic, subscription, dead_letters, dry_run, bound: bound.to_owned() };
        let answer = call!(self.client, write, subscriptions.purge_subscription(request))?;
        Ok(Preview { count: answer.purged, what, bound: answer.bound })
    }

    async fn redrive_as(
        &self,
        dry_run: bool,
        bound: &str,
        choice: Option<RedriveChoice>,
    ) -> Result<v1::RedriveSubscriptionResponse> {
        let (topic, subscription) = self.names();
        let request = v1::RedriveSubscriptionRequest { topic, subscription, dry_run, bound: bound.to_owned(), choice };
        call!(self.client, repeatable_write, subscriptions.redrive_subscription(request))
    }

    pub(crate) fn names(&self) -> (String, String) {
        (self.topic.clone(), self.name.clone())
    }
}
