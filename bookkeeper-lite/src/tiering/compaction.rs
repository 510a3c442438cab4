//! Removes the messages that a later one of their key has replaced, tombstones whose grace period is over, aborted
//! messages and markers.
//!
//! One pass notes the last offset of each key in the part that has not been compacted, for as far as a table of
//! bounded size reaches. A second rewrites all up to there, oldest first, so a crash in between leaves a log with fewer
//! old values and nothing else. The next compaction goes on from where the table was full.
//!
//! A tombstone's grace period starts with the compaction that removes its key's older values. That time is kept in its
//! entry's header. Format 1 has no field for it, and keeps it in the place of `appended_at`.
//!
//! A growth moves keys to other partitions, and leaves their older values behind, where no tombstone reaches them. So the
//! tombstone of a key that has moved stays for as long as its topic has messages from before.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::TryStreamExt;
use tidelog_metadata::Claim;
use tidelog_proto::batch::Batch;
use tidelog_proto::entry::{Contents, Entry};
use tidelog_proto::routing::partition_for;
use tidelog_proto::{Message, Offset, Release, Result, Timestamp, TopicSettings};

use super::Failure;
use super::parts::Tiered;
use super::rewrite::{self, Kept};
use super::worker::Worker;

/// No entry is added to the table once it has this many keys. With the largest batch on top, it takes 26 MB.
pub(super) const KEYS: usize = 800_000;

pub(super) async fn run(worker: &Worker, claim: &Claim) -> Result<Offset, Failure> {
    let (inputs, catalog) = (rewrite::claimed(worker, claim), worker.metadata.catalog());
    let partition = catalog.partition(claim.partition).ok_or(Failure::Gone)?;
    let topic = catalog.kept_topic(partition.topic).ok_or(Failure::Gone)?;
    let (settings, compacted_to) = (topic.settings, partition.upkeep.compacted_to);
    let mut sieve = Sieve::new(compacted_to, claim.granted_at, settings.tombstone_grace, worker.env.random.next_u64());
    sieve.has_format_2 = catalog.format() >= Release::FORMAT_2;
    (sieve.partition, sieve.earlier_counts) = (partition.number, topic.earlier_counts().collect());
    // Few partitions are rewritten at once, so they need not share the room as open segments do.
    let roll_bytes = catalog.roll_bytes(TopicSettings { partitions: 1, ..settings });
    drop(catalog);
    let sieve = Arc::new(fill(worker, sieve, &inputs).await?);

    let inputs: Vec<_> = inputs.into_iter().filter(|input| sieve.may_change(input)).collect();
    for (place, group) in groups(&inputs, settings, roll_bytes).enumerate() {
        let level = group.iter().map(|input| input.object.level).max().unwrap_or_default();
        let keep = |entries| {
            let sieve = sieve.clone();
            async move { Ok(worker.env.compute(move || sieve.sift(entries)).await?) }
        };
        rewrite::rewrite(worker, (claim, place), group, level, keep).await?;
    }
    Ok(sieve.noted_to)
}

async fn fill(worker: &Worker, mut sieve: Sieve, inputs: &[Tiered]) -> Result<Sieve, Failure> {
    let from = sieve.compacted_to;
    for input in inputs.iter().filter(|input| input.seal.next_offset > from) {
        let mut blocks = worker.parts.blocks(input, from).await?;
        while let Some(entries) = blocks.try_next().await? {
            sieve = worker.env.compute(move || sieve.note(&entries, KEYS).map(|()| sieve)).await?;
            if sieve.last_offsets.len() >= KEYS {
                return Ok(sieve);
            }
        }
        sieve.noted_to = input.seal.next_offset;
    }
    Ok(sieve)
}

/// Runs of inputs that follow each other and together have the size of one segment at most.
fn groups(inputs: &[Tiered], settings: TopicSettings, roll_bytes: u64) -> impl Iterator<Item = &[Tiered]> {
    // A run expires with its newest part. Were it joined to each new segment in turn, it never would.
    let era =
        move |input: &Tiered| Some(input.seal.appended_at.0 / (settings.age_limit()?.as_millis() as i64 / 8).max(1));
    let mut rest = inputs;
    std::iter::from_fn(move || {
        let mut size_bytes = rest.first()?.seal.size_bytes;
        let joined = rest.windows(2).take_while(|pair| {
            size_bytes += pair[1].seal.size_bytes;
            let follows = pair[0].seal.next_offset == pair[1].seal.first_offset;
            follows && size_bytes <= roll_bytes && era(&pair[0]) == era(&pair[1])
        });
        rest.split_off(..=joined.count())
    })
}

