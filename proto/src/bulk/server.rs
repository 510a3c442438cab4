//! Adds the methods that carry batches to a generated server.

use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures::future::{BoxFuture, Either};
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use http::header::CONTENT_TYPE;
use prost::Message;
use tonic::body::Body;
use tonic::server::NamedService;
use tonic::{Request, Status};
use tower::{BoxError, Service};

use super::{GRPC, Incoming, Method, Outgoing};

type Answering = BoxFuture<'static, Result<http::Response<Body>, Infallible>>;
type Handler = Arc<dyn Fn(http::Request<Body>) -> Answering + Send + Sync>;

/// Who may call a service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Senders {
    /// Only the cluster's own nodes.
    Nodes,
    /// Anyone.
    Clients,
}

/// A whole service. Each handler is given a clone of `State`.
#[derive(Clone)]
pub struct Server<Generated, State> {
    generated: Generated,
    state: State,
    senders: Senders,
    handlers: Arc<Vec<(&'static str, Handler)>>,
}

impl<Generated, State: Clone + Send + Sync + 'static> Server<Generated, State> {
    /// A service with the methods of `generated` so far.
    pub fn new(generated: Generated, state: State, senders: Senders) -> Self {
        Self { generated, state, senders, handlers: Arc::default() }
    }

    /// Adds a method that has one request and one answer.
    pub fn unary<Asked, Answer, Handling>(
        self,
        method: Method<Asked, Answer>,
        handle: fn(State, Request<Asked>) -> Handling,
    ) -> Self
    where
        Asked: Message + Default + 'static,
        Answer: Message + 'static,
        Handling: Future<Output = Result<Answer, Status>> + Send + 'static,
    {
        self.streaming(method, move |state, requests| async move {
            let (metadata, extensions, requests) = requests.into_parts();
            let answer = handle(state, Request::from_parts(metadata, extensions, requests.only().await?)).await?;
            Ok(stream::iter([Ok(answer)]).boxed())
        })
    }

    /// Adds a method that has a stream of each.
    pub fn streaming<Asked, Answer, Handling>(
        mut self,
        method: Method<Asked, Answer>,
        handle: impl Fn(State, Request<Incoming<Asked>>) -> Handling + Send + Sync + 'static,
    ) -> Self
    where
        Asked: Message + Default + 'static,
        Answer: Message + 'static,
        Handling: Future<Output = Result<BoxStream<'static, Result<Answer, Status>>, Status>> + Send + 'static,
    {
        let (state, senders) = (self.state.clone(), self.senders);
        let handler = move |call: http::Request<Body>| {
            let requests = Request::from_http(call.map(|body| Incoming::requests(body, senders)));
            handle(state.clone(), requests).map(|answers| Ok(answers.map_or_else(Status::into_http, respond))).boxed()
        };
        Arc::make_mut(&mut self.handlers).push((method.path, Arc::new(handler)));
        self
    }
}

fn respond<Answer: Message + 'static>(answers: BoxStream<'static, Result<Answer, Status>>) -> http::Response<Body> {
    let mut response = http::Response::new(Body::new(Outgoing::answers(answers)));
    response.headers_mut().insert(CONTENT_TYPE, GRPC);
    response
}

impl<Generated: NamedService, State> NamedService for Server<Generated, State> {
    const NAME: &'static str = Generated::NAME;
}

impl<Generated, State, AnyBody> Service<http::Request<AnyBody>> for Server<Generated, State>
where
    Generated: Service<http::Request<AnyBody>, Response = http::Response<Body>, Error = Infallible>,
    AnyBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = Either<Answering, Generated::Future>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.generated.poll_ready(context)
    }

    fn call(&mut self, call: http::Request<AnyBody>) -> Self::Future {
        match self.handlers.iter().find(|(path, _)| *path == call.uri().path()) {
            Some((_, handler)) => Either::Left(handler(call.map(Body::new))),
            None => Either::Right(self.generated.call(call)),
        }
    }
}
