//! Reads chosen messages of a partition for a queue, and works out what they mean to it.

use std::ops::Range;
use std::sync::Arc;

use tidelog_metadata::Subscription;
use tidelog_proto::batch::{Compression, Records};
use tidelog_proto::trace::TraceParent;
use tidelog_proto::wire::v1;
use tidelog_proto::{LogKind, Message, Offset, PartitionId, Result, StoredMessage};

use super::host::Host;
use super::machine::Facts;
use super::recent::{Opened, RECENT_BYTES};
use crate::partition::Logged;
use crate::returned::Addressee;

/// A scan hands its facts over after this much.
const SCAN_BYTES: usize = 16 << 20;

/// A compressed batch above this size is decompressed off the async threads.
const INLINE_COMPRESSED_BYTES: usize = 16 << 10;

/// Whom messages are read for.
pub(super) struct Audience {
    pub(super) subscription: Arc<Subscription>,
    pub(super) partition: u32,
    pub(super) sieve: Sieve,
}

/// Which filter a message is held to, since that of a subscription can be changed.
#[derive(Clone, Copy)]
pub(super) enum Sieve {
    /// The one that decides at its offset. What is asked for before `passed_before` has passed already, and stays.
    OfItsTime { partition: PartitionId, passed_before: u64 },
    /// The present one, as after a seek.
    Present,
}

/// What has been read of the first `count` messages that were asked for.
#[derive(Default)]
pub(super) struct Read {
    pub(super) count: usize,
    /// Of those that exist and are meant for the audience, in the order in which they were asked for.
    pub(super) facts: Vec<Facts>,
    /// The same ones, if they were to be kept.
    pub(super) messages: Vec<StoredMessage>,
    /// Those of them that are kept as they are stored, and are not among `messages`.
    pub(super) stretches: Vec<Stretch>,
    /// How many exist and are meant for others.
    pub(super) others: usize,
    pub(super) size_bytes: usize,
}

/// Messages of one batch, at consecutive offsets.
pub(super) struct Stretch {
    pub(super) first_offset: u64,
    records: Records,
    /// Where each begins among `records`, and where the last ends.
    bounds: Vec<usize>,
}

impl Stretch {
    pub(super) fn next_offset(&self) -> u64 {
        self.first_offset + self.bounds.len() as u64 - 1
    }

    /// Some of its messages.
    pub(super) fn run(&self, offsets: Range<u64>) -> v1::Run {
        let bound = |offset: u64| self.bounds[(offset - self.first_offset) as usize];
        self.records.run(bound(offsets.start)..bound(offsets.end), (offsets.end - offsets.start) as u32)
    }
}

impl Read {
    fn keep_stored(&mut self, offset: u64, bytes: Range<usize>, opened: &Opened) {
        let goes_on = |last: &&mut Stretch| last.next_offset() == offset && last.bounds.last() == Some(&bytes.start);
        match self.stretches.last_mut().filter(goes_on) {
            Some(last) if last.first_offset >= opened.offsets.start => last.bounds.push(bytes.end),
            _ => self.stretches.push(Stretch {
                first_offset: offset,
                records: opened.records.clone(),
                bounds: vec![bytes.start, bytes.end],
            }),
        }
    }
}

/// What a read keeps of a message, beside its facts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Keep {
    Nothing,
    Messages,
    /// Its stored bytes, unless it has to be changed or traced on its way out.
    Stretches,
}

impl Audience {
    pub(super) async fn facts(self, host: &Host, offsets: &[u64]) -> Result<Read> {
        self.read(host, offsets, Keep::Nothing, |read, _| read.size_bytes < SCAN_BYTES).await
    }

    /// Stops before a message that would take them past `max_bytes`, unless it is the first and there `must_be_one`.
    pub(super) async fn messages(
        &self,
        host: &Host,
        offsets: &[u64],
        max_bytes: usize,
        must_be_one: bool,
        keep: Keep,
    ) -> Result<Read> {
        let fits =
            |read: &Read, next: usize| read.size_bytes + next <= max_bytes || (must_be_one && read.facts.is_empty());
        self.read(host, offsets, keep, fits).await
    }

    /// `offsets` are quickest to read in rising order.
    async fn read(
        &self,
        host: &Host,
        offsets: &[u64],
        keep: Keep,
        fits: impl Fn(&Read, usize) -> bool,
    ) -> Result<Read> {
        let (mut read, mut current) = (Read::default(), None::<(Opened, u64)>);
        let mut nothing_at = 0..0;
        for (place, &offset) in offsets.iter().enumerate() {
            let is_at_hand =
                current.as_ref().is_some_and(|(opened, passed)| (*passed..opened.offsets.end).contains(&offset));
            if !is_at_hand && !nothing_at.contains(&offset) {
                match self.open(host, offset, &offsets[place..]).await {
                    Ok(Ok(opened)) => current = Some((opened, offset)),
                    Ok(Err(next)) => (current, nothing_at) = (None, offset..next),
                    Err(error) if read.count == 0 => return Err(error),
                    // The next read starts here, and reports it if it lasts.
                    Err(_) => break,
                }
            }
            let found = match current.as_mut().filter(|_| !nothing_at.contains(&offset)) {
                Some((opened, passed)) => {
                    *passed = offset + 1;
                    opened.records.take_at(offset - opened.offsets.start)?.map(|found| (found, &*opened))
                }
                None => None,
            };
            if let Some(((mut message, bytes), opened)) = found {
                let (size_bytes, facts) = (wire_bytes(&message), self.judge(offset, &mut message, opened));
                if (facts.is_some() || keep == Keep::Nothing) && !fits(&read, size_bytes) {
                    break;
                }
                read.size_bytes += size_bytes;
                read.others += usize::from(facts.is_none());
                read.facts.extend(facts);
                match keep {
                    _ if facts.is_none() => {}
                    Keep::Nothing => {}
                    Keep::Stretches
                        if !opened.is_private && TraceParent::of(&message.headers).is_none_or(|it| !it.is_sampled) =>
                    {
                        read.keep_stored(offset, bytes, opened);
                    }
                    _ => {
                        read.messages.push(StoredMessage { partition: self.partition, offset: Offset(offset), message })
                    }
                }
            }
            read.count += 1;
        }
        Ok(read)
    }

