//! The `Batches` service: the Rust client's path, and the one that brokers forward through. It converts nothing.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use tidelog_broker_engine::access::{Caller, rules};
use tidelog_broker_engine::services::Services;
use tidelog_broker_engine::{Engine, Turns};
use tidelog_proto::batch::Batch;
use tidelog_proto::bulk::{self, Incoming, Senders};
use tidelog_proto::wire::batch::v1 as wire;
use tidelog_proto::wire::batch::v1::batches_server::{Batches, BatchesServer};
use tidelog_proto::wire::batch::v1::fetch_request::From;
use tidelog_proto::wire::batch::v1::publish_stream_response::Outcome;
use tidelog_proto::{Acks, Error, FetchLimits, Offset, Position, Published, Result, limits};
use tonic::{Request, Response, Status};

use super::pipeline::{self, Admitted, Publisher};
use super::{Answer, Answers, Grpc, caller, fetch_limits};

pub(super) fn service(grpc: Grpc) -> bulk::Server<BatchesServer<Grpc>, Grpc> {
    // The intake enforces the limit, with an error that names it.
    bulk::Server::new(BatchesServer::new(grpc.clone()).max_decoding_message_size(usize::MAX), grpc, Senders::Clients)
        .unary(wire::PUBLISH, publish)
        .streaming(wire::PUBLISH_STREAM, publish_stream)
        .unary(wire::FETCH, fetch_once)
        .streaming(wire::FETCH_AHEAD, fetch_ahead)
}

#[tonic::async_trait]
impl Batches for Grpc {
    async fn get_ends(&self, request: Request<wire::GetEndsRequest>) -> Answer<wire::GetEndsResponse> {
        let (services, caller, request) = self.open(request)?;
        Ok(Response::new(services.peers(&caller)?.ends(request).await))
    }
}

async fn publish(grpc: Grpc, request: Request<wire::PublishRequest>) -> Result<wire::PublishResponse, Status> {
    let (caller, (_, room, request)) = (caller(&request), request.into_parts());
    let (_, storing) = prepare(grpc.engine.services()?, &caller, request, None).await?;
    drop(room);
    Ok(storing.await?.into())
}

async fn publish_stream(
    Grpc { engine }: Grpc,
    requests: Request<Incoming<wire::PublishStreamRequest>>,
) -> Answers<wire::PublishStreamResponse> {
    let publisher = BatchPublisher { engine, caller: caller(&requests), turns: Turns::default() };
    Ok(pipeline::serve(publisher, requests.into_inner()))
}

async fn fetch_once(grpc: Grpc, request: Request<wire::FetchRequest>) -> Result<wire::FetchResponse, Status> {
    let (services, caller, request) = grpc.open(request)?;
    let by_reference = request.by_reference;
    let (target, from, limits) = parts(request)?;
    Ok(match by_reference {
        true => services.reading.fetch_references(&caller, target, from, limits).await?,
        false => services.reading.fetch(&caller, target, from, limits).await?.into(),
    })
}

async fn fetch_ahead(
    grpc: Grpc,
    requests: Request<Incoming<wire::FetchAheadRequest>>,
) -> Answers<wire::FetchAheadResponse> {
    let (services, caller, requests) = grpc.open(requests)?;
    let start = (services.clone(), caller.clone(), requests, None);
    let answers = futures::stream::try_unfold(start, async |(services, caller, mut requests, reached)| {
        let Some(request) = requests.message().await? else { return Ok(None) };
        let request = request.fetch.unwrap_or_default();
        caller.pace_bytes(0, true).await?;

        let (target, from, limits) = parts(wire::FetchRequest { from: request.from.or(reached), ..request })?;
        let fetched = services.reading.fetch(&caller, target, from, limits).await?;
        let reached = Some(From::Offset(fetched.next_offset().0));
        Ok(Some((wire::FetchAheadResponse { fetched: Some(fetched.into()) }, (services, caller, requests, reached))))
    });
    Ok(caller.stream_until_revoked(answers))
}

fn parts(request: wire::FetchRequest) -> Result<(wire::Target, Position, FetchLimits)> {
    let wire::FetchRequest { target, from, max_bytes, wait, max_messages, .. } = request;
    let max_messages = max_messages.min(limits::REQUEST_MESSAGES as u32);
    let limits = fetch_limits(FetchLimits::default(), max_messages, max_bytes, wait)?;
    let from = match from {
        None => Position::Earliest,
        Some(From::Offset(offset)) => Position::Offset(Offset(offset)),
        Some(From::Time(time)) => Position::Time(time.into()),
        Some(From::Edge(edge)) => Position::from_edge(edge)?,
    };
    let target = target.ok_or_else(|| Error::invalid("`target` is missing; name a topic and a partition"))?;
    Ok((target, from, limits))
}

/// Routes a batch and reserves its memory. Returns the number of its messages, and the rest of the work.
async fn prepare(
    Services { publishing, .. }: &Services,
    caller: &Caller,
    request: wire::PublishRequest,
    stream: Option<&mut Turns>,
) -> Result<(usize, BoxFuture<'static, Result<Published>>)> {
    let target = request.target.unwrap_or_default();
    caller.precheck(rules::PUBLISH.on(&target.topic))?;
    let (acks, batch) = (Acks::from_wire(request.acks)?, Batch::parse(request.batch)?);
    let destination = publishing.destination(caller, target).await?;
    let memory = publishing.reserve(batch.size_bytes()).await?;
    Ok((batch.message_count() as usize, publishing.store(destination, batch, acks, memory, stream)))
}

struct BatchPublisher {
    engine: Arc<Engine>,
    caller: Caller,
    turns: Turns,
}

impl Publisher for BatchPublisher {
    type Request = wire::PublishStreamRequest;
    type Answer = wire::PublishStreamResponse;
    const IN_ORDER: bool = false;

    async fn admit(&mut self, wire::PublishStreamRequest { tag, publish }: Self::Request) -> Admitted<Self::Answer> {
        let Self { engine, caller, turns } = self;
        let prepared =
            async { prepare(engine.services()?, caller, publish.unwrap_or_default(), Some(turns)).await }.await;
        let (messages, stored) = prepared.unwrap_or_else(|error| (0, std::future::ready(Err(error)).boxed()));
        let answer = stored.map(move |stored| {
            let outcome = stored.map_or_else(|error| Outcome::Error(error.into()), |it| Outcome::Published(it.into()));
            wire::PublishStreamResponse { tag, outcome: Some(outcome) }
        });
        Admitted { messages, answer: answer.boxed() }
    }
}
