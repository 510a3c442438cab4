//! A partition's read path: the tail cache first, then a bookie, then the object store. Only confirmed entries are ever
//! read. A read passes over offsets that compaction or a loss has emptied, and over those of private entries that
//! are meant for another reader, and over what its [`Sight`] does not show.

use std::time::Duration;

use bookkeeper_lite::{ReadFrom, ReadLimits};
use tidelog_metadata::Seal;
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::{Entry, EntryHeader};
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{
    Error, ErrorCode, FetchLimits, Fetched, GroupId, Offset, Position, Result, SegmentId, StoredBatch, SubscriptionId,
    Timestamp,
};

use super::segments::Found;
use super::sight::Sight;
use super::{CHECK_PATIENCE, OwnedPartition, moved};
use crate::offset_set;
use crate::returned::Addressee;

/// Once a take-over has lasted this long, tiered messages are served without it. They need no bookie.
const SLOW_TAKE_OVER: Duration = Duration::from_millis(300);

/// A fetch that has passed over this much answers with how far it has come.
const PASSED_BYTES: usize = 32 << 20;

/// Who reads, as far as that decides what is found.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Reader<'a> {
    /// The group on whose behalf, or empty. It also finds the dead letters that have returned to it.
    pub(crate) group: &'a str,
    /// A lookup by time also finds the dead letters that have returned to this subscription.
    pub(crate) subscription: Option<SubscriptionId>,
    /// Whether a lookup by time takes a timestamp as it is, even if it lies ahead.
    pub(crate) trusts_timestamps: bool,
    pub(crate) isolation: Isolation,
}

impl<'a> Reader<'a> {
    pub(crate) const ANYONE: Self = Self::of_group("");

    pub(crate) const fn of_group(group: &'a str) -> Self {
        Self { group, subscription: None, trusts_timestamps: false, isolation: Isolation::Unspecified }
    }

    pub(crate) const fn of_subscription(id: SubscriptionId) -> Self {
        Self { subscription: Some(id), ..Self::ANYONE }
    }
}

impl OwnedPartition {
    pub(crate) async fn fetch(&self, from: Position, limits: FetchLimits, reader: Reader<'_>) -> Result<Fetched> {
        let (offset, mut sight) = self.resolve(from, reader).await?;
        if offset >= sight.end && !limits.wait.is_zero() {
            sight = self.sight_beyond(offset, reader.isolation, limits.wait).await?.unwrap_or(sight);
        }
        let (end, cached_from) = (sight.end, sight.cached_from());
        let mut answer = Answer::new(offset, sight, limits);
        // A subscription asks only where to go on, and a read would pass over what has returned to it.
        answer.full = reader.subscription.is_some();
        // The tail cache still has what compaction has removed.
        let cached_from = {
            let catalog = self.context.metadata.catalog();
            catalog.compactable_end(catalog.partition(self.id).ok_or_else(moved)?).max(cached_from)
        };
        while !answer.full && answer.reached < end && (answer.reached < cached_from || !self.read_cache(&mut answer)) {
            match Box::pin(self.read_segment(&mut answer, reader)).await {
                Ok(()) => {}
                Err(error) if answer.fetched.batches.is_empty() => return Err(error),
                // The next fetch starts where this failed, and reports it if it lasts.
                Err(_) => break,
            }
        }
        if answer.reached > end.max(offset) {
            // A later owner's compaction has taken the read past what this one knows of, so all before there is decided.
            let unstable = answer.fetched.unstable.take().map(|it| answer.reached..it.end);
            answer.fetched.unstable = unstable.filter(|it| !it.is_empty());
        }
        answer.fetched.end = end.max(answer.reached);
        Ok(answer.fetched)
    }

