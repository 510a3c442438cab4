//! Reads one partition: as whole batches, as pages of messages, or only for its offsets.

pub(super) mod holding;
mod pages;

use std::time::Duration;

use tidelog_env::backoff::Backoff;
use tidelog_node::server::AnswerMemory;
use tidelog_proto::wire::batch::v1::{FetchResponse, Target};
use tidelog_proto::wire::owner::v1::ActiveProducer;
use tidelog_proto::wire::v1;
use tidelog_proto::{FetchLimits, Fetched, Offset, PartitionId, Position, Result, StoredMessage, Timestamp, limits};

pub(super) use self::pages::Pages;
pub use self::pages::{DEFAULT_MESSAGES, Page};
use crate::access::{Caller, Need, rules};
use crate::routing::{Route, Router};

/// How a stream reads: far ahead of small answers, so that no batch is read once for each of them.
pub(super) const FOLLOWING: FetchLimits =
    FetchLimits { max_messages: limits::REQUEST_MESSAGES, max_bytes: 1 << 20, wait: Duration::from_secs(30) };

/// How it waits out an outage.
pub(super) const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

/// The service for plain readers.
pub struct Reading {
    pub(super) router: Router,
}

/// Where a [`Cursor`] begins.
pub enum Start {
    /// At a position.
    At(Position),
    /// So many messages before the end.
    Last(u64),
}

impl Reading {
    /// Whole batches, in one call. The door must encode them before it waits for anything else.
    pub async fn fetch(&self, caller: &Caller, target: Target, from: Position, limits: FetchLimits) -> Result<Fetched> {
        caller.admit(rules::READ.on(&target.topic)).await?;
        let reading = async {
            holding::fetch(&self.router, &caller.memory, &self.router.route(target).await?, from, limits).await
        };
        Ok(caller.until_revoked(reading).await??.0)
    }

    /// The same for a broker in another zone, which is told only which batches those are, if there are any.
    pub async fn fetch_references(
        &self,
        caller: &Caller,
        target: Target,
        from: Position,
        limits: FetchLimits,
    ) -> Result<FetchResponse> {
        caller.require(Need::Node)?;
        let route = self.router.route(target).await?;
        let (mut fetched, ..) = holding::fetch(&self.router, &caller.memory, &route, from, limits).await?;
        let references = self.router.references(&route, &fetched.batches).filter(|_| !fetched.batches.is_empty());
        if references.is_some() {
            fetched.batches.clear();
        }
        Ok(FetchResponse { references, ..fetched.into() })
    }

    /// A partition, for a door that fetches from it repeatedly and paces its caller itself.
    pub async fn source(&self, caller: &Caller, target: Target) -> Result<Source> {
        caller.require(rules::READ.on(&target.topic))?;
        Ok(Source { router: self.router.clone(), route: self.router.route(target).await? })
    }

    /// The same without its messages. A timestamp counts as it is, even if it lies ahead.
    pub async fn offsets(&self, caller: &Caller, target: Target) -> Result<Offsets> {
        caller.require(rules::SEE_TOPIC.on(&target.topic))?;
        let route = self.router.route(Target { trust_timestamps: true, ..target }).await?;
        Ok(Offsets(Source { router: self.router.clone(), route }))
    }

    /// Reads the first page's worth of a partition, on behalf of `group` unless that is empty.
    pub async fn cursor(
        &self,
        caller: &Caller,
        (topic, partition): (&str, u32),
        group: String,
        start: Start,
        limits: FetchLimits,
    ) -> Result<Cursor> {
        caller.admit(rules::READ.on(topic)).await?;
        let (router, topic) = (self.router.clone(), self.router.topic(topic).await?);
        let reading = async {
            let route = router.route_to(&topic, partition).await?.for_group(group);
            let from = match start {
                Start::At(position) => position,
                Start::Last(count) => Position::Offset(router.offset_of_last(&route, count).await?),
            };
            let pages = Pages::new(partition, holding::fetch(&router, &caller.memory, &route, from, limits).await?);
            Ok(Cursor { source: Source { router, route }, memory: caller.memory.clone(), limits, pages })
        };
        self.router.unless_topic_replaced(caller.until_revoked(reading).await?, &topic).await
    }
}

/// A partition that a caller may read.
pub struct Source {
    router: Router,
    route: Route,
}

