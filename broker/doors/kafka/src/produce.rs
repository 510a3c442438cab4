//! Produce: each partition's batch is published as it came, in the order of its connection.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{
    LeaderIdAndEpoch, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use kafka_protocol::messages::{ProduceRequest, ProduceResponse};
use tidelog_broker_engine::Turns;
use tidelog_broker_engine::access::Use;
use tidelog_broker_engine::services::publishing::Destination;
use tidelog_proto::batch::{Batch, ProducerStamp};
use tidelog_proto::{Acks, Error, ErrorCode, PartitionId, Published, TopicSettings, limits};

use super::brokers::with_address;
use super::culprits::Suspect;
use super::frame::Ending;
use super::refusal::{self, Refusal, Refused};
use super::view::{NO_EPOCH, Named, View};
use super::{Door, text, transactions};

/// From this version on, a batch adds its partition to its transaction.
const FIRST_THAT_ADDS: i16 = 12;

/// From this one on, a client can be told to abort its transaction and go on.
const FIRST_THAT_MAY_ABORT: i16 = 11;

/// What one connection has published.
#[derive(Default)]
pub(super) struct Publisher {
    turns: Turns,
    runs: BTreeMap<PartitionId, Run>,
}

/// An idempotent producer's latest batches for one partition, each of which has followed the one before.
#[derive(Clone, Copy)]
struct Run {
    first: ProducerStamp,
    /// The stamp of the batch that would follow.
    next: ProducerStamp,
}

/// What a request says for all its batches.
struct Terms<'a> {
    acks: Refused<Acks>,
    transactional_id: Option<&'a str>,
    version: i16,
}

/// A batch that is to be published.
struct Offered {
    destination: Destination,
    batch: Batch,
    acks: Acks,
    /// Whether its sequence follows that of the connection's previous batch.
    follows: bool,
    /// Those of its topic.
    settings: TopicSettings,
}

impl Publisher {
    /// Does all that must happen in order of arrival, and returns the rest.
    pub(super) async fn admit(
        &mut self,
        door: &Door,
        (request, version): (ProduceRequest, i16),
        frame_bytes: usize,
    ) -> impl Future<Output = Result<Option<ProduceResponse>, Ending>> + use<> {
        let topics = request.topic_data.iter();
        let asked: Vec<_> = topics
            .flat_map(|topic| topic.partition_data.iter().map(|data| (Named::of(&topic.name, topic.topic_id), data)))
            .collect();
        let view = door.view_of(Use::Publish, asked.iter().map(|(topic, data)| (*topic, data.index)).collect()).await;
        let terms = Terms {
            acks: acks(&request),
            transactional_id: request.transactional_id.as_ref().map(|it| it.as_str()),
            version,
        };
        let (mut offers, mut endpoints) = (Vec::new(), BTreeMap::new());
        for (topic, data) in asked {
            let start = view.partition(topic, data.index).map_or(-1, |partition| partition.start.0 as i64);
            let mut answer = PartitionProduceResponse::default().with_index(data.index).with_log_start_offset(start);
            let offer =
                self.offer(door, &view, (topic, data.index), data.records.clone().unwrap_or_default(), &terms).await;
            if refusal::is(&offer, ResponseError::NotLeaderOrFollower)
                && let Some((leader, epoch)) = view.better_leader(topic, data.index, NO_EPOCH)
            {
                answer.current_leader =
                    LeaderIdAndEpoch::default().with_leader_id(leader.id.into()).with_leader_epoch(epoch);
                endpoints
                    .insert(leader.id, with_address!(NodeEndpoint::default().with_node_id(leader.id.into()), leader));
            }
            offers.push((answer, offer));
        }

        let size_bytes = offers.iter().flat_map(|(_, offer)| offer).map(|offer| offer.batch.size_bytes()).sum();
        let mut memory = door.services.publishing.reserve(size_bytes).await.map_err(Refusal::from);
        let storing = join_all(offers.into_iter().map(|(answer, offer)| {
            let mut suspect = None;
            let publishing = offer.and_then(|Offered { destination, batch, acks, follows, settings }| {
                let reservation = memory.as_mut().map_err(|refusal| refusal.clone())?.split(batch.size_bytes());
                // A batch keeps its whole frame alive, also in the tail cache.
                let batch = if batch.size_bytes() < frame_bytes - frame_bytes / 8 { batch.detached() } else { batch };
                suspect = Suspect::of(door, &batch, settings);
                let conflict = match batch.is_transactional() {
                    true if terms.version >= FIRST_THAT_MAY_ABORT => ResponseError::TransactionAbortable,
                    true => ResponseError::InvalidTxnState,
                    false => ResponseError::InvalidProducerEpoch,
                };
                let storing =
                    door.services.publishing.store(destination, batch, acks, reservation, Some(&mut self.turns));
                Ok(async move { storing.await.map_err(|error| explain(error, follows, conflict)) })
            });
            async move {
                let stored = async { publishing?.await }.await;
                match (suspect, &stored) {
                    (Some(suspect), Err(refusal)) => {
                        complete(answer.with_record_errors(suspect.culprits(refusal.error).await), stored)
                    }
                    _ => complete(answer, stored),
                }
            }
        }));

        let topics: Vec<_> = request
            .topic_data
            .iter()
            .map(|topic| (text(topic.name.as_str()), topic.topic_id, topic.partition_data.len()))
            .collect();
        let is_answered = request.acks != 0;
        async move {
            let mut answers = storing.await.into_iter();
            if !is_answered {
                // A closed connection is the only way to tell such a producer.
                let failure = answers.find_map(|answer| answer.error_message);
                return failure.map_or(Ok(None), |why| Err(format!("a publish with acks=0 has failed: {why}").into()));
            }
            let topics = topics.into_iter().map(|(name, id, count)| {
                let answers = answers.by_ref().take(count).collect();
                TopicProduceResponse::default().with_name(name).with_topic_id(id).with_partition_responses(answers)
            });
            Ok(Some(
                ProduceResponse::default()
                    .with_responses(topics.collect())
                    .with_node_endpoints(endpoints.into_values().collect()),
            ))
        }
    }

