//! Fetch: reads many partitions under one size limit, and waits until there is enough.
//!
//! A fetch holds memory only from reading to sending. One that has to wait lets go of what it has read.

mod encoding;
mod session;

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, LeaderIdAndEpoch, NodeEndpoint, PartitionData};
use kafka_protocol::messages::{BrokerId, FetchRequest, FetchResponse};
use tidelog_broker_engine::access::Use;
use tidelog_broker_engine::services::reading::Source;
use tidelog_metadata::Catalog;
use tidelog_proto::wire::batch::v1::Isolation;
use tidelog_proto::{FetchLimits, Fetched, Offset, Position, limits};
use tokio::time::{Instant, sleep_until, timeout_at};

use self::encoding::{Partition, Response, Topic};
use self::session::Asked;
pub(super) use self::session::Session;
use super::brokers::with_address;
use super::memory::Share;
use super::refusal::{Refusal, Refused};
use super::view::{View, isolation};
use super::{Door, millis};
use crate::brokers::{self, Placements};

/// An answer stays under this whatever the client allows, or holds a single batch.
const ANSWER_BYTES: usize = limits::DEFAULT_ANSWER_BYTES;

/// A request holds its share of memory for as long as it waits.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

/// What an answer has for each partition beside its batches, at most: its fields and a marker.
const PARTITION_BYTES: usize = 128;

const READS_AT_ONCE: usize = 16;

/// After this long, what has been read is sent without the partitions whose turn has not come.
const READ_TIME: Duration = Duration::from_secs(1);

/// A fetch that waits for `min_bytes` reads all anew each time, and so does that this often at most.
const LOOKS: u32 = 8;

/// kafka-python 2.0 sends no later version than the one before, and would show a marker as a message. So it reads as a native
/// client does, and its position stays before offsets without messages until a message follows them.
const FIRST_WITH_MARKERS: i16 = 5;

/// One partition of a request.
struct Wanted {
    source: Refused<Source>,
    offset: Offset,
    max_bytes: usize,
    leader_epoch: i32,
    /// The broker of the consumer's zone, which it is sent to in place of getting messages.
    nearer: Option<BrokerId>,
}

/// What one pass over a request's partitions has found.
#[derive(Default)]
struct Reading {
    /// In the order of the request.
    partitions: Vec<Refused<Fetched>>,
    size_bytes: usize,
    /// No further batch is to be read.
    is_full: bool,
}

pub(super) async fn fetch(
    door: &Door,
    request: FetchRequest,
    version: i16,
    kept: &mut Option<Session>,
) -> (Response, Share) {
    let fresh_id = || (door.engine.env.random.next_u64() >> 33).max(1) as i32;
    let mut session = match Session::of(&request, kept, &door.pools.sessions, fresh_id) {
        Ok(session) => session,
        Err(error) => {
            let fields = FetchResponse::default().with_error_code(error.code());
            return (Response { fields, topics: Vec::new() }, door.pools.batches.take(0).await);
        }
    };
    let (asked, marks_gaps) = (isolation(request.isolation_level), version >= FIRST_WITH_MARKERS);
    let wanted =
        resolve(door, &session.partitions, &request.rack_id, if marks_gaps { asked } else { Isolation::Unspecified })
            .await;
    let (reading, share) = read(door, &request, &wanted, marks_gaps).await;
    let view = door.view(Use::Read);
    let answers =
        wanted.iter().zip(reading.partitions).map(|(it, fetched)| it.answer(&view.catalog, fetched, marks_gaps));
    let response = respond(&view, &mut session, answers, asked != Isolation::Everything);
    if session.id != 0 {
        *kept = Some(session);
    }
    (response, share)
}

async fn read(door: &Door, request: &FetchRequest, wanted: &[Wanted], marks_gaps: bool) -> (Reading, Share) {
    let wait = millis(request.max_wait_ms).min(LONGEST_WAIT);
    let deadline = Instant::now() + wait;
    let max_bytes = size(request.max_bytes).min(wanted.iter().map(|wanted| wanted.max_bytes).sum());
    let mut memory_bytes = max_bytes;
    loop {
        let mut share = door.pools.batches.take(memory_bytes).await;
        let reading = Reading::of(wanted, max_bytes).await;
        if !reading.is_enough(wanted, request.min_bytes, marks_gaps) && Instant::now() < deadline {
            let (ends, has_some) = (reading.ends(), reading.size_bytes > 0);
            drop((reading, share));
            if has_some {
                sleep_until(deadline.min(Instant::now() + wait / LOOKS)).await;
            }
            drop(timeout_at(deadline, any_growth(wanted, ends)).await);
            continue;
        }
        memory_bytes = reading.size_bytes + wanted.len() * PARTITION_BYTES;
        if share.resize(memory_bytes) {
            return (reading, share);
        }
        memory_bytes = memory_bytes.max(max_bytes);
    }
}

