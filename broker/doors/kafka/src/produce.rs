//! Produce: each partition's batch is published as it came, in the order of its connection.

use std::collections::BTreeMap;

use bytes::Bytes;
use futures::future::join_all;
use kafka_protocol::ResponseError;
use kafka_protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse};
use kafka_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse, ProduceRequest, ProduceResponse};
use tidelog_broker_engine::Turns;
use tidelog_broker_engine::access::{Need, Use};
use tidelog_broker_engine::services::publishing::Destination;
use tidelog_proto::batch::{Batch, ProducerStamp};
use tidelog_proto::{Acks, Error, ErrorCode, Offset, PartitionId};

use super::frame::Ending;
use super::refusal::{self, Refusal, Refused};
use super::view::View;
use super::{Door, text};

/// What one connection has published.
#[derive(Default)]
pub(super) struct Publisher {
    turns: Turns,
    /// For each partition, the stamp of the batch that would follow the last one.
    successors: BTreeMap<PartitionId, ProducerStamp>,
}

/// A batch that is to be published.
struct Offered {
    destination: Destination,
    batch: Batch,
    acks: Acks,
    /// Whether its sequence follows that of the connection's previous batch.
    follows: bool,
}

impl Publisher {
    /// Does all that must happen in order of arrival, and returns the rest.
    pub(super) async fn admit(
        &mut self,
        door: &Door,
        request: ProduceRequest,
        frame_bytes: usize,
    ) -> impl Future<Output = Result<Option<ProduceResponse>, Ending>> + use<> {
        let topics = request.topic_data.iter();
        let asked: Vec<_> =
            topics.flat_map(|topic| topic.partition_data.iter().map(|data| (topic.name.as_str(), data))).collect();
        let view = door.view_of(Use::Publish, asked.iter().map(|(topic, data)| (*topic, data.index)).collect()).await;
        let (acks, mut offers) = (acks(&request), Vec::new());
        for (topic, data) in asked {
            let start = view.partition(topic, data.index).map_or(-1, |partition| partition.start.0 as i64);
            let answer = PartitionProduceResponse::default().with_index(data.index).with_log_start_offset(start);
            let records = data.records.clone().unwrap_or_default();
            offers.push((answer, self.offer(door, &view, (topic, data.index), records, &acks).await));
        }

        let size_bytes = offers.iter().flat_map(|(_, offer)| offer).map(|offer| offer.batch.size_bytes()).sum();
        let mut memory = door.services.publishing.reserve(size_bytes).await.map_err(Refusal::from);
        let storing = join_all(offers.into_iter().map(|(answer, offer)| {
            let publishing = offer.and_then(|Offered { destination, batch, acks, follows }| {
                let reservation = memory.as_mut().map_err(|refusal| refusal.clone())?.split(batch.size_bytes());
                // A batch keeps its whole frame alive, also in the tail cache.
                let batch = if batch.size_bytes() < frame_bytes - frame_bytes / 8 { batch.detached() } else { batch };
                let storing =
                    door.services.publishing.store(destination, batch, acks, reservation, Some(&mut self.turns));
                Ok(async move {
                    storing.await.map(|published| published.first_offset).map_err(|error| explain(error, follows))
                })
            });
            async move { complete(answer, async { publishing?.await }.await) }
        }));

        let topics: Vec<_> =
            request.topic_data.iter().map(|topic| (text(topic.name.as_str()), topic.partition_data.len())).collect();
        let is_answered = request.acks != 0;
        async move {
            let mut answers = storing.await.into_iter();
            if !is_answered {
                // A closed connection is the only way to tell such a producer.
                let failure = answers.find_map(|answer| answer.error_message);
                return failure.map_or(Ok(None), |why| Err(format!("a publish with acks=0 has failed: {why}").into()));
            }
            let topics = topics.into_iter().map(|(name, count)| {
                let answers = answers.by_ref().take(count).collect();
                TopicProduceResponse::default().with_name(name).with_partition_responses(answers)
            });
            Ok(Some(ProduceResponse::default().with_responses(topics.collect())))
        }
    }

    async fn offer(
        &mut self,
        door: &Door,
        view: &View<'_>,
        (topic, number): (&str, i32),
        records: Bytes,
        acks: &Refused<Acks>,
    ) -> Refused<Offered> {
        let (acks, partition) = (acks.clone()?, view.partition(topic, number)?);
        let batch = Batch::parse(records).map_err(|error| Refusal::new(ResponseError::CorruptMessage, error))?;
        let follows = batch.producer().is_some_and(|stamp| {
            let successor = ProducerStamp { sequence: stamp.sequence.after(batch.message_count()), ..stamp };
            self.successors.insert(partition.id, successor) == Some(stamp)
        });
        // A producer that reads no answers cannot be sent elsewhere, so its batch is forwarded.
        if acks != Acks::None {
            view.check_leader(partition)?;
        }
        let (publishing, topic) = (&door.services.publishing, view.topic(topic)?);
        let destination = publishing.destination_ignoring_ids(&door.caller, topic, partition.number).await?;
        Ok(Offered { destination, batch, acks, follows })
    }
}

fn acks(request: &ProduceRequest) -> Refused<Acks> {
    match request.acks {
        _ if request.transactional_id.is_some() => Err(Refusal::no_transactions()),
        -1 => Ok(Acks::Majority),
        1 => Ok(Acks::One),
        0 => Ok(Acks::None),
        other => {
            Err(Refusal::new(ResponseError::InvalidRequiredAcks, format!("`acks` must be all, 1 or 0, not {other}")))
        }
    }
}

fn explain(error: Error, follows: bool) -> Refusal {
    match error.code {
        // The batch before it has failed or was overtaken, as happens when the owner changes, and sending both again
        // mends that. Told the truth, librdkafka would stop for good, or renumber batches that may have been stored.
        // The resend follows nothing, so a gap that is real is reported then.
        ErrorCode::OutOfOrderSequence | ErrorCode::UnknownProducer if follows => {
            Refusal::new(ResponseError::NotLeaderOrFollower, "an earlier batch has not been stored; send both again")
        }
        ErrorCode::InvalidArgument => Refusal::new(ResponseError::InvalidRecord, error),
        ErrorCode::Conflict => Refusal::new(ResponseError::InvalidProducerEpoch, error),
        _ => error.into(),
    }
}

fn complete(answer: PartitionProduceResponse, stored: Refused<Offset>) -> PartitionProduceResponse {
    answer
        .with_error_code(refusal::code(&stored))
        .with_error_message(refusal::message(&stored))
        .with_base_offset(stored.map_or(-1, |offset| offset.0 as i64))
}

/// An id is random, as a native producer's is, so it needs no record anywhere.
pub(super) fn init_producer(door: &Door, request: &InitProducerIdRequest) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match request.transactional_id {
        Some(_) => response.with_error_code(Refusal::no_transactions().error.code()),
        None if door.caller.require(Need::Somewhere(Use::Publish)).is_err() => {
            response.with_error_code(ResponseError::ClusterAuthorizationFailed.code())
        }
        None => response.with_producer_id(((door.engine.env.random.next_u64() >> 1) as i64).into()),
    }
}