    async fn offer(
        &mut self,
        door: &Door,
        view: &View<'_>,
        (topic, number): (Named<'_>, i32),
        records: Bytes,
        terms: &Terms<'_>,
    ) -> Refused<Offered> {
        let (partition, acks) = (view.partition(topic, number)?, terms.acks.clone()?);
        let batch = Batch::parse(records).map_err(|error| Refusal::new(ResponseError::CorruptMessage, error))?;
        let batch = if batch.is_undated() { batch.dated(door.engine.env.clock.now().into()) } else { batch };
        let (follows, is_repeated) =
            batch.producer().map_or((false, false), |stamp| self.note(partition.id, stamp, &batch));
        // A producer that reads no answers cannot be sent elsewhere, so its batch is forwarded.
        if acks != Acks::None {
            view.check_leader(partition)?;
        }
        let (publishing, topic) = (&door.services.publishing, view.topic(topic)?);
        check_size(&batch, topic.settings.max_message_bytes)?;

        let mut destination = publishing.destination_ignoring_ids(&door.caller, topic, partition.number).await?;
        if view.catalog.check_takes_publishes(topic).is_err() {
            // Clients give up on this refusal, and the mirror may have been cut over a moment ago.
            let catalog = Box::pin(door.services.catalogs.sync()).await?;
            let checked = catalog.check_takes_publishes(catalog.kept_topic(topic.id).unwrap_or(topic));
            checked.map_err(|error| Refusal::new(ResponseError::PolicyViolation, error))?;
        }
        if let Some(stamp) = batch.producer().filter(|_| batch.is_transactional()) {
            let nameless = || {
                Refusal::new(
                    ResponseError::TransactionalIdAuthorizationFailed,
                    "a transactional batch needs a transactional id",
                )
            };
            let transaction = transactions::named(
                door,
                terms.transactional_id.ok_or_else(nameless)?,
                (stamp.id.0 as i64).into(),
                stamp.epoch as i16,
            )?;
            destination = destination.in_transaction(&door.caller, transaction, terms.version < FIRST_THAT_ADDS)?;
        }
        // Clients send again in order, so no earlier batch waits for its turn.
        Ok(Offered {
            destination: destination.of_oldest_unanswered(is_repeated),
            batch,
            acks,
            follows,
            settings: topic.settings,
        })
    }

    /// Tells whether a batch follows the last one, and else whether the last run began with it too.
    fn note(&mut self, partition: PartitionId, stamp: ProducerStamp, batch: &Batch) -> (bool, bool) {
        let next = ProducerStamp { sequence: stamp.sequence.after(batch.message_count()), ..stamp };
        let last = self.runs.get(&partition).copied();
        let followed = last.filter(|run| run.next == stamp);
        self.runs.insert(partition, Run { first: followed.map_or(stamp, |run| run.first), next });
        (followed.is_some(), last.is_some_and(|run| run.first == stamp))
    }
}

/// In Kafka a topic's limit is for whole batches, and clients split those that are refused.
fn check_size(batch: &Batch, most_bytes: u64) -> Refused<()> {
    if most_bytes == limits::MESSAGE_BYTES as u64 || batch.size_bytes() as u64 <= most_bytes {
        return Ok(());
    }
    let why =
        format!("the batch has {} bytes, and the topic's `max.message.bytes` is {most_bytes}", batch.size_bytes());
    Err(Refusal::new(ResponseError::MessageTooLarge, why))
}

fn acks(request: &ProduceRequest) -> Refused<Acks> {
    match request.acks {
        -1 => Ok(Acks::Majority),
        1 => Ok(Acks::One),
        0 => Ok(Acks::None),
        other => {
            Err(Refusal::new(ResponseError::InvalidRequiredAcks, format!("`acks` must be all, 1 or 0, not {other}")))
        }
    }
}

fn explain(error: Error, follows: bool, conflict: ResponseError) -> Refusal {
    match error.code {
        // The batch before it has failed or was overtaken, as happens when the owner changes, and sending both again
        // mends that. Told the truth, librdkafka would stop for good, or renumber batches that may have been stored.
        // The resend follows nothing, so a gap that is real is reported then.
        ErrorCode::OutOfOrderSequence if follows => {
            Refusal::new(ResponseError::NotLeaderOrFollower, "an earlier batch has not been stored; send both again")
        }
        // The same, or the topic is new, or the partition has forgotten the producer. The resend is taken then.
        ErrorCode::UnknownProducer => {
            Refusal::new(ResponseError::NotLeaderOrFollower, "the producer is new here; send again")
        }
        ErrorCode::InvalidArgument => Refusal::new(ResponseError::InvalidRecord, error),
        ErrorCode::Conflict => Refusal::new(conflict, error),
        _ => error.into(),
    }
}

fn complete(answer: PartitionProduceResponse, stored: Refused<Published>) -> PartitionProduceResponse {
    answer
        .with_error_code(refusal::code(&stored))
        .with_error_message(refusal::message(&stored))
        .with_log_append_time_ms(stored.as_ref().ok().and_then(|it| it.append_time).map_or(-1, |time| time.0))
        .with_base_offset(stored.map_or(-1, |published| published.first_offset.0 as i64))
}