fn size(asked_bytes: i32) -> usize {
    usize::try_from(asked_bytes).unwrap_or(0).clamp(1, ANSWER_BYTES)
}

async fn resolve(door: &Door, asked: &[Asked], rack: &str, isolation: Isolation) -> Vec<Wanted> {
    let view = door.view_of(Use::Read, asked.iter().map(|asked| (asked.named(), asked.number)).collect()).await;
    let mut wanted = Vec::with_capacity(asked.len());
    let is_far = view.catalog.node(door.services.node).is_some_and(|own| own.is_far_from(rack));
    let placements = is_far.then(|| Placements::new(&view.catalog));
    let nearer = |asked: &Asked| {
        let (placements, partition) = (placements.as_ref()?, view.partition(asked.named(), asked.number).ok()?);
        let nearer = brokers::reader_in(&view.catalog, rack, partition)?.id.into();
        let copies = view.catalog.settings_of(partition.id)?.replicas;
        placements.of(partition, copies).replicas.contains(&nearer).then_some(nearer)
    };
    for asked in asked {
        let target = view.target_for(rack, asked.named(), asked.number, asked.leader_epoch, isolation);
        let leader_epoch = target.as_ref().map_or(-1, |(_, epoch)| *epoch);
        let source = match target {
            Ok(_) if asked.offset < 0 => Err(Refusal::new(ResponseError::OffsetOutOfRange, "the offset is negative")),
            Ok((target, _)) => door.services.reading.source(&door.caller, target).await.map_err(Refusal::from),
            Err(refusal) => Err(refusal),
        };
        wanted.push(Wanted {
            source,
            offset: Offset(asked.offset as u64),
            max_bytes: size(asked.max_bytes),
            leader_epoch,
            nearer: nearer(asked),
        });
    }
    wanted
}

impl Reading {
    /// Reads in the order of the request, which clients rotate for fairness: as many at once as are sure to fit.
    async fn of(mut wanted: &[Wanted], max_bytes: usize) -> Self {
        let (mut reading, send_by) = (Self::default(), Instant::now() + READ_TIME);
        while !wanted.is_empty() {
            let (mut reads, mut room_bytes) = (Vec::new(), max_bytes.saturating_sub(reading.size_bytes));
            while let Some(next) = wanted.first()
                && reads.len() < READS_AT_ONCE
                && (reading.is_full || reads.is_empty() || next.max_bytes <= room_bytes)
            {
                let allowed_bytes = if reading.is_full { 0 } else { next.max_bytes.min(room_bytes) };
                reads.push(next.read(allowed_bytes));
                (wanted, room_bytes) = (&wanted[1..], room_bytes - allowed_bytes);
            }
            join_all(reads).await.into_iter().for_each(|fetched| reading.add(fetched, max_bytes));
            reading.is_full |= reading.size_bytes > 0 && Instant::now() >= send_by;
        }
        reading
    }

    /// The answer's first batch goes whatever its size, or a consumer could never pass it.
    fn add(&mut self, mut fetched: Refused<Fetched>, max_bytes: usize) {
        if let Ok(fetched) = &mut fetched {
            let size_bytes = fetched.size_bytes();
            if self.size_bytes == 0 || self.size_bytes + size_bytes <= max_bytes {
                self.size_bytes += size_bytes;
            } else if size_bytes > 0 {
                (fetched.batches, self.is_full) = (Vec::new(), true);
            }
        }
        // A read for the last few bytes would most likely fetch a batch only to find that it does not fit.
        self.is_full |= self.size_bytes >= max_bytes - max_bytes / 8;
        self.partitions.push(fetched);
    }

    /// Waiting is for a consumer that has too little, and has been told all that there is to tell.
    fn is_enough(&self, wanted: &[Wanted], min_bytes: i32, marks_gaps: bool) -> bool {
        let has_news = |(fetched, wanted): (&Refused<Fetched>, &Wanted)| {
            wanted.nearer.is_some()
                || fetched.as_ref().map_or(true, |fetched| {
                    (marks_gaps && fetched.offset > wanted.offset) || fetched.next_offset() < fetched.end
                })
        };
        self.size_bytes as i64 >= min_bytes.into() || self.partitions.iter().zip(wanted).any(has_news)
    }

    fn ends(&self) -> Vec<Offset> {
        self.partitions.iter().flatten().map(|fetched| fetched.end).collect()
    }
}

impl Wanted {
    /// With no bytes allowed, this only finds the end.
    async fn read(&self, max_bytes: usize) -> Refused<Fetched> {
        let source = self.source.as_ref().map_err(Refusal::clone)?;
        if max_bytes == 0 || self.nearer.is_some() {
            return Ok(Fetched { offset: self.offset, ..source.ends().await? });
        }
        Ok(source.fetch(Position::Offset(self.offset), FetchLimits { max_bytes, ..FetchLimits::default() }).await?)
    }

