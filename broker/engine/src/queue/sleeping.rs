//! Answers for queues that are asleep, from the catalog alone.
//!
//! A partition's queues sleep once they have settled everything and its logs are sealed. They then have no host, and
//! take no memory. Their host leaves their totals in the catalog, so that counting them, as every scrape does, wakes none.

use std::sync::Arc;

use tidelog_metadata::{Catalog, Partition, Sleeper, Sleepers, Topic};
use tidelog_proto::SubscriptionId;
use tidelog_proto::wire::queue::v1::question::Question;
use tidelog_proto::wire::queue::v1::{self as wire, Clearing};
use tidelog_proto::wire::state::v1::Tally;
use tidelog_proto::wire::v1;

/// The sleeping queues of one partition.
pub(super) struct Asleep {
    /// The partition's end. All before it is settled.
    pub(super) end: u64,
    topic: Arc<Topic>,
    sleepers: Sleepers,
    /// False where all subscriptions are deleted, and nobody has seen their queues come to rest.
    were_idle: bool,
}

impl Asleep {
    pub(super) fn new(catalog: &Catalog, record: &Partition) -> Option<Self> {
        let topic = catalog.kept_topic(record.topic).filter(|_| catalog.queues_may_sleep(record))?.clone();
        Some(Self {
            end: catalog.sealed_end(record).0,
            topic,
            were_idle: record.were_queues_idle(),
            sleepers: record.upkeep.sleepers.clone().unwrap_or_default(),
        })
    }

    /// The answer of one of them, unless it has to be woken for that.
    pub(super) fn answer(&self, id: SubscriptionId, question: &Question) -> Option<wire::Answer> {
        let (Sleeper { tally, has_letters }, nothing) =
            (self.sleepers.get(&id).copied().unwrap_or_default(), wire::Answer::default());
        match question {
            Question::DropWorker(_) | Question::Undo(_) | Question::Cancel(_) | Question::Shed(_) => Some(nothing),
            Question::Conclude(_) => self.were_idle.then_some(nothing),
            Question::Repeat(_) | Question::Holdings(_) => Some(nothing),
            Question::Peek(_) | Question::PeekBlocked(_) | Question::Oldest(_) | Question::CountBefore(_) => {
                Some(nothing)
            }
            Question::Clear(clear) if clear.reach.is_some() => None,
            Question::Clear(clear) if clear.what() == Clearing::PurgeBacklog => Some(nothing),
            Question::EraDone(_) => Some(wire::Answer { era: u32::MAX, ..nothing }),
            Question::PreviewSeek(to) if *to >= self.end => Some(wire::Answer { repeated: Some(0), ..nothing }),
            Question::Holdovers(partitions) => {
                let holdovers = self.topic.has_grown_beyond(*partitions).then(wire::Keys::default);
                Some(wire::Answer { holdovers, ..nothing })
            }
            Question::PreviewSeek(_) | Question::Settle(_) | Question::Pledge(_) | Question::Explain(_) => None,
            _ if has_letters => None,
            Question::Clear(_) | Question::Redrive(_) | Question::PurgeDeadLetters(_) => Some(nothing),
            Question::AnnounceRedrive(_) | Question::Spent(_) | Question::ListLetters(_) => Some(nothing),
            Question::Count(_) | Question::Describe(_) => {
                let Tally { acked, expired, overflowed, dropped, removed, purged } = tally;
                let counts =
                    v1::Counts { acked, expired, overflowed, dropped, removed, purged, ..v1::Counts::default() };
                Some(wire::Answer { counts: Some(counts), oldest_dead_letter: Some(0), ..nothing })
            }
        }
    }
}

/// Whether a question only looks. Any other must be answered by the present owner, not by one that has been replaced.
pub(super) fn only_looks(question: &Question) -> bool {
    matches!(
        question,
        Question::Count(_)
            | Question::Describe(_)
            | Question::Peek(_)
            | Question::PeekBlocked(_)
            | Question::Oldest(_)
            | Question::CountBefore(_)
            | Question::EraDone(_)
            | Question::Holdovers(_)
            | Question::Holdings(_)
            | Question::ListLetters(_)
// Where it finds something, it is a change, and is answered once that is stored.
| Question::Repeat(_)
    )
}
