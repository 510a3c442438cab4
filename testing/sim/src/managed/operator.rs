//! What the operator does. Each call that gives messages up names them by offsets or by a bound, so it does no more if
//! it is repeated or arrives late.

use std::ops::Range;

use anyhow::{Result, ensure};
use tidelog_proto::access::Right;
use tidelog_proto::json::parse_filter;
use tidelog_proto::subscription::Overflow;
use tidelog_proto::wire::v1;
use tidelog_proto::{Error, ErrorCode, Position, SubscriptionChange};
use tokio::time::{Instant, sleep};

use super::Round;
use super::accounts::Place;
use crate::cluster::until;
use crate::door::Door;

#[derive(Clone, Copy, Debug)]
enum Operation {
    Seek,
    Purge,
    PurgeLetters,
    Cancel,
    Redrive,
    RedriveSome,
    Refilter,
    Limit,
    Grow,
    DeleteRecords,
    Offload,
    Token,
}

impl Round<'_> {
    /// Each round draws its own kinds of operation, since one that gives much up hides the loss of a little.
    pub(super) async fn meddle(&self, until: Instant) -> Result<()> {
        use Operation::*;
        let dice = &self.cluster.dice;
        let optional = [Seek, Purge, PurgeLetters, Cancel, RedriveSome, Refilter, Grow, DeleteRecords, Offload, Token];
        let kinds = Vec::from_iter(optional.into_iter().filter(|_| dice.one_in(3)).chain([Redrive, Limit]));
        while Instant::now() < until {
            sleep(dice.millis(50..=800)).await;
            let operation = dice.pick(&kinds);
            tracing::info!(?operation, self.topic, "the operator meddles");
            match operation {
                Seek => self.seek().await?,
                Purge => self.purge(false).await?,
                PurgeLetters => self.purge(true).await?,
                Cancel => self.cancel().await?,
                Redrive => {
                    let bound = if dice.one_in(2) { self.redrive(true, String::new()).await? } else { String::new() };
                    self.redrive(false, bound).await?;
                }
                RedriveSome => self.redrive_some().await?,
                // Every message passes each of these, so none may go missing over the change.
                Refilter => {
                    let filter = parse_filter(dice.pick(&["{}", r#"{"key": {}}"#, r#"{"headers": {"kind": "job"}}"#]))?;
                    self.alter(SubscriptionChange { filter: Some(filter), ..Default::default() }).await?;
                }
                Limit => {
                    let max_length = Some(dice.pick(&[0, 3, 10]));
                    let overflow = Some(dice.pick(&[Overflow::DropOldest, Overflow::Reject]));
                    self.alter(SubscriptionChange { max_length, overflow, ..Default::default() }).await?;
                }
                Grow => self.grow().await?,
                DeleteRecords => self.delete_records().await?,
                Offload if self.cluster.shape.has_store => {
                    let request = v1::OffloadTopicRequest { name: self.topic.clone() };
                    let _: v1::OffloadTopicResponse = self.insist("Topics/OffloadTopic", request).await?;
                }
                Offload => {}
                Token => self.use_token().await?,
            }
        }
        Ok(())
    }

    pub(super) async fn alter(&self, change: SubscriptionChange) -> Result<()> {
        let (topic, name) = self.names();
        let request = v1::UpdateSubscriptionRequest { topic, name, settings: Some(change.into()) };
        let _: v1::UpdateSubscriptionResponse = self.insist("Subscriptions/UpdateSubscription", request).await?;
        Ok(())
    }

    /// Returns the bound of a dry run.
    pub(super) async fn redrive(&self, dry_run: bool, bound: String) -> Result<String> {
        let (topic, subscription) = self.names();
        let request = v1::RedriveSubscriptionRequest { topic, subscription, dry_run, bound, choice: None };
        Ok(self.insist::<v1::RedriveSubscriptionResponse>("Subscriptions/RedriveSubscription", request).await?.bound)
    }

    /// Looks at the letters, and redrives a few of one key.
    async fn redrive_some(&self) -> Result<()> {
        let (topic, subscription) = self.names();
        let request = v1::PeekRequest { topic, subscription, dead_letters: true, ..Default::default() };
        let v1::PeekResponse { messages, .. } = self.insist("Subscriptions/Peek", request).await?;
        ensure!(messages.iter().all(|it| it.topic == self.dead_letters), "{messages:?} are not its letters");
        let (key, (topic, subscription)) = (messages.into_iter().find_map(|it| it.message?.key), self.names());
        let choice = Some(v1::RedriveChoice { key, count: 2, ..Default::default() });
        let request = v1::RedriveSubscriptionRequest { topic, subscription, choice, ..Default::default() };
        let v1::RedriveSubscriptionResponse { redriven, .. } =
            self.insist("Subscriptions/RedriveSubscription", request).await?;
        ensure!(redriven <= 2, "{redriven} letters were redriven in place of two");
        Ok(())
    }

    async fn purge(&self, dead_letters: bool) -> Result<()> {
        let ((topic, subscription), method) = (self.names(), "Subscriptions/PurgeSubscription");
        let shown = Vec::from_iter(self.accounts.borrow().places.values().copied().filter(|_| !dead_letters));
        let request =
            v1::PurgeSubscriptionRequest { topic, subscription, dead_letters, dry_run: true, bound: "".into() };
        let v1::PurgeSubscriptionResponse { bound, .. } = self.insist(method, request.clone()).await?;
        self.give_up([]);
        if !dead_letters {
            let mut accounts = self.accounts.borrow_mut();
            accounts.purged_before = accounts.sent();
        }
        // Messages keep coming between the preview and its confirmation.
        sleep(self.cluster.dice.millis(0..=500)).await;
        let _: v1::PurgeSubscriptionResponse =
            self.insist(method, v1::PurgeSubscriptionRequest { dry_run: false, bound, ..request }).await?;
        self.accounts.borrow_mut().settled_at.extend(shown.into_iter().map(|place| (place, Instant::now())));
        Ok(())
    }

    async fn seek(&self) -> Result<()> {
        let ((topic, subscription), method) = (self.names(), "Subscriptions/SeekSubscription");
        let to = Some(self.cluster.dice.pick(&[Position::Earliest, Position::Latest]).into());
        let request = v1::SeekSubscriptionRequest { topic, subscription, to, dry_run: true, ..Default::default() };
        let v1::SeekSubscriptionResponse { offsets, .. } = self.insist(method, request.clone()).await?;
        self.accounts.borrow_mut().has_sought = true;
        self.give_up(offsets.iter().map(|(partition, offset)| (*partition, 0)..(*partition, *offset)));
        match self.insist(method, v1::SeekSubscriptionRequest { to: None, offsets, dry_run: false, ..request }).await {
            // What was settled meanwhile may have been dropped.
            Ok(v1::SeekSubscriptionResponse { .. }) | Err(Error { code: ErrorCode::OffsetOutOfRange, .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    async fn cancel(&self) -> Result<()> {
        let Some(place @ (partition, offset)) = self.recent_place() else { return Ok(()) };
        self.accounts.borrow_mut().given_up.push(place..(partition, offset + 1));
        let (topic, subscription) = self.names();
        let request = v1::CancelRequest { topic, subscription, partition, offsets: vec![offset] };
        let v1::CancelResponse { cancelled } = self.insist("Subscriptions/Cancel", request).await?;
        self.accounts.borrow_mut().settled_at.extend((cancelled > 0).then(|| (place, Instant::now())));
        Ok(())
    }

    async fn grow(&self) -> Result<()> {
        let partitions = Some(self.partitions().await?.len() as u32 + 1);
        let settings = Some(v1::TopicSettings { partitions, ..Default::default() });
        let request = v1::UpdateTopicRequest { name: self.topic.clone(), settings };
        match self.insist("Topics/UpdateTopic", request).await {
            // A broker that is cut off from the metadata service describes the topic as it last knew it.
            Ok(v1::UpdateTopicResponse { .. }) | Err(Error { code: ErrorCode::Conflict, .. }) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    async fn delete_records(&self) -> Result<()> {
        let Some(place @ (partition, offset)) = self.recent_place() else { return Ok(()) };
        self.give_up([(partition, 0)..place]);
        match self.insist_on(async |door| door.delete_records(&self.topic, partition, offset).await).await {
            Ok(_) => _ = self.accounts.borrow_mut().starts.insert(partition, offset),
            // Kafka's clients take that for a broker that is behind, and ask again.
            Err(error) => ensure!(error.code == ErrorCode::TopicNotFound, error),
        }
        Ok(())
    }

    /// A new token works at once through any broker, for no more than it was made for.
    async fn use_token(&self) -> Result<()> {
        let name = format!("token-{}", self.cluster.dice.between(0..=u64::MAX - 1));
        let grants = vec![v1::Grant { right: Right::Monitor.into(), topics: self.topic.clone() }];
        let settings = Some(v1::TokenSettings { grants, ..Default::default() });
        let created =
            self.door().call("Tokens/CreateToken", v1::CreateTokenRequest { name: name.clone(), settings }).await;
        let Ok(v1::CreateTokenResponse { secret, .. }) = created else { return Ok(()) };
        let request = v1::FetchRequest { topic: self.topic.clone(), ..Default::default() };
        let fetch = async |door: Door| door.with_secret(&secret).call("Messages/Fetch", request.clone()).await;
        let fetched: Result<v1::FetchResponse, _> = self.insist_on(fetch).await;
        ensure!(fetched.as_ref().is_err_and(|it| it.code == ErrorCode::PermissionDenied), "a monitor got {fetched:?}");
        // Whether or not that succeeds, the revocation must end every secret.
        let rotation = v1::RotateTokenRequest { name: name.clone(), overlap: None };
        let rotated: Result<v1::RotateTokenResponse, _> = self.door().call("Tokens/RotateToken", rotation).await;
        match self.insist("Tokens/RevokeToken", v1::RevokeTokenRequest { name }).await {
            Ok(v1::RevokeTokenResponse {}) | Err(Error { code: ErrorCode::NotFound, .. }) => {}
            Err(error) => return Err(error.into()),
        }
        self.accounts.borrow_mut().revoked.extend([secret].into_iter().chain(rotated.map(|rotated| rotated.secret)));
        Ok(())
    }

    /// What has been confirmed comes to hold at every broker.
    pub(super) async fn check_operator(&self) -> Result<()> {
        let (starts, revoked) = (self.accounts.borrow().starts.clone(), self.accounts.borrow().revoked.clone());
        for door in self.doors {
            for secret in &revoked {
                let is_refused = async || {
                    let caller = door.with_secret(secret).call("Tokens/GetCaller", v1::GetCallerRequest {}).await;
                    matches!(caller, Err::<v1::GetCallerResponse, _>(Error { code: ErrorCode::Unauthenticated, .. }))
                };
                until("a revoked token is refused", is_refused).await?;
            }
        }
        let has_moved = async || {
            let partitions = self.partitions().await.unwrap_or_default();
            starts.iter().all(|(number, start)| partitions.get(*number as usize).is_some_and(|it| it.start >= *start))
        };
        until("deleted records stay deleted", has_moved).await
    }

    fn give_up(&self, places: impl IntoIterator<Item = Range<Place>>) {
        let mut accounts = self.accounts.borrow_mut();
        accounts.given_up.extend(places);
        accounts.letters_given_up = accounts.sent();
    }

    fn recent_place(&self) -> Option<Place> {
        self.accounts.borrow().places.values().nth_back(self.cluster.dice.between(0..=4) as usize).copied()
    }

    async fn partitions(&self) -> Result<Vec<v1::Partition>, Error> {
        let request = v1::GetTopicRequest { name: self.topic.clone(), ..Default::default() };
        let described: v1::GetTopicResponse = self.insist("Topics/GetTopic", request).await?;
        Ok(described.topic.unwrap_or_default().partitions)
    }
}
