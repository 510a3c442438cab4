//! Turns messages into the body of a call, in which their large fields stay where they are.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::buf::UninitSlice;
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures::StreamExt;
use futures::stream::BoxStream;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use prost::Message;
use tonic::Status;

use super::{PREFIX_BYTES, SHARED_BYTES};

pub(super) struct Outgoing<T> {
    /// `None` once they have ended.
    messages: Option<BoxStream<'static, Result<T, Status>>>,
    unsent: Pieces,
    /// What follows the last answer. Requests have none.
    status: Option<Status>,
}

impl<T: Message> Outgoing<T> {
    pub(super) fn requests(messages: BoxStream<'static, Result<T, Status>>) -> Self {
        Self { messages: Some(messages), unsent: Pieces::default(), status: None }
    }

    pub(super) fn answers(messages: BoxStream<'static, Result<T, Status>>) -> Self {
        Self { status: Some(Status::ok("")), ..Self::requests(messages) }
    }

    /// Encodes the messages that are ready, until there is enough for a frame.
    fn refill(&mut self, context: &mut Context<'_>) {
        while self.unsent.size_bytes() < SHARED_BYTES
            && let Some(messages) = &mut self.messages
            && let Poll::Ready(next) = messages.poll_next_unpin(context)
        {
            match next {
                Some(Ok(message)) => self.unsent.encode(&message),
                Some(Err(status)) => (self.messages, self.status) = (None, Some(status)),
                None => self.messages = None,
            }
        }
    }
}

impl<T: Message> Body for Outgoing<T> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        if self.unsent.finished.is_empty() {
            self.refill(context);
        }
        if let Some(piece) = self.unsent.pop() {
            return Poll::Ready(Some(Ok(Frame::data(piece))));
        }
        if self.messages.is_some() {
            return Poll::Pending;
        }
        Poll::Ready(self.status.take().map(|status| {
            let mut trailers = HeaderMap::new();
            status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.messages.is_none() && self.unsent.size_bytes() == 0 && self.status.is_none()
    }

    /// The server counts this against the memory for answers, since a client may never ask for the rest.
    fn size_hint(&self) -> SizeHint {
        let mut hint = SizeHint::new();
        hint.set_lower(self.unsent.size_bytes() as u64);
        hint
    }
}

/// Encoded messages: their large fields, and all between those copied together.
#[derive(Default)]
struct Pieces {
    finished: VecDeque<Bytes>,
    finished_bytes: usize,
    growing: BytesMut,
    /// The size that all will have once the present message is encoded.
    final_bytes: usize,
}

impl Pieces {
    fn encode(&mut self, message: &impl Message) {
        let size_bytes = message.encoded_len();
        self.final_bytes = self.size_bytes() + PREFIX_BYTES + size_bytes;
        // Most of a large message may not have to be copied.
        self.growing.reserve(PREFIX_BYTES + size_bytes.min(SHARED_BYTES));
        self.put_u8(0);
        self.put_u32(size_bytes.try_into().expect("every message has a limit far below 4 GiB"));
        message.encode_raw(self);
    }

    fn size_bytes(&self) -> usize {
        self.finished_bytes + self.growing.len()
    }

    fn pop(&mut self) -> Option<Bytes> {
        let Some(piece) = self.finished.pop_front() else {
            return Some(std::mem::take(&mut self.growing).freeze()).filter(|rest| !rest.is_empty());
        };
        self.finished_bytes -= piece.len();
        Some(piece)
    }
}

// SAFETY: all that the trait's contract is about is passed on to `growing` unchanged.
#[expect(unsafe_code, reason = "only a `BufMut` of our own is told of each field that prost encodes")]
unsafe impl BufMut for Pieces {
    fn remaining_mut(&self) -> usize {
        self.growing.remaining_mut()
    }

    unsafe fn advance_mut(&mut self, count: usize) {
        // SAFETY: the caller has initialised so much of `chunk_mut`, which is that of `growing`.
        unsafe { self.growing.advance_mut(count) }
    }

    fn chunk_mut(&mut self) -> &mut UninitSlice {
        self.growing.chunk_mut()
    }

    fn put_slice(&mut self, bytes: &[u8]) {
        self.growing.put_slice(bytes);
    }

    /// prost passes a `bytes` field as a `Bytes`, whose `copy_to_bytes` copies nothing.
    fn put<Field: Buf>(&mut self, mut field: Field) {
        if field.remaining() < SHARED_BYTES {
            if self.growing.len() + field.remaining() > self.growing.capacity() {
                self.growing.reserve(self.final_bytes - self.size_bytes());
            }
            return self.growing.put(field);
        }
        for piece in [self.growing.split().freeze(), field.copy_to_bytes(field.remaining())] {
            self.finished_bytes += piece.len();
            self.finished.push_back(piece);
        }
    }
}
