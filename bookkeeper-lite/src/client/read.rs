//! Reads a segment from whichever member of its ensemble has a good copy.
//!
//! An entry never changes once it is written, so one verified copy is as good as any other. The caller supplies the
//! sealed or confirmed end, past which nothing is read.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tidelog_env::backoff::Backoff;
use tidelog_metadata::Segment;
use tidelog_proto::entry::{Entry, EntryError, EntryHeader};
use tidelog_proto::wire::bookie::v1 as wire;
use tidelog_proto::{EntryId, Error, ErrorCode, NodeId, Offset, SegmentId, Timestamp};
use tokio::time::{Instant, timeout};
use tonic::Status;

use super::{Bookies, Peer};
use crate::timing;

/// For this long afterwards, the slow one is asked after the others.
const SLOW_FOR: Duration = Duration::from_secs(5);

/// The pauses while a bookie of this zone has yet to flush what the others have.
const FLUSH_PAUSES: Backoff = Backoff::new(Duration::from_millis(1), Duration::from_millis(20));

/// The entry that a read starts at.
#[derive(Clone, Copy, Debug)]
pub enum ReadFrom {
    /// This one.
    Entry(EntryId),
    /// The one that holds this offset.
    Offset(Offset),
    /// The first with a message of this time or a later one.
    Time(Timestamp),
}

/// How much a read returns. It returns at least one entry.
#[derive(Clone, Copy, Debug)]
pub struct ReadLimits {
    /// The size of the entries.
    pub max_bytes: usize,
    /// No entry is added once they cover this many messages. Zero means no limit.
    pub max_messages: usize,
}

impl ReadLimits {
    /// Just the first entry.
    pub const ONE: Self = Self::bytes(1);

    /// Up to `max_bytes`, however many messages that is.
    pub const fn bytes(max_bytes: usize) -> Self {
        Self { max_bytes, max_messages: 0 }
    }
}

/// No member of the ensemble gave a good copy.
#[derive(Clone, Debug, thiserror::Error)]
#[error("no bookie could serve segment {segment} ({})", .causes.join("; "))]
pub struct ReadError {
    segment: SegmentId,
    causes: Vec<String>,
    /// Every member answered, and at least one with damage: waiting will not help.
    damaged: bool,
}

impl ReadError {
    pub(crate) fn is_damage(&self) -> bool {
        self.damaged
    }
}

