//! Decodes the body of a call, so that large fields stay in the buffers that they have arrived in.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use bytes_utils::SegmentedBuf;
use futures::{Stream, TryStreamExt};
use http_body::Body as _;
use prost::Message;
use tonic::body::Body;
use tonic::{Code, Status};

use super::{PREFIX_BYTES, SHARED_BYTES, Senders};
use crate::{Error, codec, limits};

/// A piece keeps its whole buffer alive, which may have the size of the largest frame: 1 MiB. A client could arrange
/// that for each, so it has to send larger ones to be spared the copy.
const SHARED_BYTES_OF_CLIENTS: usize = 128 << 10;

/// The messages that the other end of a call sends. After an error there are no more.
pub struct Incoming<T> {
    /// `None` once it has ended.
    body: Option<Body>,
    /// Who sends them, unless they are answers.
    senders: Option<Senders>,
    unread: Bytes,
    prefix: Vec<u8>,
    /// Present once the prefix is complete.
    message: Option<Assembly>,
    kind: PhantomData<fn() -> T>,
}

impl<T: Message + Default> Incoming<T> {
    pub(super) fn ended() -> Self {
        Self { body: None, senders: None, unread: Bytes::new(), prefix: Vec::new(), message: None, kind: PhantomData }
    }

    pub(super) fn answers(body: Body) -> Self {
        Self { body: Some(body), ..Self::ended() }
    }

    pub(super) fn requests(body: Body, senders: Senders) -> Self {
        Self { senders: Some(senders), ..Self::answers(body) }
    }

    /// The next message, or `None` if the other end has finished well. Safe to cancel.
    pub async fn message(&mut self) -> Result<Option<T>, Status> {
        self.try_next().await
    }

    pub(super) async fn only(mut self) -> Result<T, Status> {
        match (self.message().await?, self.message().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(self.fault("this call has exactly one message each way")),
        }
    }

    fn poll_message(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<T>, Status>> {
        loop {
            if let Some(encoded) = self.assemble()? {
                return Poll::Ready(T::decode(encoded).map(Some).map_err(|error| match self.senders {
                    Some(_) => codec::malformed(error).into(),
                    None => Status::internal(format!("the answer is malformed: {error}")),
                }));
            }
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(None)) };
            let trailers = match ready!(Pin::new(body).poll_frame(context)).transpose() {
                Ok(Some(frame)) if frame.is_data() => {
                    self.unread = frame.into_data().unwrap_or_default();
                    continue;
                }
                Ok(frame) => frame.and_then(|frame| frame.into_trailers().ok()),
                Err(status) if self.senders.is_some() && status.code() == Code::Cancelled => {
                    return Poll::Ready(Ok(None));
                }
                Err(status) => return Poll::Ready(Err(status)),
            };
            return Poll::Ready(match trailers.as_ref().and_then(Status::from_header_map) {
                Some(status) if status.code() != Code::Ok && self.senders.is_none() => Err(status),
                _ if !self.prefix.is_empty() => Err(self.fault("the call ends within a message")),
                None if self.senders.is_none() => Err(Status::unknown("the call has ended without a status")),
                _ => Ok(None),
            });
        }
    }

    /// Takes what has been read, up to the end of a message, and returns that once it is complete.
    fn assemble(&mut self) -> Result<Option<SegmentedBuf<Bytes>>, Status> {
        if self.message.is_none() {
            let count = self.unread.len().min(PREFIX_BYTES - self.prefix.len());
            self.prefix.extend_from_slice(&self.unread[..count]);
            self.unread.advance(count);
            let &[flag, a, b, c, d] = &self.prefix[..] else { return Ok(None) };
            let missing_bytes = u32::from_be_bytes([a, b, c, d]) as usize;
            if flag != 0 || missing_bytes > limits::FRAME_BYTES {
                return Err(self.fault("a message is compressed, too large, or not gRPC"));
            }
            self.message = Some(Assembly { missing_bytes, ..Assembly::default() });
        }
        let shared_bytes = if self.senders == Some(Senders::Clients) { SHARED_BYTES_OF_CLIENTS } else { SHARED_BYTES };
        let is_complete = |message: &mut Assembly| message.take_from(&mut self.unread, shared_bytes);
        let complete = self.message.take_if(is_complete).inspect(|_| self.prefix.clear());
        if self.unread.is_empty() {
            // An idle call must not keep the buffer of its last frame.
            self.unread = Bytes::new();
        }
        Ok(complete.map(Assembly::finish))
    }

    fn fault(&self, problem: &str) -> Status {
        if self.senders.is_some() { Error::invalid(problem).into() } else { Status::internal(problem) }
    }
}

impl<T: Message + Default> Stream for Incoming<T> {
    type Item = Result<T, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = ready!(self.poll_message(context)).transpose();
        if !matches!(next, Some(Ok(_))) {
            *self = Self { senders: self.senders, ..Self::ended() };
        }
        Poll::Ready(next)
    }
}

/// A message while it arrives: its large pieces, and all between those copied together.
#[derive(Default)]
struct Assembly {
    finished: SegmentedBuf<Bytes>,
    growing: BytesMut,
    missing_bytes: usize,
}

impl Assembly {
    /// Tells whether the message is complete.
    fn take_from(&mut self, unread: &mut Bytes, shared_bytes: usize) -> bool {
        let piece = unread.split_to(self.missing_bytes.min(unread.len()));
        if piece.len() >= shared_bytes {
            self.finished.extend([std::mem::take(&mut self.growing).freeze(), piece.clone()]);
        } else {
            // A sender that cuts its messages small is likely to go on so, and no byte should be moved twice.
            self.growing.reserve(if self.growing.len() < SHARED_BYTES { piece.len() } else { self.missing_bytes });
            self.growing.extend_from_slice(&piece);
        }
        self.missing_bytes -= piece.len();
        self.missing_bytes == 0
    }

    fn finish(mut self) -> SegmentedBuf<Bytes> {
        self.finished.push(self.growing.freeze());
        self.finished
    }
}
