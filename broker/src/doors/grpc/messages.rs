//! The `Messages` service: plain protobuf messages, for programs on generated stubs.

use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tidelog_env::backoff::Backoff;
use tidelog_proto::batch::ProducerStamp;
use tidelog_proto::wire::v1;
use tidelog_proto::wire::v1::fetch_request::From;
use tidelog_proto::wire::v1::publish_stream_response::Outcome as StreamOutcome;
use tidelog_proto::{
    Acks, Error, FetchLimits, Header, Message, Offset, Position, ProducerId, Result, Sequence, StoredMessage,
    Submission, Timestamp, duration_from_wire, limits,
};
use tonic::{Request, Response, Status, Streaming};

use super::pipeline::{self, Admitted, Publisher};
use super::rules::{self, admit, caller};
use super::{Answer, Grpc, fetch_limits, until_revoked};
use crate::access::Caller;
use crate::core::{Core, Route};
use crate::doors::fetching::{DEFAULT_MESSAGES, Pages};
use crate::doors::publishing::{self, Line, Outcome, Prepared, Publish};

/// How a stream reads: far ahead of small answers, so that no batch is read once for each of them.
pub(super) const FOLLOWING: FetchLimits =
    FetchLimits { max_messages: limits::REQUEST_MESSAGES, max_bytes: 1 << 20, wait: Duration::from_secs(30) };

/// How it waits out an outage.
pub(super) const RETRY: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_secs(1));

#[tonic::async_trait]
impl v1::messages_server::Messages for Grpc {
    type PublishStreamStream = BoxStream<'static, Result<v1::PublishStreamResponse, Status>>;
    type FetchStreamStream = BoxStream<'static, Result<v1::FetchStreamResponse, Status>>;

    async fn publish(&self, request: Request<v1::PublishRequest>) -> Answer<v1::PublishResponse> {
        let (caller, (headers, room, request)) = (caller(&request), request.into_parts());
        let prepared = prepare(&self.core, &caller, request, &publishing::trace_headers(headers.as_ref())).await?;
        drop(room);
        Ok(Response::new(publish_response(prepared.store(None).await?)))
    }

    async fn publish_stream(
        &self,
        requests: Request<Streaming<v1::PublishStreamRequest>>,
    ) -> Answer<Self::PublishStreamStream> {
        let publisher = MessagePublisher { core: self.core.clone(), caller: caller(&requests), line: Line::default() };
        Ok(Response::new(pipeline::serve(publisher, requests.into_inner())))
    }

    async fn fetch(&self, request: Request<v1::FetchRequest>) -> Answer<v1::FetchResponse> {
        let (caller, request) = admit(request).await?;
        Ok(Response::new(caller.until_revoked(Reader::start(&self.core, request)).await??.answer().await?))
    }

    async fn fetch_stream(&self, request: Request<v1::FetchStreamRequest>) -> Answer<Self::FetchStreamStream> {
        let request = request.map(|request| v1::FetchRequest { wait: None, ..request.fetch.unwrap_or_default() });
        let (caller, request) = admit(request).await?;
        let mut reader = Reader::start(&self.core, request).await?;
        let first = reader.answer().await?;
        let rest = futures::stream::try_unfold((reader, caller.clone()), |(mut reader, caller)| async move {
            caller.pace_bytes(0, true).await?;
            reader.wait_for_more().await?;
            Ok(Some((reader.answer().await?, (reader, caller))))
        });
        let answers = futures::stream::iter([Ok(first)]).chain(rest);
        let answers = answers.map(|answer| answer.map(|page| v1::FetchStreamResponse { fetched: Some(page) }));
        Ok(Response::new(until_revoked(caller, answers)))
    }
}

struct MessagePublisher {
    core: Core,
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
        let stored = match prepare(&self.core, &self.caller, request, &[]).await {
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

async fn prepare(core: &Core, caller: &Caller, request: v1::PublishRequest, inherited: &[Header]) -> Result<Prepared> {
    rules::check(caller, &request).await?;
    let (acks, now) = (Acks::from_wire(request.acks)?, core.now());
    let producer = request.producer.map(|producer| producer_stamp(producer, acks)).transpose()?;
    if request.messages.is_empty() {
        return Err(Error::invalid("`messages` is empty; send at least one message"));
    }
    let mut submission = Submission::default();
    for (index, wire) in request.messages.into_iter().enumerate() {
        let partition = wire.partition;
        let pushed = message_from_wire(wire, now).and_then(|message| submission.push(message, partition));
        pushed.map_err(|error| error.within(format_args!("message {index}")))?;
    }
    submission.inherit(inherited);
    publishing::prepare(core, Publish { topic: request.topic, submission, acks, producer }).await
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

fn publish_response(outcomes: Vec<Outcome>) -> v1::PublishResponse {
    let results = outcomes.into_iter().map(|outcome| v1::PublishResult {
        partition: outcome.partition,
        offset: outcome.offset().map(|offset| offset.0),
        duplicate: outcome.is_duplicate(),
        error: outcome.place.err().map(Into::into),
    });
    v1::PublishResponse { results: results.collect() }
}

/// Reads one partition, answer by answer.
struct Reader {
    core: Core,
    route: Route,
    partition: u32,
    limits: FetchLimits,
    pages: Pages,
}

impl Reader {
    async fn start(core: &Core, request: v1::FetchRequest) -> Result<Self> {
        let v1::FetchRequest { topic, partition, from, max_messages, max_bytes, wait, group } = request;
        let defaults = FetchLimits { max_messages: DEFAULT_MESSAGES, ..FetchLimits::default() };
        let limits = fetch_limits(defaults, max_messages, max_bytes, wait)?;
        let route = core.route_to(&core.topic(&topic).await?, partition).await?.for_group(group);
        let from = match from {
            None => Position::Earliest,
            Some(From::Last(count)) => Position::Offset(core.offset_of_last(&route, count).await?),
            Some(From::Offset(offset)) => Position::Offset(Offset(offset)),
            Some(From::Time(time)) => Position::Time(time.into()),
            Some(From::Edge(edge)) => Position::from_edge(edge)?,
        };
        let pages = Pages::new(partition, core.fetch(&route, from, limits).await?);
        Ok(Self { core: core.clone(), route, partition, limits, pages })
    }

    async fn answer(&mut self) -> Result<v1::FetchResponse> {
        let page = self.pages.take(self.core.env(), self.limits, message_to_wire).await?;
        Ok(v1::FetchResponse { messages: page.messages, next_offset: page.next_offset.0, end: page.end.0 })
    }

    /// Returns once there is a message to answer with. It outlasts any outage.
    async fn wait_for_more(&mut self) -> Result<()> {
        let limits = FetchLimits { max_bytes: self.limits.max_bytes.max(FOLLOWING.max_bytes), ..FOLLOWING };
        let mut backoff = RETRY;
        while let Some(offset) = self.pages.exhausted_at() {
            match self.core.fetch(&self.route, Position::Offset(offset), limits).await {
                Ok(fetched) => self.pages = Pages::new(self.partition, fetched),
                Err(error) if error.code.is_transient() => backoff.pause(self.core.env()).await,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// A message, and what it adds to the size of an answer.
pub(super) fn message_to_wire(stored: &StoredMessage) -> (v1::StoredMessage, usize) {
    let wire = v1::StoredMessage::from(stored.clone());
    let size_bytes = prost::encoding::message::encoded_len(1, &wire);
    (wire, size_bytes)
}
