//! Lets a call's requests through to tonic one at a time, each once it is within its limit and has room.
//!
//! It reads only the five bytes that precede each request, a compression flag and the length, and copies nothing.
//! A stream's request keeps its room until the next one is asked for. A unary call's room travels in the request's
//! extensions, so the handler decides when it ends. A request waits for its token's rate before it gets room, so that
//! it holds none meanwhile. A stream's requests end when its token is revoked.

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};

use axum::body::{Body, BodyDataStream};
use axum::extract::Request;
use bytes::{Buf, Bytes};
use tidelog_broker_doors::{Pace, Room, Uploads, read_chunk};
use tidelog_broker_engine::access::Caller;
use tidelog_proto::{Error, Result};
use tonic::Status;
use tonic::server::NamedService;

const PREFIX_BYTES: usize = 5;

/// The methods that take a stream of requests.
const STREAMS: [&str; 5] = ["/PublishStream", "/FetchAhead", "/Join", "/Work", "/ServerReflectionInfo"];

/// The methods whose requests count against a token's bytes.
const PUBLISHES: [&str; 2] = ["/Publish", "/PublishStream"];

/// A service behind the intake.
#[derive(Clone)]
pub(super) struct Intake<S> {
    service: S,
    uploads: Uploads,
    limit_bytes: usize,
}

impl<S> Intake<S> {
    pub(super) fn new(service: S, uploads: &Uploads, limit_bytes: usize) -> Self {
        Self { service, uploads: uploads.clone(), limit_bytes }
    }
}

impl<S: NamedService> NamedService for Intake<S> {
    const NAME: &'static str = S::NAME;
}

impl<S: tower::Service<Request>> tower::Service<Request> for Intake<S> {
    type Response = S::Response;
    type Error = S::Error;
    type Future = S::Future;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.service.poll_ready(context)
    }

    fn call(&mut self, request: Request) -> S::Future {
        let (mut head, body) = request.into_parts();
        let is_among = |methods: &[&str]| methods.iter().any(|method| head.uri.path().ends_with(method));
        let mut requests = Requests::new(body, &self.uploads, self.limit_bytes, is_among(&STREAMS));
        requests.caller = head.extensions.get::<Caller>().filter(|caller| caller.token().is_some()).cloned();
        requests.is_publish = is_among(&PUBLISHES);
        head.extensions.insert(requests.room.clone());
        let pieces = futures::stream::try_unfold(requests, async |mut requests| {
            Ok::<_, Status>(requests.next_piece().await?.map(|piece| (piece, requests)))
        });
        self.service.call(Request::from_parts(head, Body::from_stream(pieces)))
    }
}

/// The body of one call.
struct Requests {
    body: BodyDataStream,
    uploads: Uploads,
    limit_bytes: usize,
    is_stream: bool,
    is_publish: bool,
    /// Present if the call has a token.
    caller: Option<Caller>,
    /// Read from the body and not passed on yet.
    buffered: Bytes,
    /// What is still to be passed on of the current request, with its prefix.
    remaining_bytes: usize,
    /// Set once a request has begun.
    room: Arc<OnceLock<Room>>,
    pace: Pace,
}

impl Requests {
    fn new(body: Body, uploads: &Uploads, limit_bytes: usize, is_stream: bool) -> Self {
        Self {
            body: body.into_data_stream(),
            uploads: uploads.clone(),
            limit_bytes,
            is_stream,
            is_publish: false,
            caller: None,
            buffered: Bytes::new(),
            remaining_bytes: 0,
            room: Arc::default(),
            pace: Pace::start(),
        }
    }

