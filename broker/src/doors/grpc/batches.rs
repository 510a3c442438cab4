//! The `Batches` service: the Rust client's path, and the one that brokers forward through. It converts nothing.

use futures::FutureExt;
use futures::stream::BoxStream;
use tidelog_proto::batch::Batch;
use tidelog_proto::wire::batch::v1 as wire;
use tidelog_proto::wire::batch::v1::fetch_request::From;
use tidelog_proto::wire::batch::v1::publish_stream_response::Outcome;
use tidelog_proto::{Acks, FetchLimits, Fetched, Offset, Position, Result, limits};
use tonic::{Request, Response, Status, Streaming};

use super::pipeline::{self, Admitted, Publisher};
use super::rules::{self, admit, caller};
use super::{Answer, Grpc, fetch_limits, until_revoked};
use crate::access::{Caller, Need};
use crate::core::{Core, Reservation, Route, Turn, Turns};

#[tonic::async_trait]
impl wire::batches_server::Batches for Grpc {
    type PublishStreamStream = BoxStream<'static, Result<wire::PublishStreamResponse, Status>>;
    type FetchAheadStream = BoxStream<'static, Result<wire::FetchAheadResponse, Status>>;

    async fn publish(&self, request: Request<wire::PublishRequest>) -> Answer<wire::PublishResponse> {
        let (caller, (_, room, request)) = (caller(&request), request.into_parts());
        let prepared = prepare(&self.core, &caller, request).await?;
        drop(room);
        Ok(Response::new(prepared.store(&self.core, Turn::default()).await?))
    }

    async fn publish_stream(
        &self,
        requests: Request<Streaming<wire::PublishStreamRequest>>,
    ) -> Answer<Self::PublishStreamStream> {
        let publisher = BatchPublisher { core: self.core.clone(), caller: caller(&requests), turns: Turns::default() };
        Ok(Response::new(pipeline::serve(publisher, requests.into_inner())))
    }

    async fn fetch(&self, request: Request<wire::FetchRequest>) -> Answer<wire::FetchResponse> {
        let (caller, request) = admit(request).await?;
        Ok(Response::new(caller.until_revoked(fetch(&self.core, request)).await??.into()))
    }

    async fn fetch_ahead(
        &self,
        requests: Request<Streaming<wire::FetchAheadRequest>>,
    ) -> Answer<Self::FetchAheadStream> {
        let caller = caller(&requests);
        let start = (self.core.clone(), caller.clone(), requests.into_inner(), None);
        let answers = futures::stream::try_unfold(start, async |(core, caller, mut requests, reached)| {
            let Some(request) = requests.message().await? else { return Ok(None) };
            let request = request.fetch.unwrap_or_default();
            caller.pace_bytes(0, true).await?;
            rules::check(&caller, &request).await?;
            let fetched = fetch(&core, wire::FetchRequest { from: request.from.or(reached), ..request }).await?;
            let reached = Some(From::Offset(fetched.next_offset().0));
            Ok(Some((wire::FetchAheadResponse { fetched: Some(fetched.into()) }, (core, caller, requests, reached))))
        });
        Ok(Response::new(until_revoked(caller, answers)))
    }

    async fn get_ends(&self, request: Request<wire::GetEndsRequest>) -> Answer<wire::GetEndsResponse> {
        Ok(Response::new(self.core.survey_owned(&admit(request).await?.1).await))
    }
}

async fn fetch(core: &Core, request: wire::FetchRequest) -> Result<Fetched> {
    let wire::FetchRequest { target, from, max_bytes, wait, max_messages } = request;
    let max_messages = max_messages.min(limits::REQUEST_MESSAGES as u32);
    let limits = fetch_limits(FetchLimits::default(), max_messages, max_bytes, wait)?;
    let from = match from {
        None => Position::Earliest,
        Some(From::Offset(offset)) => Position::Offset(Offset(offset)),
        Some(From::Time(time)) => Position::Time(time.into()),
        Some(From::Edge(edge)) => Position::from_edge(edge)?,
    };
    core.fetch(&core.route(target.unwrap_or_default()).await?, from, limits).await
}

/// A batch that is routed and has its publish memory.
struct Prepared {
    route: Route,
    batch: Batch,
    acks: Acks,
    reservation: Reservation,
}

async fn prepare(core: &Core, caller: &Caller, request: wire::PublishRequest) -> Result<Prepared> {
    rules::check(caller, &request).await?;
    let (acks, batch) = (Acks::from_wire(request.acks)?, Batch::parse(request.batch)?);
    let target = request.target.unwrap_or_default();
    let has_dead_letters = target.has_dead_letters && caller.may(Need::Node);
    let route = core.route(target).await?;
    let route = if has_dead_letters { route.for_dead_letters() } else { route };
    let reservation = core.reserve(batch.size_bytes()).await?;
    Ok(Prepared { route, batch, acks, reservation })
}

impl Prepared {
    async fn store(self, core: &Core, turn: Turn) -> Result<wire::PublishResponse> {
        core.publish(&self.route, self.batch, self.acks, self.reservation, turn).await.map(Into::into)
    }
}

struct BatchPublisher {
    core: Core,
    caller: Caller,
    turns: Turns,
}

impl Publisher for BatchPublisher {
    type Request = wire::PublishStreamRequest;
    type Answer = wire::PublishStreamResponse;
    const IN_ORDER: bool = false;

    async fn admit(&mut self, wire::PublishStreamRequest { tag, publish }: Self::Request) -> Admitted<Self::Answer> {
        let prepared = prepare(&self.core, &self.caller, publish.unwrap_or_default()).await;
        let messages = prepared.as_ref().map_or(0, |prepared| prepared.batch.message_count() as usize);
        let in_turn = prepared.map(|prepared| (self.turns.next(&prepared.route), prepared));
        let core = self.core.clone();
        let stored = async move {
            let (turn, prepared) = in_turn?;
            prepared.store(&core, turn).await
        };
        let answer = stored.map(move |stored| {
            let outcome = stored.map_or_else(|error| Outcome::Error(error.into()), Outcome::Published);
            wire::PublishStreamResponse { tag, outcome: Some(outcome) }
        });
        Admitted { messages, answer: answer.boxed() }
    }
}