    /// When the first message from `offset` on was stored, and the size of the segments after the one that it is in.
    /// The private entries that are meant for another than `reader`, if there is one, are left out.
    pub(crate) async fn backlog_for(
        &self,
        mut offset: Offset,
        reader: Option<Reader<'_>>,
    ) -> Result<Option<(Timestamp, u64)>> {
        let (catalog, id, listed_bytes, since) = loop {
            let reaches = move |seal: &Seal| seal.next_offset > offset;
            let Some(mut found) = self.find(reaches) else { return Ok(None) };
            let (id, listed_bytes) = (found.segment.id, self.context.narrow(&mut found, &reaches).await?);
            let Some(EntryHeader { contents, .. }) = self.header_at(&found, offset).await? else {
                offset = found.seal.next_offset;
                continue;
            };
            let (first, sight) = (offset.max(contents.first_offset), self.sight(Isolation::Unspecified).await?);
            offset = match reader.filter(|_| contents.is_private) {
                _ if first >= sight.end => return Ok(None),
                _ if !sight.shows_entry(&contents) => self.first_not_hidden(contents.next_offset).await?,
                Some(reader) => {
                    let private = self.private_entries(first..self.end().await?, reader).await?;
                    offset_set::first_outside(&private.hidden, first)
                }
                None => first,
            };
            if offset == first {
                break (found.catalog, id, listed_bytes, contents.appended_at);
            }
        };
        let recent = self.recent();
        let confirmed = |id| recent.iter().find(|(recent, _)| *recent == id).map(|(_, confirmed)| *confirmed);
        let later = catalog.log_from(id).skip(1).filter_map(|later| later.seal.or_else(|| confirmed(later.id)));
        Ok(Some((since, listed_bytes + later.map(|seal| seal.size_bytes).sum::<u64>())))
    }

    /// The first offset from `first` on that is not known to be a marker or aborted.
    async fn first_not_hidden(&self, first: Offset) -> Result<Offset> {
        self.with_tail(|tail| {
            let [markers, aborted] = [&tail.transactions.markers, &tail.transactions.aborted].map(|it| &*it.offsets);
            let step = |offset: &Offset| {
                Some(offset_set::first_outside(aborted, offset_set::first_outside(markers, *offset)))
                    .filter(|next| next > offset)
            };
            std::iter::successors(Some(first), step).last().unwrap_or(first)
        })
        .await
    }

    /// The header of the segment's first entry that has a message from `offset` on, unless compaction has left none.
    async fn header_at(&self, found: &Found, offset: Offset) -> Result<Option<EntryHeader>> {
        let Found { segment, seal, .. } = found;
        let mut from = offset.max(seal.first_offset);
        if segment.object.is_none() {
            let headers = self.context.bookies.read_headers(segment, ReadFrom::Offset(from), seal.end, ReadLimits::ONE);
            return Ok(headers.await?.into_iter().next());
        }
        while from < seal.next_offset
            && let Some(entry) =
                self.context.read_found(found, ReadFrom::Offset(from), ReadLimits::ONE).await?.into_iter().next()
        {
            let (header, stored) = (entry.header.clone(), stored_batch(entry)?);
            let Some(stored) = stored.filter(|it| it.first_offset < from) else { return Ok(Some(header)) };
            if self.context.env.compute(move || stored.messages(0, from).map(|mut rest| rest.next().is_some())).await? {
                return Ok(Some(header));
            }
            from = header.contents.next_offset;
        }
        Ok(None)
    }

    /// The offset that `from` stands for, and what the reader sees. While a transaction is open, that may end before it.
    async fn resolve(&self, from: Position, reader: Reader<'_>) -> Result<(Offset, Sight)> {
        if self.tail.borrow().is_none()
            && let Some(resolved) = Box::pin(self.resolve_during_take_over(from, reader)).await
        {
            return Ok(resolved);
        }
        let mut sight = self.sight(reader.isolation).await?;
        let start = self.context.metadata.catalog().partition(self.id).ok_or_else(moved)?.start;
        let end = sight.end.max(start);
        let offset = match from {
            Position::Earliest => start,
            Position::Latest => end,
            Position::Offset(offset) => offset,
            Position::Time(time) => {
                Box::pin(self.offset_at(time, reader, &sight)).await?.unwrap_or(end).min(end).max(start)
            }
        };

        let mut log_end = end;
        if offset > end {
            log_end = self.end_for(offset).await?;
            sight = self.sight(reader.isolation).await?;
        }
        if (start..=log_end).contains(&offset) {
            Ok((offset, sight))
        } else {
            Err(Error::offset_out_of_range(offset, start..sight.end.max(start)))
        }
    }