    /// The batch that holds `offset`, or else the offset up to which there is none.
    async fn open(&self, host: &Host, offset: u64, wanted: &[u64]) -> Result<Result<Opened, u64>> {
        let (recent, id) = (&host.queues.local.batches, host.partition.tenure().0);
        let catalog = host.router.catalog();
        let compacted_by = |offset: u64| {
            catalog.partition(id).filter(|record| offset < catalog.compactable_end(record).0)?;
            Some(catalog.first_sealed(id, LogKind::Messages, |seal| seal.next_offset.0 > offset)?.object?.claim)
        };
        let is_current = |opened: &Opened| {
            catalog.partition(id).is_some_and(|record| record.keeps_for_queues(Offset(offset)))
                && opened.compacted_by == compacted_by(offset)
        };
        if let Some(opened) = recent.get(id, offset).filter(is_current) {
            return Ok(Ok(opened));
        }
        // Where the wanted messages lie close together, reading on pays: more will be wanted after them.
        let is_dense = wanted.iter().skip(1).take(8).all(|next| next.abs_diff(offset) < 64);
        let (batches, reached) = host.partition.read_logged(Offset(offset), if is_dense { 0 } else { 1 }).await?;
        let (mut first, mut opened_bytes) = (None, 0);
        for Logged { stored, appended_at, is_private, is_cached } in batches {
            let (offsets, batch) = (stored.first_offset.0..stored.next_offset().0, stored.batch);
            let is_compressed = batch.compression()? != Compression::None;
            let records = match is_compressed && batch.size_bytes() > INLINE_COMPRESSED_BYTES {
                true => host.router.decompress(move || batch.records()).await?,
                // It must not keep the rest of what was read alive.
                false if !is_cached && !is_compressed && batch.size_bytes() < INLINE_COMPRESSED_BYTES => {
                    batch.detached().records()?
                }
                false => batch.records()?,
            };
            let opened =
                Opened { compacted_by: compacted_by(offsets.start), offsets, records, appended_at, is_private };
            if is_compressed || !is_cached {
                recent.insert(id, &opened);
            }
            opened_bytes += opened.records.size_bytes();
            first.get_or_insert(opened);
            if opened_bytes > RECENT_BYTES / 8 {
                break;
            }
        }
        Ok(match first {
            Some(first) if first.offsets.contains(&offset) => Ok(first),
            first => Err(first.map_or(reached.0, |first| first.offsets.start).max(offset + 1)),
        })
    }

    fn passes(&self, offset: u64, message: &Message) -> bool {
        match self.sieve {
            Sieve::OfItsTime { partition, passed_before } => {
                offset < passed_before || self.subscription.filter_at(partition, Offset(offset)).passes(message)
            }
            Sieve::Present => self.subscription.settings.filter.passes(message),
        }
    }

    /// The message's facts, if it is meant for the subscription.
    fn judge(&self, offset: u64, message: &mut Message, opened: &Opened) -> Option<Facts> {
        let Subscription { key: (_, id), settings, .. } = &*self.subscription;
        if opened.is_private {
            Addressee::Subscription(*id).open(message).then_some(())?;
        } else if !self.passes(offset, message) {
            return None;
        }
        let due_at = message.deliver_at.unwrap_or_default().max(opened.appended_at);
        let by_subscription = (!settings.ttl.is_zero()).then(|| due_at.plus(settings.ttl));
        let key = match &message.key {
            _ if !settings.looks_at_keys() => 0,
            None if !settings.is_keyed() => 0,
            Some(key) => twox_hash::XxHash3_128::oneshot(key) as u64,
            None => {
                twox_hash::XxHash3_128::oneshot_with_seed(u64::from(self.partition) + 1, &offset.to_le_bytes()) as u64
            }
        };
        let expires_at = message.expires_at.into_iter().chain(by_subscription).min();
        Some(Facts { offset, key, priority: message.priority.unwrap_or(0), due_at: message.deliver_at, expires_at })
    }
}

/// No less than a message takes in an answer, with its receipts.
pub(super) fn wire_bytes(message: &Message) -> usize {
    message.size_bytes() + message.id.as_ref().map_or(0, String::len) + 12 * message.headers.len() + 192
}
