//! The `Messages` service: plain protobuf messages, for programs on generated stubs.

use std::sync::Arc;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tidelog_broker_doors::trace_headers;
use tidelog_broker_engine::Engine;
use tidelog_broker_engine::access::{Caller, rules};
use tidelog_broker_engine::services::Services;
use tidelog_broker_engine::services::publishing::{Line, Outcome, Prepared, Publish};
use tidelog_broker_engine::services::reading::{Cursor, DEFAULT_MESSAGES, Start, message_to_wire};
use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::wire::v1::publish_stream_response::Outcome as StreamOutcome;
use tidelog_proto::{
    Acks, Error, FetchLimits, Header, Message, Offset, Position, ProducerId, Result, Sequence, Submission, Timestamp,
    duration_from_wire,
};
use tonic::{Request, Response, Status, Streaming};

use super::pipeline::{self, Admitted, Publisher};
use super::{Answer, Grpc, caller, fetch_limits};

#[tonic::async_trait]
impl v1::messages_server::Messages for Grpc {
    type PublishStreamStream = BoxStream<'static, Result<v1::PublishStreamResponse, Status>>;
    type FetchStreamStream = BoxStream<'static, Result<v1::FetchStreamResponse, Status>>;

    async fn publish(&self, request: Request<v1::PublishRequest>) -> Answer<v1::PublishResponse> {
        let (caller, (headers, room, request)) = (caller(&request), request.into_parts());
        let prepared = prepare(&self.engine, &caller, request, &trace_headers(headers.as_ref())).await?;
        drop(room);
        Ok(Response::new(publish_response(prepared.store(None).await?)))
    }

    async fn publish_stream(
        &self,
        requests: Request<Streaming<v1::PublishStreamRequest>>,
    ) -> Answer<Self::PublishStreamStream> {
        let publisher =
            MessagePublisher { engine: self.engine.clone(), caller: caller(&requests), line: Line::default() };
        Ok(Response::new(pipeline::serve(publisher, requests.into_inner())))
    }

    async fn fetch(&self, request: Request<v1::FetchRequest>) -> Answer<v1::FetchResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(next_page(&mut start(services, &caller, request).await?).await?))
    }

    async fn fetch_stream(&self, request: Request<v1::FetchStreamRequest>) -> Answer<Self::FetchStreamStream> {
        let (services, caller, request) = self.open(request)?;
        let request = v1::FetchRequest { wait: None, ..request.fetch.unwrap_or_default() };
        let mut cursor = start(services, &caller, request).await?;
        let first = next_page(&mut cursor).await?;
        let rest = futures::stream::try_unfold((cursor, caller.clone()), |(mut cursor, caller)| async move {
            caller.pace_bytes(0, true).await?;
            cursor.wait_for_more().await?;
            Ok(Some((next_page(&mut cursor).await?, (cursor, caller))))
        });
        let answers = futures::stream::iter([Ok(first)]).chain(rest);
        let answers = answers.map(|answer| answer.map(|page| v1::FetchStreamResponse { fetched: Some(page) }));
        Ok(Response::new(caller.stream_until_revoked(answers)))
    }
}

struct MessagePublisher {
    engine: Arc<Engine>,
    caller: Caller,
    line: Line,
}

impl Publisher for MessagePublisher {
    type Request = v1::PublishStreamRequest;
    type Answer = v1::PublishStreamResponse;
    const IN_ORDER: bool = true;

    async fn admit(&mut self, request: Self::Request) -> Admitted<Self::Answer> {
        let request = request.publish.unwrap_or_default();
        let messages = request.messages.len();
        let stored = match prepare(&self.engine, &self.caller, request, &[]).await {
            Ok(prepared) => {
                self.line.admit(&prepared).await;
                prepared.store(Some(&mut self.line))
            }
            Err(error) => std::future::ready(Err(error)).boxed(),
        };
        let answer = stored.map(|stored| {
            let outcome = match stored {
                Ok(outcomes) => StreamOutcome::Published(publish_response(outcomes)),
                Err(error) => StreamOutcome::Error(error.into()),
            };
            v1::PublishStreamResponse { outcome: Some(outcome) }
        });
        Admitted { messages, answer: answer.boxed() }
    }
}

