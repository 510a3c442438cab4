//! gRPC for the methods that carry batches, without copying those.
//!
//! tonic copies each message into one buffer to send it, and into another to decode it. Here a large `bytes` field goes
//! out as an HTTP/2 frame of its own, and is decoded as a slice of the buffer that the socket has filled. On the wire it
//! is ordinary gRPC, so either end may be any other implementation, or an earlier release.

mod incoming;
mod outgoing;
mod server;
#[cfg(test)]
mod tests;

use std::marker::PhantomData;

use futures::{Stream, StreamExt, stream};
use http::header::{CONTENT_TYPE, TE};
use http::{HeaderValue, StatusCode};
use prost::Message;
use tonic::body::Body;
use tonic::{Response, Status};
use tower::{BoxError, Service, ServiceExt};

pub use self::incoming::Incoming;
use self::outgoing::Outgoing;
pub use self::server::{Senders, Server};

/// Before each message stand a flag for compression, and its length.
const PREFIX_BYTES: usize = 5;

/// A smaller field is copied, which costs less than a frame and its system calls.
const SHARED_BYTES: usize = 32 << 10;

const GRPC: HeaderValue = HeaderValue::from_static("application/grpc");

/// A connection that calls can be made on.
pub trait Channel: Service<http::Request<Body>, Response = http::Response<Body>, Error: Into<BoxError>> {}

impl<T: Service<http::Request<Body>, Response = http::Response<Body>, Error: Into<BoxError>>> Channel for T {}

/// One method. The build makes a constant for each, beside its messages in [`wire`](crate::wire).
pub struct Method<Request, Answer> {
    path: &'static str,
    messages: PhantomData<fn(Request) -> Answer>,
}

impl<Request: Message + 'static, Answer: Message + Default> Method<Request, Answer> {
    pub(crate) const fn new(path: &'static str) -> Self {
        Self { path, messages: PhantomData }
    }

    /// Calls a method that has one request and one answer.
    pub async fn call(self, channel: impl Channel, request: Request) -> Result<Response<Answer>, Status> {
        let answers = self.open(channel, stream::iter([request])).await?.into_inner();
        answers.only().await.map(Response::new)
    }

    /// Calls a method that has a stream of each.
    pub async fn open(
        self,
        channel: impl Channel,
        requests: impl Stream<Item = Request> + Send + 'static,
    ) -> Result<Response<Incoming<Answer>>, Status> {
        let head = http::Request::post(self.path).version(http::Version::HTTP_2);
        let head = head.header(TE, HeaderValue::from_static("trailers")).header(CONTENT_TYPE, GRPC);
        let request = head.body(Body::new(Outgoing::requests(requests.map(Ok).boxed()))).expect("the path is valid");
        let (head, body) =
            channel.oneshot(request).await.map_err(|error| Status::from_error(error.into()))?.into_parts();
        match Status::from_header_map(&head.headers) {
            Some(status) if status.code() != tonic::Code::Ok => Err(status),
            Some(_) => Ok(Response::new(Incoming::ended())),
            None if head.status == StatusCode::OK => Ok(Response::new(Incoming::answers(body))),
            None => Err(not_grpc(head.status)),
        }
    }
}

/// What gRPC's specification makes of an answer from a proxy or a web server.
fn not_grpc(status: StatusCode) -> Status {
    let code = match status.as_u16() {
        400 => tonic::Code::Internal,
        401 => tonic::Code::Unauthenticated,
        403 => tonic::Code::PermissionDenied,
        404 => tonic::Code::Unimplemented,
        429 | 502..=504 => tonic::Code::Unavailable,
        _ => tonic::Code::Unknown,
    };
    Status::new(code, format!("the answer is not gRPC, and has the HTTP status {status}"))
}