impl From<ReadError> for Error {
    fn from(error: ReadError) -> Self {
        if error.damaged {
            Self::new(ErrorCode::DataDamaged, error.to_string())
        } else {
            Self::unavailable(format!("{error}; try again"))
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Miss {
    #[error("{0}")]
    Unreachable(String),
    #[error("its copy is incomplete")]
    Behind,
    #[error("{0}")]
    Damaged(String),
}

/// What a read can return.
trait Part: Sized {
    fn read(peer: &Peer, request: wire::ReadRequest) -> impl Future<Output = Result<Vec<wire::Entry>, Status>> + Send;

    fn verify(wire: wire::Entry) -> Result<Self, EntryError>;

    fn header(&self) -> &EntryHeader;
}

impl Part for Entry {
    async fn read(peer: &Peer, request: wire::ReadRequest) -> Result<Vec<wire::Entry>, Status> {
        Ok(wire::READ.call(peer.channel.clone(), request).await?.into_inner().entries)
    }

    fn verify(wire: wire::Entry) -> Result<Self, EntryError> {
        wire.try_into()
    }

    fn header(&self) -> &EntryHeader {
        &self.header
    }
}

impl Part for EntryHeader {
    async fn read(peer: &Peer, request: wire::ReadRequest) -> Result<Vec<wire::Entry>, Status> {
        let result = peer.header_reads.ask(request).await?;
        match tonic::Code::from(result.status_code) {
            tonic::Code::Ok => Ok(result.entries),
            code => Err(Status::new(code, result.status_message)),
        }
    }

    fn verify(wire: wire::Entry) -> Result<Self, EntryError> {
        Self::parse(&wire.header)
    }

    fn header(&self) -> &EntryHeader {
        self
    }
}

#[derive(Clone, Copy)]
struct Query {
    segment: SegmentId,
    from: ReadFrom,
    end: EntryId,
    limits: ReadLimits,
    /// The entries may have been confirmed a moment ago, without the bookie of this zone.
    is_fresh: bool,
}

impl Bookies {
    /// One or more consecutive verified entries before `end`. The caller knows that `from` lies before it.
    pub async fn read_entries(
        &self,
        segment: &Segment,
        from: ReadFrom,
        end: EntryId,
        limits: ReadLimits,
    ) -> Result<Vec<Entry>, ReadError> {
        self.read(&segment.ensemble, Query { segment: segment.id, from, end, limits, is_fresh: false }).await
    }

    /// As [`Bookies::read_entries`], for entries that are confirmed. A bookie of this zone gets a moment to flush them,
    /// before one of another is asked.
    pub async fn read_confirmed(
        &self,
        segment: &Segment,
        from: ReadFrom,
        end: EntryId,
        limits: ReadLimits,
    ) -> Result<Vec<Entry>, ReadError> {
        let is_fresh = !self.zone.name.is_empty();
        self.read(&segment.ensemble, Query { segment: segment.id, from, end, limits, is_fresh }).await
    }

    /// As [`Bookies::read_entries`], without the payloads.
    pub async fn read_headers(
        &self,
        segment: &Segment,
        from: ReadFrom,
        end: EntryId,
        limits: ReadLimits,
    ) -> Result<Vec<EntryHeader>, ReadError> {
        self.read(&segment.ensemble, Query { segment: segment.id, from, end, limits, is_fresh: false }).await
    }

    async fn read<T: Part>(&self, ensemble: &[NodeId], query: Query) -> Result<Vec<T>, ReadError> {
        // Ensembles are in random order, so asking the first healthy member of this zone, or else of any, spreads reads
        // and keeps each one's caches warm.
        let catalog = self.metadata.catalog();
        let mut members = ensemble.to_vec();
        members.sort_by_cached_key(|id| {
            let was_slow =
                self.peer(*id).is_some_and(|peer| peer.slow_at.lock().is_some_and(|at| at.elapsed() < SLOW_FOR));
            let node = catalog.node(*id);
            let is_far = node.is_some_and(|node| node.is_far_from(&self.zone.name));
            (!(node.is_some_and(|node| node.up) && self.is_reachable(*id)), was_slow, is_far)
        });

        let mut untried = members.into_iter();
        let mut asked = FuturesUnordered::new();
        let mut misses = Vec::new();
        loop {
            let latest = untried.next();
            asked.extend(latest.map(|bookie| async move { (bookie, self.read_patiently(bookie, query).await) }));
            match timeout(timing::HEDGE_AFTER, asked.next()).await {
                Ok(Some((_, Ok(parts)))) => return Ok(parts),
                Ok(Some((bookie, Err(miss)))) => misses.push((bookie, miss)),
                Ok(None) => break,
                Err(_) => {
                    if let Some(peer) = latest.and_then(|bookie| self.peer(bookie)) {
                        *peer.slow_at.lock() = Some(Instant::now());
                    }
                }
            }
        }
        let any = |kind: fn(&Miss) -> bool| misses.iter().any(|(_, miss)| kind(miss));
        let name = |id: NodeId| catalog.node(id).map_or_else(|| id.to_string(), |node| node.address.clone());
        Err(ReadError {
            segment: query.segment,
            causes: misses.iter().map(|(bookie, miss)| format!("{}: {miss}", name(*bookie))).collect(),
            damaged: any(|miss| matches!(miss, Miss::Damaged(_))) && !any(|miss| matches!(miss, Miss::Unreachable(_))),
        })
    }

    /// It outlasts the hedge, which marks a bookie that stays behind as slow.
    async fn read_patiently<T: Part>(&self, bookie: NodeId, query: Query) -> Result<Vec<T>, Miss> {
        let (give_up_at, mut pauses) = (Instant::now() + 2 * timing::HEDGE_AFTER, FLUSH_PAUSES);
        let is_near = || self.peer(bookie).is_some_and(|peer| !peer.is_far);
        loop {
            match self.read_from(bookie, query).await {
                Err(Miss::Behind) if query.is_fresh && is_near() && Instant::now() < give_up_at => {
                    pauses.pause(&self.env).await
                }
                read => return read,
            }
        }
    }

    async fn read_from<T: Part>(&self, bookie: NodeId, query: Query) -> Result<Vec<T>, Miss> {
        let peer = self.peer(bookie).ok_or_else(|| Miss::Unreachable("it has left the cluster".into()))?;
        let entries = match timeout(timing::READ_TIMEOUT, T::read(&peer, query.to_wire(peer.endpoint.target))).await {
            Ok(Ok(entries)) => entries,
            Ok(Err(status)) if status.code() == tonic::Code::DataLoss => {
                return Err(Miss::Damaged(status.message().to_owned()));
            }
            Ok(Err(status)) => return Err(Miss::Unreachable(Error::from_read(&status).message)),
            Err(_) => return Err(Miss::Unreachable("it does not answer".into())),
        };
        if peer.is_far {
            self.zone.read_bytes.inc_by(entries.iter().map(|it| (it.header.len() + it.payload.len()) as u64).sum());
        }
        let parts = entries.into_iter().map(T::verify).collect::<Result<Vec<T>, _>>();
        let parts = parts.map_err(|error| Miss::Damaged(error.to_string()))?;
        query.check(&parts)?;
        Ok(parts)
    }
}

impl Query {
    fn to_wire(self, target: wire::Target) -> wire::ReadRequest {
        let from = match self.from {
            ReadFrom::Entry(entry) => wire::read_request::From::Entry(entry.0),
            ReadFrom::Offset(offset) => wire::read_request::From::Offset(offset.0),
            ReadFrom::Time(time) => wire::read_request::From::Timestamp(time.0),
        };
        wire::ReadRequest {
            target: Some(target),
            segment: Some(self.segment.into()),
            from: Some(from),
            end_entry: self.end.0,
            max_bytes: self.limits.max_bytes.try_into().unwrap_or(u32::MAX),
            max_messages: self.limits.max_messages.try_into().unwrap_or(u32::MAX),
        }
    }

    /// Sound entries are still wrong if they are not the ones asked for.
    fn check<T: Part>(&self, parts: &[T]) -> Result<(), Miss> {
        let first = parts.first().ok_or(Miss::Behind)?.header();
        let starts_right = match self.from {
            ReadFrom::Entry(entry) => first.entry == entry,
            ReadFrom::Offset(offset) => (first.contents.first_offset..first.contents.next_offset).contains(&offset),
            ReadFrom::Time(time) => first.contents.latest_timestamp >= time,
        };
        let in_place = parts.iter().map(T::header).zip(first.entry.0..).all(|(header, place)| {
            header.segment == self.segment && header.entry.0 == place && header.entry < self.end
        });
        if starts_right && in_place { Ok(()) } else { Err(Miss::Damaged("it sent entries out of place".into())) }
    }
}