    /// The next bytes, which never belong to two requests.
    async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        if self.remaining_bytes == 0 && !self.begin_request().await? {
            return Ok(None);
        }
        while self.buffered.is_empty() {
            self.buffered = self.pace.read(&mut self.body).await?.ok_or_else(cut_short)?;
        }
        let piece = self.buffered.split_to(self.remaining_bytes.min(self.buffered.len()));
        self.remaining_bytes -= piece.len();
        Ok(Some(piece))
    }

    /// Admits the next request, or returns false at the end of the body.
    async fn begin_request(&mut self) -> Result<bool> {
        if self.is_stream {
            self.room = Arc::default();
        }
        let caller = self.caller.clone();
        let has_request = match &caller {
            Some(caller) if self.is_stream => Box::pin(caller.until_revoked(self.buffer_prefix())).await??,
            _ => self.buffer_prefix().await?,
        };
        if !self.is_stream && has_request == self.room.get().is_some() {
            return Err(Error::invalid("this call takes exactly one request"));
        }
        if !has_request {
            return Ok(false);
        }
        let mut prefix = &self.buffered[..PREFIX_BYTES];
        let (flag, size_bytes) = (prefix.get_u8(), prefix.get_u32() as usize);
        if flag != 0 {
            return Err(Error::invalid("the request is compressed or is not gRPC; send it without gRPC compression"));
        }
        if size_bytes > self.limit_bytes {
            return Err(Error::request_too_large(self.limit_bytes));
        }
        if let Some(caller) = caller {
            if self.is_stream {
                caller.pace_request(true).await?;
            }
            if self.is_publish {
                caller.pace_bytes(size_bytes, self.is_stream).await?;
            }
        }
        let room = self.uploads.room(size_bytes).await?;
        self.room.get_or_init(|| room);
        (self.remaining_bytes, self.pace) = (PREFIX_BYTES + size_bytes, Pace::start());
        Ok(true)
    }

    async fn buffer_prefix(&mut self) -> Result<bool> {
        while self.buffered.len() < PREFIX_BYTES {
            // Between requests a stream holds no room, so it may be idle for as long as it likes.
            let chunk =
                if self.is_stream { read_chunk(&mut self.body).await } else { self.pace.read(&mut self.body).await };
            self.buffered = match (chunk?, self.buffered.is_empty()) {
                (None, true) => return Ok(false),
                (None, false) => return Err(cut_short()),
                (Some(chunk), true) => chunk,
                (Some(chunk), false) => [&self.buffered[..], &chunk].concat().into(),
            };
        }
        Ok(true)
    }
}

fn cut_short() -> Error {
    Error::invalid("the request ends before the length that it announced")
}

#[cfg(test)]
mod tests {
    use tidelog_proto::ErrorCode;

    use super::*;

    const TWO_REQUESTS: &[u8] = b"\0\0\0\0\x03abc\0\0\0\0\0";

    async fn pieces(body: &'static [u8], chunk_bytes: usize, is_stream: bool) -> Result<Vec<Bytes>> {
        let body = Body::from_stream(futures::stream::iter(body.chunks(chunk_bytes).map(Ok::<_, Error>)));
        let (mut requests, mut pieces) = (Requests::new(body, &Uploads::default(), 3, is_stream), Vec::new());
        while let Some(piece) = requests.next_piece().await? {
            pieces.push(piece);
        }
        Ok(pieces)
    }

    #[tokio::test]
    async fn requests_pass_unchanged_and_one_at_a_time_however_they_are_cut() {
        for chunk_bytes in 1..=TWO_REQUESTS.len() {
            let pieces = pieces(TWO_REQUESTS, chunk_bytes, true).await.unwrap();
            assert_eq!(pieces.concat(), TWO_REQUESTS);
            assert_eq!(pieces.last().unwrap(), &TWO_REQUESTS[8..]);
        }
    }

    #[tokio::test]
    async fn broken_framing_is_refused_by_name() {
        for body in [&b""[..], b"\0\0", b"\0\0\0\0\x03ab", b"\x01\0\0\0\0", TWO_REQUESTS] {
            assert_eq!(pieces(body, 4, false).await.unwrap_err().code, ErrorCode::InvalidArgument, "{body:?}");
        }
        assert_eq!(pieces(b"\0\0\0\0\x04", 4, false).await.unwrap_err().code, ErrorCode::TooLarge);
    }
}