    /// If the take-over is slow and `from` is tiered: its offset, and the end as far as it is known.
    async fn resolve_during_take_over(&self, from: Position, reader: Reader<'_>) -> Option<(Offset, Sight)> {
        let patience = SLOW_TAKE_OVER.saturating_sub(self.owned_since.elapsed());
        if self.tail_once(patience, |_| Some(())).await.ok()?.is_some() {
            return None;
        }
        let catalog = self.context.metadata.catalog();
        let record = catalog.partition(self.id)?;
        let end =
            if catalog.has_transactions(self.id) { catalog.objects_end(record) } else { catalog.sealed_end(record) };
        let sight = Sight::up_to(end, reader.isolation);
        let offset = match from {
            Position::Earliest => record.start,
            Position::Latest => return None,
            Position::Offset(offset) => offset,
            Position::Time(time) => self.offset_at(time, reader, &sight).await.ok()??,
        };
        let is_tiered = offset >= record.start && self.find(|seal| seal.next_offset > offset)?.segment.object.is_some();
        (is_tiered && offset < end).then_some((offset, sight))
    }

    /// Tells whether the cache had the answer's next batch. It then had all that follow, or the answer is full.
    fn read_cache(&self, answer: &mut Answer) -> bool {
        let (before, mut found) = (answer.size_bytes, false);
        self.context.cache.read((self.id, self.epoch), answer.reached, |stored, _| {
            found = true;
            let (first, next) = (stored.first_offset, stored.next_offset());
            let shown = answer.sight.shows_cached(&stored).then_some(stored);
            answer.offer(first..next, shown, 0)
        });
        self.context.metrics.cache_read_bytes.inc_by((answer.size_bytes - before) as u64);
        found
    }

    /// Adds what one read of one segment gives.
    async fn read_segment(&self, answer: &mut Answer, reader: Reader<'_>) -> Result<()> {
        let offset = answer.reached;
        let limits = ReadLimits {
            max_bytes: answer.limits.max_bytes - answer.size_bytes,
            max_messages: answer.limits.max_messages - answer.message_count,
        };
        let read = self.read_entries(|seal| seal.next_offset > offset, ReadFrom::Offset(offset), limits).await?;
        let catalog = self.context.metadata.catalog();
        let record = catalog.partition(self.id).ok_or_else(moved)?;
        // Retention may have overtaken the reader, and what it has removed must not pass for a gap.
        if offset < record.start {
            return Err(Error::offset_out_of_range(offset, record.start..answer.fetched.end.max(record.start)));
        }
        let Some((seal, entries)) = read else {
            answer.pass_to(record.upkeep.holes.iter().find(|hole| hole.contains(&offset)).ok_or_else(moved)?.end);
            return Ok(());
        };
        let Some(last_bytes) = entries.last().map(Entry::size_bytes) else {
            answer.pass_to(seal.next_offset);
            return Ok(());
        };
        let group = self.group_of(reader);
        for entry in entries {
            let (contents, size_bytes) = (entry.header.contents, entry.size_bytes());
            let shown = if answer.sight.shows_entry(&contents) { visible_batch(entry, group)? } else { None };
            if !answer.offer(contents.first_offset..contents.next_offset, shown, size_bytes) {
                break;
            }
        }
        // Another read would most likely fetch a batch only to find that it does not fit.
        answer.full |= answer.size_bytes + 2 * last_bytes > answer.limits.max_bytes;
        Ok(())
    }

    /// Entries of the first segment that `reaches` what is sought, if one does, with that segment's extent.
    pub(super) async fn read_entries(
        &self,
        reaches: impl Fn(&Seal) -> bool + Sync,
        from: ReadFrom,
        limits: ReadLimits,
    ) -> Result<Option<(Seal, Vec<Entry>)>> {
        loop {
            let Some(mut found) = self.find(&reaches) else { return Ok(None) };
            let (id, object) = (found.segment.id, found.segment.object);
            let read = async {
                self.context.narrow(&mut found, &reaches).await?;
                self.context.read_found(&found, from, limits).await
            };
            let error = match read.await {
                Ok(entries) => return Ok(Some((found.seal, entries))),
                Err(error) => error,
            };
            // The segment may have been tiered, rewritten or removed, which others can learn before this broker does.
            drop(tokio::time::timeout(CHECK_PATIENCE, self.context.metadata.sync()).await);
            let now = self.context.metadata.catalog();
            if now.segment(id).is_some_and(|segment| segment.object == object) {
                return Err(error);
            }
        }
    }

    /// The reader's group. No owner stores an entry for a group before its catalog has that.
    pub(super) fn group_of(&self, reader: Reader<'_>) -> Option<GroupId> {
        self.context.metadata.catalog().group_named(reader.group).map(|group| group.id)
    }