async fn prepare(
    engine: &Engine,
    caller: &Caller,
    request: v1::PublishRequest,
    inherited: &[Header],
) -> Result<Prepared> {
    caller.precheck(rules::PUBLISH.on(&request.topic))?;
    let (acks, now) = (Acks::from_wire(request.acks)?, engine.env.clock.now().into());
    let producer = request.producer.map(|producer| producer_stamp(producer, acks)).transpose()?;
    let submission = submission(request.messages, now, inherited)?;
    engine
        .services()?
        .publishing
        .prepare(caller, Publish { topic: request.topic, submission, acks, producer, zone: request.zone })
        .await
}

pub(super) fn submission(messages: Vec<v1::Message>, now: Timestamp, inherited: &[Header]) -> Result<Submission> {
    if messages.is_empty() {
        return Err(Error::invalid("`messages` is empty; send at least one message"));
    }
    let mut submission = Submission::default();
    for (index, wire) in messages.into_iter().enumerate() {
        let partition = wire.partition;
        let pushed = message_from_wire(wire, now).and_then(|message| submission.push(message, partition));
        pushed.map_err(|error| error.within(format_args!("message {index}")))?;
    }
    submission.inherit(inherited);
    Ok(submission)
}

fn producer_stamp(producer: v1::Producer, acks: Acks) -> Result<(ProducerStamp, u32)> {
    if acks != Acks::Majority {
        return Err(Error::invalid("a `producer` needs ACKS_MAJORITY"));
    }
    if i64::try_from(producer.id).is_err() || producer.sequence > Sequence::MAX.0 {
        return Err(Error::invalid("a producer's `id` must be below 2^63, and its `sequence` below 2^31"));
    }
    Ok((
        ProducerStamp { id: ProducerId(producer.id), epoch: 0, sequence: Sequence(producer.sequence) },
        producer.partitions,
    ))
}

fn message_from_wire(wire: v1::Message, now: Timestamp) -> Result<Message> {
    let mut message = Message::default();
    for header in wire.headers {
        message.add_header(&header.name, header.value)?;
    }
    (message.key, message.body, message.timestamp) = (wire.key, wire.body, wire.timestamp.map(Into::into));
    message.id = wire.id.or(message.id);
    message.priority = wire.priority.map(|priority| priority.try_into().unwrap_or(u8::MAX)).or(message.priority);
    let duration = |name, field: Option<_>| field.map(|duration| duration_from_wire(name, duration)).transpose();
    message.schedule(now, duration("delay", wire.delay)?, duration("ttl", wire.ttl)?)?;
    Ok(message)
}

pub(super) fn publish_response(outcomes: Vec<Outcome>) -> v1::PublishResponse {
    let results = outcomes.into_iter().map(|outcome| v1::PublishResult {
        partition: outcome.partition,
        offset: outcome.offset().map(|offset| offset.0),
        duplicate: outcome.is_duplicate(),
        error: outcome.place.err().map(Into::into),
    });
    v1::PublishResponse { results: results.collect() }
}

async fn start(services: &Services, caller: &Caller, request: v1::FetchRequest) -> Result<Cursor> {
    let v1::FetchRequest { topic, partition, from, max_messages, max_bytes, wait, group } = request;
    caller.precheck(rules::READ.on(&topic))?;
    let defaults = FetchLimits { max_messages: DEFAULT_MESSAGES, ..FetchLimits::default() };
    let limits = fetch_limits(defaults, max_messages, max_bytes, wait)?;
    let start = match from {
        None => Start::At(Position::Earliest),
        Some(From::Last(count)) => Start::Last(count),
        Some(From::Offset(offset)) => Start::At(Position::Offset(Offset(offset))),
        Some(From::Time(time)) => Start::At(Position::Time(time.into())),
        Some(From::Edge(edge)) => Start::At(Position::from_edge(edge)?),
    };
    services.reading.cursor(caller, (&topic, partition), group, start, limits).await
}

async fn next_page(cursor: &mut Cursor) -> Result<v1::FetchResponse> {
    let page = cursor.page(message_to_wire).await?;
    Ok(v1::FetchResponse { messages: page.messages, next_offset: page.next_offset.0, end: page.end.0 })
}