impl Source {
    /// Its id in the catalog.
    pub fn partition_id(&self) -> PartitionId {
        self.route.partition_id()
    }

    /// Whole confirmed batches, waiting for the first up to `limits.wait`.
    pub async fn fetch(&self, from: Position, limits: FetchLimits) -> Result<Fetched> {
        self.router.fetch(&self.route, from, limits).await
    }

    /// What a fetch from the end would answer, without any message that is confirmed meanwhile.
    pub async fn ends(&self) -> Result<Fetched> {
        Ok(Fetched { batches: Vec::new(), ..self.fetch(Position::Latest, FetchLimits::default()).await? })
    }
}

/// A partition whose offsets a caller may look up.
pub struct Offsets(Source);

impl Offsets {
    /// The offset after the last confirmed message that its target's isolation shows.
    pub async fn end(&self) -> Result<Offset> {
        Ok(self.0.ends().await?.end)
    }

    /// The idempotent producers that it has heard from last.
    pub async fn producers(&self, most: u32) -> Result<Vec<ActiveProducer>> {
        self.0.router.active_producers(&self.0.route, most).await
    }

    /// The first message with the highest timestamp. Headers have the highest so far, but its message may be gone, so this
    /// searches among all times. A lookup beyond the highest reads nothing.
    pub async fn latest_dated(&self) -> Result<Option<(Offset, Option<Timestamp>)>> {
        let (mut latest, mut low, mut high) = (None, 0, i64::MAX);
        while low <= high {
            let probe = i64::midpoint(low, high);
            match self.first_since(Timestamp(probe)).await? {
                Some(found @ (_, Some(Timestamp(i64::MAX)))) => return Ok(Some(found)),
                Some(found) => (latest, low) = (Some(found), found.1.map_or(probe, |time| time.0.max(probe)) + 1),
                None => high = probe - 1,
            }
        }
        Ok(latest)
    }

    /// The offset and timestamp of the first message that is dated `time` or later. It decompresses a batch.
    pub async fn first_since(&self, time: Timestamp) -> Result<Option<(Offset, Option<Timestamp>)>> {
        let limits = FetchLimits { max_messages: 1, max_bytes: 1, ..FetchLimits::default() };
        let mut from = Position::Time(time);
        loop {
            let fetched = self.0.fetch(from, limits).await?;
            from = Position::Offset(fetched.next_offset());
            let Some(stored) = fetched.batches.into_iter().next() else { return Ok(None) };
            if stored.batch.is_marker() {
                continue;
            }
            let first = self.0.router.env().compute(move || stored.messages(0, fetched.offset)?.next().transpose());
            // Compaction may have left nothing of the batch from there on.
            if let Some(first) = first.await? {
                return Ok(Some((first.offset, first.message.timestamp)));
            }
        }
    }
}

/// Reads one partition, page by page.
pub struct Cursor {
    source: Source,
    memory: AnswerMemory,
    limits: FetchLimits,
    pages: Pages,
}

impl Cursor {
    /// The next page of what has been read. `encode` gives a message's form in the answer, and the size of that.
    pub async fn page<T>(&mut self, encode: impl Fn(&StoredMessage) -> (T, usize)) -> Result<Page<T>> {
        self.pages.take(self.source.router.env(), self.limits, encode).await
    }

    /// Returns once there is a message for a page. It outlasts any outage.
    pub async fn wait_for_more(&mut self) -> Result<()> {
        let limits = FetchLimits { max_bytes: self.limits.max_bytes.max(FOLLOWING.max_bytes), ..FOLLOWING };
        let mut backoff = RETRY;
        while let Some(offset) = self.pages.exhausted_at() {
            let Source { router, route } = &self.source;
            match holding::fetch(router, &self.memory, route, Position::Offset(offset), limits).await {
                Ok(fetched) => self.pages = Pages::new(self.source.route.partition, fetched),
                Err(error) if error.code.is_transient() => backoff.pause(self.source.router.env()).await,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// A message in protobuf, and what it adds to the size of an answer.
pub fn message_to_wire(stored: &StoredMessage) -> (v1::StoredMessage, usize) {
    let wire = v1::StoredMessage::from(stored.clone());
    let size_bytes = prost::encoding::message::encoded_len(1, &wire);
    (wire, size_bytes)
}