    /// The extent of the first segment whose confirmed part `reaches` what is sought.
    pub(super) fn first_seal(&self, reaches: impl Fn(&Seal) -> bool) -> Option<Seal> {
        self.find(reaches).map(|found| found.seal)
    }

    /// The first segment whose confirmed part `reaches` what is sought.
    fn find(&self, reaches: impl Fn(&Seal) -> bool) -> Option<Found> {
        self.context.find(self.id, &self.recent(), reaches)
    }

    /// The confirmed part of each segment whose seal the catalog may not show yet.
    pub(super) fn recent(&self) -> Vec<(SegmentId, Seal)> {
        self.tail.borrow().as_ref().map(|tail| tail.recent.clone()).unwrap_or_default()
    }
}

/// The entry's batch, unless it holds none.
pub(super) fn stored_batch(entry: Entry) -> Result<Option<StoredBatch>> {
    if entry.payload.is_empty() {
        return Ok(None);
    }
    let (segment, first_offset) = (entry.header.segment, entry.header.contents.first_offset);
    let damaged = |error| Error::new(ErrorCode::DataDamaged, format!("segment {segment}: {error}"));
    Ok(Some(StoredBatch { first_offset, batch: Batch::of_entry(entry).map_err(damaged)? }))
}

/// The entry's batch as a reader of `group` sees it, unless it holds none for that reader.
fn visible_batch(entry: Entry, group: Option<GroupId>) -> Result<Option<StoredBatch>> {
    if !entry.header.contents.is_private {
        return stored_batch(entry);
    }
    let Some(group) = group else { return Ok(None) };
    let Some(StoredBatch { first_offset, batch }) = stored_batch(entry)? else { return Ok(None) };
    Ok(batch.edited(|message| Addressee::Group(group).open(message))?.map(|batch| StoredBatch { first_offset, batch }))
}

/// A fetch's answer while it is being filled.
struct Answer {
    fetched: Fetched,
    limits: FetchLimits,
    sight: Sight,
    /// Where to read on. It is past the last batch if a gap follows that.
    reached: Offset,
    size_bytes: usize,
    passed_bytes: usize,
    message_count: usize,
    full: bool,
}

impl Answer {
    fn new(offset: Offset, sight: Sight, limits: FetchLimits) -> Self {
        let fetched = Fetched { offset, batches: Vec::new(), end: sight.end, unstable: sight.unstable.clone() };
        Self { fetched, limits, sight, reached: offset, size_bytes: 0, passed_bytes: 0, message_count: 0, full: false }
    }

    /// Takes the next entry, with its batch if the reader is `shown` that, and tells whether to go on.
    fn offer(&mut self, offsets: std::ops::Range<Offset>, shown: Option<StoredBatch>, read_bytes: usize) -> bool {
        match shown {
            _ if offsets.start >= self.sight.end => {
                self.pass_to(self.sight.end);
                self.full = true;
            }
            Some(stored) => return self.add(stored),
            None => {
                self.pass_to(offsets.end);
                self.passed_bytes += read_bytes;
                self.full = self.passed_bytes >= PASSED_BYTES;
            }
        }
        !self.full
    }

    /// Goes on at `offset`: there is no message before it that the answer lacks.
    fn pass_to(&mut self, offset: Offset) {
        self.reached = self.reached.max(offset);
        if self.fetched.batches.is_empty() {
            self.fetched.offset = self.reached;
        }
    }

    /// Adds the next batch if it fits or is the first, and tells whether there is room for more.
    fn add(&mut self, stored: StoredBatch) -> bool {
        /// What protobuf puts around each batch, at most.
        const FRAMING_BYTES: usize = 32;

        let size_bytes = self.size_bytes + stored.batch.size_bytes() + FRAMING_BYTES;
        if size_bytes <= self.limits.max_bytes || self.fetched.batches.is_empty() {
            // Of a batch that begins earlier, only the messages that are sure to come after `reached` count.
            let passed = self.reached.0.saturating_sub(stored.first_offset.0) as usize;
            self.message_count += (stored.batch.message_count() as usize).saturating_sub(passed);
            (self.reached, self.size_bytes) = (stored.next_offset(), size_bytes);
            self.fetched.batches.push(stored);
        }
        self.full = size_bytes >= self.limits.max_bytes || self.message_count >= self.limits.max_messages;
        !self.full
    }
}