fn has_messages(entry: &Entry) -> bool {
    !entry.payload.is_empty() && !entry.header.contents.role().is_hidden()
}

/// Decides which messages stay.
pub(super) struct Sieve {
    /// The table covers the offsets from `compacted_to` up to `noted_to`. Both lie between entries.
    compacted_to: Offset,
    pub noted_to: Offset,
    last_offsets: HashMap<[u8; 16], Offset>,
    /// Unknown to producers, so that nobody can choose two keys with one hash.
    seed: u64,
    now: Timestamp,
    grace: Duration,
    has_format_2: bool,
    /// The partition's number, and how many its topic had before each growth.
    pub partition: u32,
    pub earlier_counts: Vec<u32>,
}

impl Sieve {
    pub(super) fn new(compacted_to: Offset, now: Timestamp, grace: Duration, seed: u64) -> Self {
        Self {
            compacted_to,
            noted_to: compacted_to,
            last_offsets: HashMap::new(),
            seed,
            now,
            grace,
            has_format_2: true,
            partition: 0,
            earlier_counts: Vec::new(),
        }
    }

    /// Adds the next entries to the table, until it has `capacity` keys.
    pub(super) fn note(&mut self, entries: &[Entry], capacity: usize) -> Result<()> {
        // A dead letter that has returned to one subscription is no new value of its key.
        let values = entries.iter().filter(|entry| has_messages(entry) && !entry.header.contents.is_private);
        for Entry { header, payload } in values {
            if self.last_offsets.len() >= capacity {
                break;
            }
            for record in Batch::parse(payload.clone())?.records()? {
                let (delta, message) = record?;
                let offset = header.contents.first_offset + u64::from(delta);
                self.last_offsets.extend(self.hash_key(&message).map(|key| (key, offset)));
            }
            self.noted_to = header.contents.next_offset;
        }
        Ok(())
    }

    pub(super) fn sift(&self, entries: Vec<Entry>) -> Result<Kept> {
        let mut kept = Kept::default();
        for entry in entries.into_iter().filter(|entry| !entry.payload.is_empty()) {
            let Contents { first_offset, appended_at, grace_from, .. } = entry.header.contents;
            if first_offset >= self.noted_to {
                kept.entries.push(entry);
                continue;
            }
            if !has_messages(&entry) {
                continue;
            }
            let is_new = first_offset >= self.compacted_to;
            let (grace_from, mut has_tombstone) =
                (if is_new { self.now } else { grace_from.unwrap_or(appended_at) }, false);
            let batch = Batch::parse(entry.payload)?.compacted(|delta, message| {
                // A topic that was not always compacted may have messages without a key. Nothing replaces them.
                let Some(key) = self.hash_key(message) else { return true };
                let is_last = self.last_offsets.get(&key).is_none_or(|last| *last <= first_offset + u64::from(delta));
                let is_in_grace = message.body.is_none() && !self.has_moved(message);
                let stays = is_last && (!is_in_grace || is_new || !self.is_over(grace_from));
                has_tombstone |= stays && is_in_grace;
                stays
            })?;
            let Some(batch) = batch else { continue };
            let mut header = entry.header;
            if has_tombstone {
                match self.has_format_2 {
                    true => header.contents.grace_from = Some(grace_from),
                    false => header.contents.appended_at = grace_from,
                }
                kept.oldest_tombstone = kept.oldest_tombstone.into_iter().chain([grace_from]).min();
            }
            kept.entries.push(Entry::new(header.segment, header.entry, 0, header.contents, batch.into()));
        }
        Ok(kept)
    }

    fn may_change(&self, input: &Tiered) -> bool {
        let has_news = self.noted_to > self.compacted_to && input.seal.first_offset < self.noted_to;
        has_news || input.object.oldest_tombstone.is_some_and(|since| self.is_over(since))
    }

    fn has_moved(&self, message: &Message) -> bool {
        self.earlier_counts.iter().any(|count| partition_for(message, *count) != Some(self.partition))
    }

    fn is_over(&self, grace_from: Timestamp) -> bool {
        grace_from.plus(self.grace) <= self.now
    }

    fn hash_key(&self, message: &Message) -> Option<[u8; 16]> {
        Some(twox_hash::XxHash3_128::oneshot_with_seed(self.seed, message.key.as_ref()?).to_le_bytes())
    }
}