    fn answer(&self, catalog: &Catalog, fetched: Refused<Fetched>, marks_gaps: bool) -> Partition {
        let mut fetched = match fetched {
            Ok(fetched) => fetched,
            Err(refusal) => {
                let fields = PartitionData::default().with_error_code(refusal.in_a_fetch().error.code());
                return Partition { fields: fields.with_high_watermark(-1), ..Partition::default() };
            }
        };
        if marks_gaps {
            fetched.mark_gap(self.offset);
        }
        let record = self.source.as_ref().ok().and_then(|source| catalog.partition(source.partition_id()));
        let unstable = fetched.unstable.unwrap_or(fetched.end..fetched.end);
        let fields = PartitionData::default()
            .with_log_start_offset(record.map_or(-1, |record| record.start.0 as i64))
            .with_high_watermark(unstable.end.0 as i64)
            .with_preferred_read_replica(self.nearer.unwrap_or(BrokerId(-1)))
            .with_last_stable_offset(unstable.start.0 as i64);
        Partition { fields, batches: fetched.batches, leader_epoch: self.leader_epoch }
    }
}

/// Completes once a partition has grown past its end, or cannot be read here any longer.
async fn any_growth(wanted: &[Wanted], ends: Vec<Offset>) {
    let limits = FetchLimits { max_messages: 1, max_bytes: 1, wait: LONGEST_WAIT };
    let mut waits = FuturesUnordered::new();
    for (source, end) in wanted.iter().flat_map(|wanted| &wanted.source).zip(ends) {
        waits.push(source.fetch(Position::Offset(end), limits));
    }
    if waits.next().await.is_none() {
        std::future::pending().await
    }
}

/// A partition that has had its turn is read last next time. Without a session, clients see to that.
fn respond(
    view: &View,
    session: &mut Session,
    answers: impl Iterator<Item = Partition>,
    reads_committed: bool,
) -> Response {
    let (mut topics, mut endpoints, mut served) = (Vec::<Topic>::new(), BTreeMap::new(), Vec::new());
    for (mut asked, mut answer) in std::mem::take(&mut session.partitions).into_iter().zip(answers) {
        let turn = if answer.batches.is_empty() { &mut session.partitions } else { &mut served };
        let is_elsewhere = [ResponseError::NotLeaderOrFollower, ResponseError::FencedLeaderEpoch].map(|it| it.code());
        if is_elsewhere.contains(&answer.fields.error_code)
            && let Some((leader, epoch)) = view.better_leader(asked.named(), asked.number, asked.leader_epoch)
        {
            answer.fields.current_leader =
                LeaderIdAndEpoch::default().with_leader_id(leader.id.into()).with_leader_epoch(epoch);
            endpoints.insert(leader.id, with_address!(NodeEndpoint::default().with_node_id(leader.id.into()), leader));
        }
        if asked.is_news(&answer) {
            let (name, id) = asked.topic.clone();
            let mut topic = topics
                .pop_if(|last| (&last.fields.topic, last.fields.topic_id) == (&name, id))
                .unwrap_or_else(|| Topic {
                    fields: FetchableTopicResponse::default().with_topic(name).with_topic_id(id),
                    partitions: Vec::new(),
                });
            answer.fields.partition_index = asked.number;
            // The owner has left their messages out.
            answer.fields.aborted_transactions = (reads_committed && answer.fields.error_code == 0).then(Vec::new);
            topic.partitions.push(answer);
            topics.push(topic);
        }
        turn.push(asked);
    }
    session.partitions.append(&mut served);
    let fields = FetchResponse::default().with_session_id(session.id);
    Response { fields: fields.with_node_endpoints(endpoints.into_values().collect()), topics }
}

#[cfg(test)]
mod tests {
    use tidelog_proto::batch::{BatchBuilder, Compression};
    use tidelog_proto::{Message, StoredBatch, Timestamp};

    use super::*;

    /// Which of these batches, each of another partition, an answer of 1,000 bytes keeps.
    fn kept(bodies: &[usize]) -> Vec<bool> {
        let mut reading = Reading::default();
        for body_bytes in bodies {
            let mut builder = BatchBuilder::default();
            builder.push(&Message::new(vec![0; *body_bytes]), Timestamp(1));
            let stored = StoredBatch { first_offset: Offset(0), batch: builder.finish(Compression::None, None) };
            reading.add(Ok(Fetched { batches: vec![stored], ..Fetched::default() }), 1_000);
        }
        reading.partitions.iter().flatten().map(|fetched| !fetched.batches.is_empty()).collect()
    }

    #[test]
    fn only_the_first_batch_may_exceed_the_limit() {
        assert_eq!(kept(&[5_000, 1]), [true, false]);
        assert_eq!(kept(&[100, 5_000, 100, 700]), [true, false, true, false]);
    }
}
